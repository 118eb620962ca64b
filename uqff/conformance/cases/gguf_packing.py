"""GGUF files, packed by hand."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from uqff.conformance.cases.blocks import GGML_CODES, ggml_blocks
from uqff.conformance.cases.packing import MINIFLOATS, Decoded, Entry, Shape, dense, draw

Value: TypeAlias = tuple[str, Any]
"""A type and a value. The value of an "array" is the type of its items, and a list of them."""

Keys: TypeAlias = Mapping[str, Value] | Sequence[tuple[str | bytes, Value]]

_TYPES = (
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
    "unknown",
)
_LETTERS = dict(zip(_TYPES, "BbHhIif?--QqdB", strict=True))
CODES = GGML_CODES | {"i8": 24, "i16": 25, "i32": 26, "i64": 27, "f64": 28, "mxfp4": 39}


class Packed(NamedTuple):
    code: int
    shape: Shape
    data: bytes
    meaning: Decoded | Entry

    def listed(self) -> dict[str, Any]:
        return self.meaning.listed()


def _mxfp4(shape: Shape, seed: str) -> tuple[bytes, Decoded]:
    codes, powers = (
        draw(seed, math.prod(shape), 0, 15),
        draw(f"{seed} scales", math.prod(shape) // 32, 118, 128),
    )
    data = b"".join(
        bytes(
            [
                power,
                *(codes[32 * block + at] | codes[32 * block + at + 16] << 4 for at in range(16)),
            ]
        )
        for block, power in enumerate(powers)
    )
    values = [
        math.ldexp(MINIFLOATS["F4"].value(code), powers[at // 32] - 127)
        for at, code in enumerate(codes)
    ]
    return data, Decoded("mxfp4", shape, values)


def of_entry(entry: Entry) -> Packed:
    return Packed(CODES[entry.dtype.lower()], entry.shape, entry.data, entry)


def tensor(type: str, shape: Shape, seed: str = "") -> Packed:
    if type == "mxfp4":
        return Packed(CODES[type], shape, *_mxfp4(shape, seed))
    if type in GGML_CODES:
        return Packed(CODES[type], shape, *ggml_blocks(type, shape, seed))
    return of_entry(dense(type.upper(), shape, seed))


def swapped(packed: Packed, block_nbytes: int, *fields: tuple[int, int]) -> Packed:
    """For a big-endian file: the bytes of these fields of each block, given by offset and size, reversed."""
    data = bytearray(packed.data)
    for start in range(0, len(data), block_nbytes):
        for offset, nbytes in fields:
            data[start + offset : start + offset + nbytes] = data[
                start + offset : start + offset + nbytes
            ][::-1]
    return packed._replace(data=bytes(data))


def _value(type: str, value: Any, order: str) -> bytes:
    if type == "str":
        data = value if isinstance(value, bytes) else str.encode(value)
        return struct.pack(f"{order}Q", len(data)) + data
    if type == "array":
        head = struct.pack(f"{order}IQ", _TYPES.index(value[0]), len(value[1]))
        return head + b"".join(_value(value[0], item, order) for item in value[1])
    return struct.pack(order + _LETTERS[type], value)


def _bare(type: str, value: Any) -> Any:
    return [_bare(value[0], item) for item in value[1]] if type == "array" else value


def bare(keys: Mapping[str, Value]) -> dict[str, Any]:
    """The values without their types."""
    return {key: _bare(*value) for key, value in keys.items()}


def gguf_file(
    keys: Keys,
    tensors: Mapping[str, Packed] | Sequence[tuple[str, Packed]] = (),
    *,
    version: int = 3,
    order: str = "<",
    alignment: int = 32,
    offsets: Sequence[int] | None = None,
) -> bytes:
    """`offsets` replace the running ones, and the payloads are put there."""
    pairs = list(keys.items() if isinstance(keys, Mapping) else keys)
    named = list(tensors.items() if isinstance(tensors, Mapping) else tensors)
    header, data = (
        b"GGUF" + struct.pack(f"{order}IQQ", version, len(named), len(pairs)),
        bytearray(),
    )
    for key, (type, value) in pairs:
        header += (
            _value("str", key, order)
            + struct.pack(f"{order}I", _TYPES.index(type))
            + _value(type, value, order)
        )
    for number, (name, (code, shape, payload, _)) in enumerate(named):
        offset = len(data) if offsets is None else offsets[number]
        header += _value("str", name, order)
        header += struct.pack(f"{order}I{len(shape)}QIQ", len(shape), *shape[::-1], code, offset)
        data += bytes(max(offset - len(data), 0))
        data[offset : offset + len(payload)] = payload
        data += bytes(-len(data) % alignment)
    return header + bytes(-len(header) % alignment) + data
