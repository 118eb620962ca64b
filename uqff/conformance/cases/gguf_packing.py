"""GGUF files, packed by hand."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from uqff.conformance.cases.blocks import (
    GGML_CODES,
    GGUF_ONLY_BLOCK_TYPES,
    draw_ggml_payload,
    pack_bit_field,
)
from uqff.conformance.cases.layers import decode_mxfp4
from uqff.conformance.cases.packing import Decoded, Entry, Shape, draw_entry, draw_integers

Value: TypeAlias = tuple[str, Any]
"""The type and the value of a key. An array's value is the type of its items and a list of them."""

Keys: TypeAlias = Mapping[str, Value] | Sequence[tuple[str | bytes, Value]]
"""The keys of a file. A sequence of pairs can repeat a name, or have one that is not text."""

# The code of each type of value, and the letter under which `struct` knows it.
_VALUE_TYPES = {
    "u8": (0, "B"),
    "i8": (1, "b"),
    "u16": (2, "H"),
    "i16": (3, "h"),
    "u32": (4, "I"),
    "i32": (5, "i"),
    "f32": (6, "f"),
    "bool": (7, "?"),
    "str": (8, ""),
    "array": (9, ""),
    "u64": (10, "Q"),
    "i64": (11, "q"),
    "f64": (12, "d"),
    "unknown": (13, "B"),
}
TENSOR_CODES = GGML_CODES | {"i8": 24, "i16": 25, "i32": 26, "i64": 27, "f64": 28, "mxfp4": 39}
TENSOR_CODES |= {type: block_type.code for type, block_type in GGUF_ONLY_BLOCK_TYPES.items()}


class GgufTensor(NamedTuple):
    """A tensor as a GGUF file stores it, and the values that it stands for."""

    code: int
    shape: Shape
    data: bytes
    meaning: Decoded | Entry

    def to_bytes(self) -> bytes:
        return self.meaning.to_bytes()

    def describe(self) -> dict[str, Any]:
        return self.meaning.describe()


def store_entry(entry: Entry) -> GgufTensor:
    """Return a dense tensor as GGUF stores it."""
    return GgufTensor(TENSOR_CODES[entry.dtype.lower()], entry.shape, entry.data, entry)


def store_mxfp4(shape: Shape, codes: Sequence[int], exponents: Sequence[int]) -> GgufTensor:
    """Return MXFP4 codes as GGUF stores them, with each block's scale before its codes."""
    blocks = [
        bytes([exponent]) + pack_bit_field(codes[32 * number : 32 * (number + 1)], bits=4, width=16)
        for number, exponent in enumerate(exponents)
    ]
    meaning = decode_mxfp4(shape, codes, exponents)
    return GgufTensor(TENSOR_CODES["mxfp4"], shape, b"".join(blocks), meaning)


def draw_tensor(type: str, shape: Shape, scales: Sequence[tuple[float, float]] = ()) -> GgufTensor:
    """Draw a tensor of any type. For a GGML type, `scales` may give those of each block."""
    if type == "mxfp4":
        codes = draw_integers("", math.prod(shape), 0, 15)
        return store_mxfp4(shape, codes, draw_integers(" scales", len(codes) // 32, 118, 128))
    if type in GGML_CODES or type in GGUF_ONLY_BLOCK_TYPES:
        data, meaning = draw_ggml_payload(type, shape, scales=scales)
        return GgufTensor(TENSOR_CODES[type], shape, data, meaning)
    return store_entry(draw_entry(type.upper(), shape))


def swap_bytes(tensor: GgufTensor, block_nbytes: int, *fields: tuple[int, int]) -> GgufTensor:
    """Make a tensor big-endian. `fields` are the offset and size of each wide number in a block."""
    data = bytearray(tensor.data)
    for block_start in range(0, len(data), block_nbytes):
        for offset, nbytes in fields:
            field = slice(block_start + offset, block_start + offset + nbytes)
            data[field] = data[field][::-1]
    return tensor._replace(data=bytes(data))


def _pack_type(type: str, order: str) -> bytes:
    code, _ = _VALUE_TYPES[type]
    return struct.pack(f"{order}I", code)


def _pack_value(type: str, value: Any, order: str) -> bytes:
    if type == "str":
        data = value if isinstance(value, bytes) else str.encode(value)
        return struct.pack(f"{order}Q", len(data)) + data
    if type == "array":
        item_type, items = value
        head = _pack_type(item_type, order) + struct.pack(f"{order}Q", len(items))
        return head + b"".join(_pack_value(item_type, item, order) for item in items)
    _, letter = _VALUE_TYPES[type]
    return struct.pack(order + letter, value)


def _strip_type(type: str, value: Any) -> Any:
    if type != "array":
        return value
    item_type, items = value
    return [_strip_type(item_type, item) for item in items]


def strip_types(keys: Mapping[str, Value]) -> dict[str, Any]:
    """Return the values without their types, as a reader lists them."""
    return {name: _strip_type(type, value) for name, (type, value) in keys.items()}


def pack_gguf(
    keys: Keys,
    tensors: Mapping[str, GgufTensor] | Sequence[tuple[str, GgufTensor]] = (),
    *,
    version: int = 3,
    order: str = "<",
    alignment: int = 32,
    offsets: Sequence[int] | None = None,
) -> bytes:
    """Make a GGUF file.

    Args:
        keys: The metadata.
        tensors: The tensors by name. A sequence of pairs can repeat a name.
        version: The number to write as the version.
        order: "<" for a little-endian header, or ">" for a big-endian one.
        alignment: What the header and the payloads are padded to, whatever the keys say.
        offsets: Where to put each payload. By default each follows the one before.
    """
    named_values = list(keys.items() if isinstance(keys, Mapping) else keys)
    named_tensors = list(tensors.items() if isinstance(tensors, Mapping) else tensors)
    header = b"GGUF" + struct.pack(f"{order}IQQ", version, len(named_tensors), len(named_values))
    for key, (type, value) in named_values:
        header += _pack_value("str", key, order)
        header += _pack_type(type, order) + _pack_value(type, value, order)

    data = bytearray()
    for number, (name, tensor) in enumerate(named_tensors):
        offset = len(data) if offsets is None else offsets[number]
        rank = len(tensor.shape)
        header += _pack_value("str", name, order)
        header += struct.pack(f"{order}I{rank}Q", rank, *reversed(tensor.shape))
        header += struct.pack(f"{order}IQ", tensor.code, offset)
        data = data.ljust(offset, b"\0")
        data[offset : offset + len(tensor.data)] = tensor.data
        data += bytes(-len(data) % alignment)
    return header + bytes(-len(header) % alignment) + data
