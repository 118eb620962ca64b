"""Conversions between float types, on little-endian bytes.

Every conversion rounds to the nearest value, with ties to even, and gives the same bits on every
machine. BF16 and E4M3 are converted by hand, so that jobs need not import ml_dtypes.
`kernels/floats.h` is the twin of this module in C.
"""

import functools
from collections.abc import Iterator

import numpy as np

from uqff.quant import kernels
from uqff.quant.dtypes import BF16, DTYPES, F8_E4M3, F16, F32, DType, to_array, to_bytes
from uqff.quant.kernels import DTYPE_CODES
from uqff.storage.buffers import Array, Bytes, allocate

CHUNK = 1 << 16
"""How many values numpy works on at a time, so that its temporary arrays stay in the cache."""

F64 = DTYPES["f64"]
_NUMPY_CODES = {F32: "<f4", F64: "<f8"}

_ORDERED_BY_BITS = (F16, BF16, F32, F64, F8_E4M3, DTYPES["f8_e5m2"])
"""The types whose bits, without the sign, grow with the magnitude, on through infinity to NaN."""


def divide_up(count: int, divisor: int) -> int:
    """Divide two integers, and round the quotient up."""
    return -(-count // divisor)


def split_range(count: int, step: int = CHUNK) -> Iterator[tuple[int, int]]:
    """Cut the range from 0 to `count` into pairs of a start and a stop, at most `step` apart."""
    return ((start, min(start + step, count)) for start in range(0, count, step))


def slice_elements(data: Bytes, dtype: DType, start: int, stop: int) -> Bytes:
    """Return the bytes of the elements `start` to `stop`, without copying them."""
    return data[dtype.nbytes(start) : dtype.nbytes(stop)]


def count_floats(data: Bytes, dtype: DType) -> int:
    """Count the floats in `data`. Raise `ValueError` unless it holds whole floats."""
    count, rest = divmod(data.size * 8, dtype.bits)
    if rest or not dtype.is_float:
        raise ValueError(f"expected whole floats, found {data.size} bytes of {dtype.name}")
    return count


def widen(data: Bytes, dtype: DType) -> Array:
    """Return the values as native float32, which is exact for every type but F64.

    The result may share the memory of `data`.
    """
    if dtype == BF16:
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype == F8_E4M3:
        return _tabulate_e4m3()[data]
    if dtype == F16:
        return _quieten_nans(data.view("<f2").astype(np.float32))
    values = data.view(_NUMPY_CODES[dtype]) if dtype in _NUMPY_CODES else to_array(data, dtype)
    return values.astype(np.float32, copy=False)


@functools.cache
def _tabulate_e4m3() -> Array:
    """Return the value of each of the 256 E4M3 codes."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    significand = mantissa + 8.0 * (exponent > 0)
    values = np.ldexp(significand, np.maximum(exponent, 1) - 10)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _quieten_nans(values: Array) -> Array:
    """Set the quiet bit of each float32 NaN, in place.

    Processors do so when they convert F16, but numpy does so on some machines only.
    """
    is_nan = np.isnan(values)
    if is_nan.any():
        values.view(np.uint32)[is_nan] |= 0x400000
    return values


def narrow(values: Array, dtype: DType) -> Bytes:
    """Round native float32 values to `dtype`, and return their bytes.

    A value that is too large becomes infinite, or NaN in E4M3, which has no infinity.
    """
    values = np.ascontiguousarray(values).reshape(-1)
    if dtype == BF16:
        return _narrow_to_bf16(values)
    if dtype == F16:
        return _narrow_to_f16(values)
    if dtype == F8_E4M3:
        return _narrow_to_e4m3(values)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype in _NUMPY_CODES:
            return values.astype(_NUMPY_CODES[dtype]).view(np.uint8)
        return to_bytes(values.astype(dtype.numpy))


def _narrow_to_bf16(values: Array) -> Bytes:
    """Keep the upper 16 bits of each float32, rounded. A NaN stays a NaN, and becomes quiet."""
    bits = values.view(np.uint32)
    # Adding just under a half, and the last bit that is kept, sends ties to the even neighbour.
    rounded = bits + (0x7FFF + ((bits >> 16) & 1))
    rounded = np.where(np.isnan(values), bits | 0x400000, rounded)
    return (rounded >> 16).astype("<u2").view(np.uint8)


def _narrow_to_f16(values: Array) -> Bytes:
    """Let numpy round to F16, and then give each NaN the bits that a processor would give it."""
    with np.errstate(over="ignore", invalid="ignore"):
        halves = values.astype(np.float16).view(np.uint16)
    is_nan = np.isnan(values)
    if is_nan.any():
        bits = values.view(np.uint32)[is_nan]
        sign, mantissa = (bits >> 16) & 0x8000, (bits >> 13) & 0x3FF
        halves[is_nan] = sign | 0x7E00 | mantissa
    return halves.astype("<u2", copy=False).view(np.uint8)


def _narrow_to_e4m3(values: Array) -> Bytes:
    """Round to E4M3, which has 3 bits of mantissa and an exponent bias of 7."""
    bits = values.view(np.uint32)
    # The cap is 480, whose code would be that of NaN.
    magnitude = np.minimum(bits & 0x7FFFFFFF, 0x43F00000)
    # A normal number drops 20 bits, with ties to even, and changes its bias from 127 to 7.
    normal = ((magnitude + (0x7FFFF + ((magnitude >> 20) & 1))) >> 20) - (120 << 3)
    # The last bit of 2^14 is worth 2^-9, so adding it leaves a count of subnormal steps there.
    subnormal = (magnitude.view(np.float32) + np.float32(1 << 14)).view(np.uint32)
    least_normal = 121 << 23  # These are the bits of 2^-6.
    sign = (bits >> 24) & 0x80
    codes: Array = np.where(magnitude < least_normal, subnormal, normal) | sign
    return codes.astype(np.uint8)


def round_to(values: Array, dtype: DType) -> Array:
    """Return what float32 values become when they are stored as `dtype` and read back."""
    return widen(narrow(values, dtype), dtype).reshape(values.shape)


def _round_to_odd(data: Bytes) -> Array:
    """Cut F64 values to float32, and set the last bit of those that lost something.

    Rounding such a result again, to a narrower type, gives what one direct rounding would.
    """
    exact = data.view("<f8")
    nearest = exact.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    odd: Array = (toward_zero | (nearest != exact)).view(np.float32)
    return odd


def cast(data: Bytes, source: DType, target: DType, out: Bytes | None = None) -> Bytes:
    """Convert floats from one type to another.

    Args:
        data: The values.
        source: Their type.
        target: The type to convert them to.
        out: A buffer for the result.

    Returns:
        The converted values. Without `out`, they are `data` itself if the types are equal.

    Raises:
        ValueError: A type is no float, or a buffer has the wrong size.
    """
    count = count_floats(data, source)
    if out is None:
        if source == target:
            return data
        out = allocate(target.nbytes(count))
    if count_floats(out, target) != count:
        raise ValueError(f"{count} values of {target.name} do not take {out.size} bytes")
    if source == target:
        out[:] = data
        return out
    source_code, target_code = DTYPE_CODES.get(source), DTYPE_CODES.get(target)
    has_kernel = source_code is not None and target_code is not None
    if has_kernel and kernels.run("cast", data, source_code, out, target_code):
        return out
    rounds_twice = source == F64 and target != F32
    with np.errstate(over="ignore", invalid="ignore"):
        for start, stop in split_range(count):
            chunk = slice_elements(data, source, start, stop)
            values = _round_to_odd(chunk) if rounds_twice else widen(chunk, source)
            slice_elements(out, target, start, stop)[:] = narrow(values, target)
    return out


def find_peak(data: Bytes, dtype: DType) -> float:
    """Return the largest magnitude among the values.

    It is NaN if any value is NaN, else infinite if any value is, and 0 if there are no values.
    """
    if dtype in DTYPE_CODES:
        peak = kernels.run("peak", data, DTYPE_CODES[dtype])
        if peak is not None:
            return float(peak)
    ranges = split_range(count_floats(data, dtype), 4 * CHUNK)
    chunks = [slice_elements(data, dtype, start, stop) for start, stop in ranges]
    if dtype not in _ORDERED_BY_BITS:
        peaks = [np.abs(widen(chunk, dtype)).max() for chunk in chunks]
        return float(np.max(peaks, initial=0))
    # Comparing the bits as integers spares converting any value but the largest.
    word = f"<u{dtype.word_nbytes}"
    without_sign = (1 << (dtype.bits - 1)) - 1
    largest = max(((chunk.view(word) & without_sign).max() for chunk in chunks), default=0)
    largest_bytes = np.array([largest], word).view(np.uint8)
    return float(cast(largest_bytes, dtype, F64).view("<f8")[0])
