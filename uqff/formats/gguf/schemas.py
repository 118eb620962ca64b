"""The layout of a GGUF header, in either byte order, and the typed values that its keys hold."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import construct as cs

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
DEFAULT_ALIGNMENT = 32
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"

Order: TypeAlias = Literal["<", ">"]

VALUE_TYPES = (
    "u8",
    "i8",
    "u16",
    "i16",
    "u32",
    "i32",
    "f32",
    "bool",
    "str",
    "array",
    "u64",
    "i64",
    "f64",
)
"""By their code."""

FORMATS = {
    name: letter for name, letter in zip(VALUE_TYPES, "BbHhLlf?--Qqd", strict=True) if letter != "-"
}
"""The types of a fixed size, as `struct` spells them."""


class Schemas(NamedTuple):
    preamble: Any
    key: Any  # then its value
    array: Any  # then that many values of that type
    scalars: Mapping[str, Any]
    tensor_info: Any


@functools.cache
def schemas(order: Order) -> Schemas:
    scalars = {name: cs.FormatField(order, letter) for name, letter in FORMATS.items()}
    u32, u64 = scalars["u32"], scalars["u64"]
    text = cs.Prefixed(u64, cs.GreedyBytes)
    return Schemas(
        cs.Struct(
            "magic" / cs.Const(MAGIC), "version" / u32, "tensor_count" / u64, "key_count" / u64
        ),
        cs.Struct("name" / text, "type" / u32),
        cs.Struct("type" / u32, "length" / u64),
        {**scalars, "str": text},
        cs.Struct(
            "name" / text,
            "rank" / u32,
            "dims"
            / cs.Array(
                lambda this: min(this.rank, 64), u64
            ),  # a numpy shape, reversed; the cap is not the limit
            "type" / u32,
            "offset" / u64,  # counted from the data section, not the file
        ),
    )


class Items(list[Any]):
    """An array's values, and their type."""

    def __init__(self, type: str, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self.type = type


class Metadata(dict[str, Any]):
    """Keys with plain values. Their types are kept beside them, as llama.cpp refuses a number of another width."""

    def __init__(self) -> None:
        super().__init__()
        self.types: dict[str, str] = {}

    def put(self, key: str, type: str, value: Any) -> None:
        self[key], self.types[key] = value, type

    def put_array(self, key: str, type: str, values: Iterable[Any]) -> None:
        self.put(key, "array", Items(type, values))
