"""Chosen numbers, dense tensors and safetensors files, packed by hand."""

import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from uqff.conformance.listing import SHOWN, listed

Shape: TypeAlias = tuple[int, ...]

_STRUCT = {
    "BOOL": "B",
    "U8": "B",
    "I8": "b",
    "U16": "H",
    "I16": "h",
    "U32": "I",
    "I32": "i",
    "U64": "Q",
    "I64": "q",
}
_STRUCT |= {"F16": "e", "F32": "f", "C64": "f", "F64": "d"}


class Minifloat(NamedTuple):
    """A float that `struct` lacks."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    nans: tuple[int, ...] = ()
    ieee: bool = False  # whether the top exponent holds the infinities and NaNs

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def value(self, code: int) -> float:
        rest, mantissa = divmod(code, 1 << self.mantissa_bits)
        negative, exponent = divmod(rest, 1 << self.exponent_bits)
        size = math.ldexp(
            mantissa / (1 << self.mantissa_bits) + (exponent > 0), max(exponent, 1) - self.bias
        )
        if self.ieee and exponent + 1 == 1 << self.exponent_bits:
            size = math.nan if mantissa else math.inf
        return math.nan if code in self.nans else -size if negative else size


MINIFLOATS = {
    "BF16": Minifloat(8, 7, 127, ieee=True),
    "F8_E5M2": Minifloat(5, 2, 15, ieee=True),
    "F8_E4M3": Minifloat(4, 3, 7, (0x7F, 0xFF)),
    "F8_E4M3FNUZ": Minifloat(4, 3, 8, (0x80,)),
    "F8_E5M2FNUZ": Minifloat(5, 2, 16, (0x80,)),
    "F6_E2M3": Minifloat(2, 3, 1),
    "F6_E3M2": Minifloat(3, 2, 3),
    "F4": Minifloat(2, 1, 1),
}
BITS = {name: 8 * struct.calcsize(f"<{code}") for name, code in _STRUCT.items()} | {
    "C64": 64,
    "F8_E8M0": 8,
}
BITS |= {name: kind.bits for name, kind in MINIFLOATS.items()}


def draw(seed: str, count: int, low: int, high: int) -> list[int]:
    """`count` integers from `low` to `high`, both included, that depend on `seed` alone."""
    words = struct.unpack(f"<{count}Q", hashlib.shake_128(seed.encode()).digest(8 * count))
    return [low + word % (high - low + 1) for word in words]


def stream(codes: Sequence[int], bits: int) -> bytes:
    """Unsigned codes as one run of bits, the lowest first."""
    return sum(code << at * bits for at, code in enumerate(codes)).to_bytes(
        -(-len(codes) * bits // 8), "little"
    )


class Entry(NamedTuple):
    """A dense tensor, under safetensors' name of its dtype."""

    dtype: str
    shape: Shape
    data: bytes

    def numbers(self, count: int) -> list[float]:
        if code := _STRUCT.get(self.dtype):
            return [number for (number,) in struct.iter_unpack(f"<{code}", self.data)][:count]
        bits, word = BITS[self.dtype], int.from_bytes(self.data, "little")
        codes = [
            word >> at * bits & (1 << bits) - 1 for at in range(min(count, math.prod(self.shape)))
        ]
        if self.dtype == "F8_E8M0":
            return [math.nan if code == 255 else math.ldexp(1, code - 127) for code in codes]
        return list(map(MINIFLOATS[self.dtype].value, codes))

    def listed(self) -> dict[str, Any]:
        return listed(self.dtype.lower(), self.shape, self.data, self.numbers(SHOWN))


class Decoded(NamedTuple):
    """What a quantized tensor stands for. `values` are float32, flat or in shape."""

    type: str
    shape: Shape
    values: Any

    def listed(self) -> dict[str, Any]:
        values = (np.asarray(self.values, np.float32).reshape(-1) + np.float32(0)).astype(
            "<f4"
        )  # -0 counts as 0
        return listed(self.type, self.shape, values.tobytes(), values[:SHOWN].tolist())


def entry(dtype: str, shape: Sequence[int], numbers: Sequence[float]) -> Entry:
    """A tensor of these numbers, in a dtype that `struct` has or in BF16, which must hold them exactly."""
    if dtype == "BF16":
        return Entry(
            dtype, tuple(shape), b"".join(struct.pack("<f", number)[2:] for number in numbers)
        )
    return Entry(dtype, tuple(shape), struct.pack(f"<{len(numbers)}{_STRUCT[dtype]}", *numbers))


def scalar(dtype: str, number: float) -> Entry:
    return entry(dtype, (), [number])


def dense(dtype: str, shape: Sequence[int], seed: str = "") -> Entry:
    """A tensor of any dtype, with finite values that depend on the arguments alone."""
    count, bits, seed = math.prod(shape), BITS[dtype], f"{dtype} {tuple(shape)} {seed}"
    if dtype in ("F16", "BF16", "F32", "F64", "C64"):
        top = 1 << {"F16": 10, "BF16": 7}.get(dtype, 23)
        return entry(
            dtype,
            shape,
            [code / top for code in draw(seed, count * (1 + (dtype == "C64")), -top, top)],
        )
    highest = 1 if dtype == "BOOL" else 0x7B if dtype.startswith("F8") else (1 << bits) - 1
    return Entry(dtype, tuple(shape), stream(draw(seed, count, 0, highest), bits))


def header_of(entries: Mapping[str, Entry], metadata: Any = None) -> dict[str, Any]:
    header, offset = {} if metadata is None else {"__metadata__": metadata}, 0
    for name, (dtype, shape, data) in entries.items():
        header[name] = {
            "dtype": dtype,
            "shape": list(shape),
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    return header


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def framed(header: bytes | Mapping[str, Any], payload: bytes = b"", *, shift: int = 0) -> bytes:
    """A safetensors file from any header, padded so that the payload starts `shift` past a multiple of 8."""
    text = header if isinstance(header, bytes) else compact(header)
    text += b" " * ((shift - len(text)) % 8)
    return struct.pack("<Q", len(text)) + text + payload


def container(entries: Mapping[str, Entry], metadata: Any = None, *, shift: int = 0) -> bytes:
    """A safetensors file. The widest elements come first, so all are aligned unless there is a `shift`."""
    ordered = dict(sorted(entries.items(), key=lambda item: -BITS.get(item[1].dtype, 8)))
    return framed(
        header_of(ordered, metadata),
        b"".join(entry.data for entry in ordered.values()),
        shift=shift,
    )
