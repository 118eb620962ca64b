"""Conversions between float types, on little-endian bytes."""

import functools
from collections.abc import Iterator

import numpy as np

from uqff.errors import ArgumentError
from uqff.quant import kernels
from uqff.quant.dtypes import BF16, DTYPES, F8_E4M3, F16, F32, DType, to_array, to_bytes
from uqff.quant.kernels import DTYPE_CODES
from uqff.storage.buffers import Array, Bytes, allocate

CHUNK = 1 << 16
"""How many values numpy works on at a time, so that its temporaries stay in the cache."""

F64 = DTYPES["f64"]
_NUMPY = {F32: "<f4", F64: "<f8"}
# Without its sign bit, the bit pattern of these types grows with the magnitude, on through infinity to NaN.
_ORDERED = (F16, BF16, F32, F64, F8_E4M3, DTYPES["f8_e5m2"])


def split_range(count: int, step: int = CHUNK) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, count)) for start in range(0, count, step))


def count_of(data: Bytes, dtype: DType) -> int:
    count, rest = divmod(data.size * 8, dtype.bits)
    if rest or not dtype.is_float:
        raise ArgumentError(f"expected whole floats, found {data.size} bytes of {dtype.name}")
    return count


@functools.cache
def _e4m3_values() -> Array:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _quiet(values: Array) -> Array:
    """Make NaNs quiet, in place. Processors do so when they convert F16, and numpy does on some machines only."""
    if (found := np.isnan(values)).any():
        values.view(f"u{values.itemsize}")[found] |= 1 << np.finfo(values.dtype).nmant - 1
    return values


def widen(data: Bytes, dtype: DType) -> Array:
    """The values as native float32, which is exact for every type but F64. The result may be a view of `data`."""
    if dtype == BF16:
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype == F8_E4M3:
        return _e4m3_values()[data]
    if dtype == F16:
        return _quiet(data.view("<f2").astype(np.float32))
    values = data.view(_NUMPY[dtype]) if dtype in _NUMPY else to_array(data, dtype)
    return values.astype(np.float32, copy=False)


def narrow(values: Array, dtype: DType) -> Bytes:
    """Round native float32 values to nearest even. What is too large becomes infinite, or NaN in E4M3."""
    values = np.ascontiguousarray(values).reshape(-1)
    bits = values.view(np.uint32)
    if dtype == BF16:
        rounded = np.where(np.isnan(values), bits | 0x400000, bits + (0x7FFF + (bits >> 16 & 1)))
        return (rounded >> 16).astype("<u2").view(np.uint8)
    if dtype == F16:
        with np.errstate(over="ignore", invalid="ignore"):
            halves = values.astype(np.float16).view(np.uint16)
        if (found := np.isnan(values)).any():
            halves[found] = bits[found] >> 16 & 0x8000 | 0x7E00 | bits[found] >> 13 & 0x3FF
        return halves.astype("<u2", copy=False).view(np.uint8)
    if dtype == F8_E4M3:
        size = np.minimum(bits & 0x7FFFFFFF, 0x43F00000)  # 480, whose code would be that of NaN
        normal = ((size + (0x7FFFF + (size >> 20 & 1))) >> 20) - (120 << 3)
        subnormal = (size.view(np.float32) + np.float32(1 << 14)).view(
            np.uint32
        )  # in steps of 2^-9
        codes: Array = np.where(size < 121 << 23, subnormal, normal) | bits >> 24 & 0x80
        return codes.astype(np.uint8)
    with np.errstate(over="ignore", invalid="ignore"):
        return (
            values.astype(_NUMPY[dtype]).view(np.uint8)
            if dtype in _NUMPY
            else to_bytes(values.astype(dtype.numpy))
        )


def rounded(values: Array, dtype: DType) -> Array:
    """What float32 values become when they are stored as `dtype`."""
    return widen(narrow(values, dtype), dtype).reshape(values.shape)


def _to_odd(data: Bytes) -> Array:
    """F64 as float32, with the last bit set where inexact, so that a second rounding gives what one would."""
    exact = data.view("<f8")
    near = exact.astype(np.float32)
    toward_zero = near.view(np.uint32) - (np.abs(near) > np.abs(exact))
    odd: Array = (toward_zero | (near != exact)).view(np.float32)
    return odd


def cast(data: Bytes, source: DType, target: DType, out: Bytes | None = None) -> Bytes:
    """Convert between any float types, rounding to nearest even. Without `out`, the result may be `data` itself."""
    count = count_of(data, source)
    if out is None:
        if source == target:
            return data
        out = allocate(target.nbytes(count))
    if count_of(out, target) != count:
        raise ArgumentError(f"{count} values of {target.name} do not take {out.size} bytes")
    if source == target:
        out[:] = data
        return out
    codes = DTYPE_CODES.get(source), DTYPE_CODES.get(target)
    if None not in codes and kernels.run("cast", data, codes[0], out, codes[1]):
        return out
    with np.errstate(over="ignore", invalid="ignore"):
        for start, stop in split_range(count):
            piece = data[source.nbytes(start) : source.nbytes(stop)]
            values = _to_odd(piece) if source == F64 and target != F32 else widen(piece, source)
            out[target.nbytes(start) : target.nbytes(stop)] = narrow(values, target)
    return out


def find_peak(data: Bytes, dtype: DType) -> float:
    """The largest magnitude: NaN if any value is NaN, else infinite if any is, and 0 if there are no values."""
    if (
        dtype in DTYPE_CODES
        and (found := kernels.run("peak", data, DTYPE_CODES[dtype])) is not None
    ):
        return float(found)
    pieces = [
        data[dtype.nbytes(a) : dtype.nbytes(b)]
        for a, b in split_range(count_of(data, dtype), 4 * CHUNK)
    ]
    if dtype not in _ORDERED:
        return float(np.max([np.abs(widen(piece, dtype)).max() for piece in pieces], initial=0))
    word, mask = f"<u{dtype.word_nbytes}", (1 << dtype.bits - 1) - 1
    largest = np.array(
        [max(((piece.view(word) & mask).max() for piece in pieces), default=0)], word
    )
    return float(cast(largest.view(np.uint8), dtype, F64).view("<f8")[0])
