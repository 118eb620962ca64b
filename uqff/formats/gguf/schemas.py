"""The byte layout of a GGUF header, in either byte order, and the typed values of its keys.

A header is a preamble, then each key with its value, and then one info for each tensor.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import construct as cs

from uqff.formats.gguf.identity import MAGIC

ALIGNMENT = "general.alignment"
DEFAULT_ALIGNMENT = 32

# The keys that each shard of a split model has.
SPLIT_NUMBER = "split.no"
SPLIT_COUNT = "split.count"
SPLIT_TENSORS = "split.tensors.count"

ByteOrder: TypeAlias = Literal["<", ">"]

# Each value type in the order of its code, with its `struct` format if it has a fixed size.
_VALUE_FORMATS = {
    "u8": "B",
    "i8": "b",
    "u16": "H",
    "i16": "h",
    "u32": "L",
    "i32": "l",
    "f32": "f",
    "bool": "?",
    "str": None,
    "array": None,
    "u64": "Q",
    "i64": "q",
    "f64": "d",
}
VALUE_TYPES = tuple(_VALUE_FORMATS)
STRUCT_FORMATS = {name: letter for name, letter in _VALUE_FORMATS.items() if letter is not None}

# This only keeps a false rank from being looped over. The real limit is lower, and checked later.
_MAX_PARSED_RANK = 64


class Schemas(NamedTuple):
    """The construct schemas for one byte order."""

    preamble: Any
    key: Any  # is followed by its value
    array: Any  # is followed by `length` values of its type
    scalars: Mapping[str, Any]  # by the name of the value type
    tensor_info: Any


@functools.cache
def make_schemas(order: ByteOrder) -> Schemas:
    """Make the schemas for a little-endian ("<") or big-endian (">") file."""
    numbers = {name: cs.FormatField(order, letter) for name, letter in STRUCT_FORMATS.items()}
    u32, u64 = numbers["u32"], numbers["u64"]
    string = cs.Prefixed(u64, cs.GreedyBytes)
    dims = cs.Array(lambda this: min(this.rank, _MAX_PARSED_RANK), u64)
    return Schemas(
        preamble=cs.Struct(
            "magic" / cs.Const(MAGIC),
            "version" / u32,
            "tensor_count" / u64,
            "key_count" / u64,
        ),
        key=cs.Struct("name" / string, "type" / u32),
        array=cs.Struct("type" / u32, "length" / u64),
        scalars={**numbers, "str": string},
        tensor_info=cs.Struct(
            "name" / string,
            "rank" / u32,
            "dims" / dims,  # a numpy shape, reversed
            "type" / u32,
            "offset" / u64,  # counted from the data section, not the file
        ),
    )


class Items(list[Any]):
    """The value of an array key: a list that also knows the value type of its items."""

    def __init__(self, type: str, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        self.type = type


class Metadata(dict[str, Any]):
    """The keys of a GGUF file, as a dict of plain Python values.

    The value type of each key is kept in `types`, because llama.cpp refuses a number that has
    another width than it expects.
    """

    def __init__(self) -> None:
        super().__init__()
        self.types: dict[str, str] = {}

    def put(self, key: str, type: str, value: Any) -> None:
        """Set a key to a value whose type is one of `VALUE_TYPES`."""
        self[key] = value
        self.types[key] = type

    def put_array(self, key: str, type: str, values: Iterable[Any]) -> None:
        """Set a key to an array whose items have this type."""
        self.put(key, "array", Items(type, values))
