"""Chosen numbers, dense tensors and safetensors files, packed by hand."""

import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from uqff.conformance.listing import SHOWN_COUNT, describe_tensor

Shape: TypeAlias = tuple[int, ...]

# The letter under which `struct` knows each dtype. A C64 is packed as two F32.
_STRUCT_LETTERS = {
    "BOOL": "B",
    "U8": "B",
    "I8": "b",
    "U16": "H",
    "I16": "h",
    "U32": "I",
    "I32": "i",
    "U64": "Q",
    "I64": "q",
    "F16": "e",
    "F32": "f",
    "C64": "f",
    "F64": "d",
}
# Drawn floats are multiples of 2 to the minus this, which the dtype holds exactly.
_FRACTION_BITS = {"F16": 10, "BF16": 7, "F32": 23, "F64": 23, "C64": 23}
_HIGHEST_FINITE_FLOAT8 = 0x7B  # no code up to this is NaN or infinite in any 8-bit float


class Minifloat(NamedTuple):
    """The layout of a float type that `struct` lacks."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    nans: tuple[int, ...] = ()
    ieee: bool = False  # whether the highest exponent holds the infinities and NaNs

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def decode(self, code: int) -> float:
        """Return the number that these bits stand for."""
        if code in self.nans:
            return math.nan
        rest, mantissa = divmod(code, 1 << self.mantissa_bits)
        is_negative, exponent = divmod(rest, 1 << self.exponent_bits)
        fraction = mantissa / (1 << self.mantissa_bits)
        if self.ieee and exponent == (1 << self.exponent_bits) - 1:
            magnitude = math.nan if mantissa else math.inf
        elif exponent == 0:
            magnitude = math.ldexp(fraction, 1 - self.bias)
        else:
            magnitude = math.ldexp(1 + fraction, exponent - self.bias)
        return -magnitude if is_negative else magnitude


MINIFLOATS = {
    "BF16": Minifloat(8, 7, 127, ieee=True),
    "F8_E5M2": Minifloat(5, 2, 15, ieee=True),
    "F8_E4M3": Minifloat(4, 3, 7, nans=(0x7F, 0xFF)),
    "F8_E4M3FNUZ": Minifloat(4, 3, 8, nans=(0x80,)),
    "F8_E5M2FNUZ": Minifloat(5, 2, 16, nans=(0x80,)),
    "F6_E2M3": Minifloat(2, 3, 1),
    "F6_E3M2": Minifloat(3, 2, 3),
    "F4": Minifloat(2, 1, 1),
}
BITS = {
    **{dtype: 8 * struct.calcsize(f"<{letter}") for dtype, letter in _STRUCT_LETTERS.items()},
    "C64": 64,
    "F8_E8M0": 8,
    **{dtype: layout.bits for dtype, layout in MINIFLOATS.items()},
}
"""The width of an element of each dtype."""


def divide_up(count: int, size: int) -> int:
    """Return how many groups of `size` it takes to hold `count` things."""
    return (count + size - 1) // size


def draw_integers(seed: str, count: int, low: int, high: int) -> list[int]:
    """Return `count` integers from `low` to `high`, both included, that depend on `seed` alone."""
    noise = hashlib.shake_128(seed.encode()).digest(8 * count)
    return [low + word % (high - low + 1) for word in struct.unpack(f"<{count}Q", noise)]


def pack_bits(codes: Sequence[int], bits: int) -> bytes:
    """Pack unsigned codes of this width into one stream of bits, the lowest bit first."""
    stream = sum(code << (index * bits) for index, code in enumerate(codes))
    return stream.to_bytes(divide_up(len(codes) * bits, 8), "little")


class Entry(NamedTuple):
    """A dense tensor. Its dtype is spelled as in a safetensors header."""

    dtype: str
    shape: Shape
    data: bytes

    def read_numbers(self, count: int) -> list[float]:
        """Return the first `count` numbers, or all of them if there are fewer."""
        if letter := _STRUCT_LETTERS.get(self.dtype):
            head = self.data[: count * struct.calcsize(f"<{letter}")]
            return [number for (number,) in struct.iter_unpack(f"<{letter}", head)]
        bits = BITS[self.dtype]
        count = min(count, len(self.data) * 8 // bits)
        stream = int.from_bytes(self.data, "little")
        codes = [(stream >> (index * bits)) % (1 << bits) for index in range(count)]
        if self.dtype == "F8_E8M0":
            return [math.nan if code == 255 else math.ldexp(1, code - 127) for code in codes]
        return [MINIFLOATS[self.dtype].decode(code) for code in codes]

    def take_rows(self, rows: Sequence[int]) -> "Entry":
        """Return the tensor that has these items of the first axis, in this order."""
        nbytes = len(self.data) // self.shape[0]
        data = b"".join(self.data[row * nbytes : (row + 1) * nbytes] for row in rows)
        return Entry(self.dtype, (len(rows), *self.shape[1:]), data)

    def to_bytes(self) -> bytes:
        return self.data

    def describe(self) -> dict[str, Any]:
        numbers = self.read_numbers(SHOWN_COUNT)
        return describe_tensor(self.dtype.lower(), self.shape, self.data, numbers)


class Decoded(NamedTuple):
    """The values that a quantized tensor stands for.

    The values are flat. They are exact as float64, and so are rounded only once, to float32.
    """

    type: str
    shape: Shape
    values: Sequence[float]

    def to_bytes(self) -> bytes:
        rounded = np.array(self.values, np.float64).astype(np.float32)
        return (rounded + np.float32(0)).astype("<f4").tobytes()  # adding 0 turns -0 into +0

    def describe(self) -> dict[str, Any]:
        rounded = Entry("F32", self.shape, self.to_bytes())
        return rounded.describe() | {"type": self.type}


def pack_entry(dtype: str, shape: Sequence[int], numbers: Sequence[float]) -> Entry:
    """Pack numbers in a dtype that `struct` has, or in BF16, which must hold them exactly."""
    if dtype == "BF16":
        data = b"".join(struct.pack("<f", number)[2:] for number in numbers)
    else:
        data = struct.pack(f"<{len(numbers)}{_STRUCT_LETTERS[dtype]}", *numbers)
    return Entry(dtype, tuple(shape), data)


def pack_scalar(dtype: str, number: float) -> Entry:
    """Pack one number as a tensor of the shape []."""
    return pack_entry(dtype, (), [number])


def draw_entry(dtype: str, shape: Sequence[int], seed: str = "") -> Entry:
    """Make a tensor of any dtype, with finite values that depend on the arguments alone."""
    seed = f"{dtype} {tuple(shape)} {seed}"
    count = math.prod(shape)
    if dtype in _FRACTION_BITS:
        steps = 1 << _FRACTION_BITS[dtype]
        codes = draw_integers(seed, 2 * count if dtype == "C64" else count, -steps, steps)
        return pack_entry(dtype, shape, [code / steps for code in codes])
    if dtype == "BOOL":
        highest = 1
    elif dtype.startswith("F8"):
        highest = _HIGHEST_FINITE_FLOAT8
    else:
        highest = (1 << BITS[dtype]) - 1
    codes = draw_integers(seed, count, 0, highest)
    return Entry(dtype, tuple(shape), pack_bits(codes, BITS[dtype]))


def set_top_byte(content: bytes, end: int) -> bytes:
    """Damage the little-endian integer that ends at this offset, in its highest byte only.

    A reader that takes the integer from too few bytes sees no damage. The new byte has its top bit
    set, so one that takes the integer for signed sees a negative number, which passes upper bounds.
    """
    return content[: end - 1] + b"\x81" + content[end:]


def make_header(entries: Mapping[str, Entry], metadata: Any = None) -> dict[str, Any]:
    """Make the safetensors header for payloads that lie in the order of `entries`."""
    header = {} if metadata is None else {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape, data) in entries.items():
        offsets = [offset, offset + len(data)]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": offsets}
        offset += len(data)
    return header


def dump_json(value: Any) -> bytes:
    """Return JSON in UTF-8, without white space."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def frame_header(
    header: bytes | Mapping[str, Any], payload: bytes = b"", *, shift: int = 0
) -> bytes:
    """Make a safetensors file from any header, sound or not.

    The header is padded so that the payload starts `shift` bytes past a multiple of 8.
    """
    text = header if isinstance(header, bytes) else dump_json(header)
    text += b" " * ((shift - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text + payload


def pack_safetensors(
    entries: Mapping[str, Entry], metadata: Any = None, *, shift: int = 0
) -> bytes:
    """Make a safetensors file. Wide elements come first, so only a `shift` misaligns any."""
    names = sorted(entries, key=lambda name: BITS[entries[name].dtype], reverse=True)
    header = make_header({name: entries[name] for name in names}, metadata)
    return frame_header(header, b"".join(entries[name].data for name in names), shift=shift)
