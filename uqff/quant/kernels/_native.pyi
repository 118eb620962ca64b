"""The functions of the C extension, which module.c defines.

Each takes the name of a variant first, checks every size, and then works without the GIL. A wrong
size or an unknown format raises `ValueError`. A dtype is a number from `DTYPE_CODES`. A function
that cannot otherwise fail returns True, so that `kernels.run` can tell it from numpy's None.
"""

from uqff.quant.kernels import BlockFormat
from uqff.storage.buffers import Array, Bytes

variants: tuple[str, ...]

def cast(variant: str, data: Bytes, source: int, out: Bytes, target: int, /) -> bool:
    """Convert floats from one dtype to another."""

def peak(variant: str, data: Bytes, dtype: int, /) -> float:
    """Return the largest magnitude, as `floats.find_peak` defines it."""

def encode(
    variant: str,
    format: BlockFormat,
    data: Bytes,
    dtype: int,
    importance: Array,
    trials: Array,
    steps: Array,
    nudges: Array,
    /,
    *parts: Bytes,
) -> bool:
    """Fill `parts`. `importance` is empty when all values count alike.

    The result is False if a value is not finite, if a scale overflows, if some importance is
    negative or not finite, or if all the importance of a block is zero.
    """

def decode(variant: str, format: BlockFormat, out: Bytes, dtype: int, /, *parts: Bytes) -> bool:
    """Decode whole blocks of any type but FP8 and HQQ."""

def encode_fp8(variant: str, data: Bytes, dtype: int, out: Bytes, gain: float, /) -> bool:
    """Multiply the values by `gain`, and store them as E4M3."""

def decode_fp8(variant: str, codes: Bytes, out: Bytes, dtype: int, scale: float, /) -> bool:
    """Multiply E4M3 codes by `scale`."""

def decode_hqq(
    variant: str,
    bits: int,
    shift: int,
    out: Bytes,
    dtype: int,
    words: Bytes,
    scales: Bytes,
    zeros: Bytes,
    /,
) -> bool:
    """Decode one row of HQQ, whose codes start at bit `shift`. Scales and zeros are F32."""

def add_low_rank(
    variant: str, data: Bytes, dtype: int, left: Array, strips: Array, rank: int, out: Bytes, /
) -> bool:
    """Fill `out` with what `low_rank.add_low_rank` returns."""
