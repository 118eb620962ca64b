"""Each function takes a variant first, checks every size, and then releases the GIL."""

from uqff.quant.kernels import Format
from uqff.storage.buffers import Array, Bytes

variants: tuple[str, ...]

def cast(variant: str, data: Bytes, source: int, out: Bytes, target: int, /) -> bool: ...
def peak(variant: str, data: Bytes, dtype: int, /) -> float: ...
def encode(
    variant: str,
    format: Format,
    data: Bytes,
    dtype: int,
    weights: Array,
    trials: Array,
    nudges: Array,
    /,
    *parts: Bytes,
) -> bool:
    """False if a value is not finite or a scale overflows. `weights` is empty when all values count alike."""

def decode(variant: str, format: Format, out: Bytes, dtype: int, /, *parts: Bytes) -> bool: ...
def encode_fp8(variant: str, data: Bytes, dtype: int, out: Bytes, gain: float, /) -> bool: ...
def decode_fp8(variant: str, codes: Bytes, out: Bytes, dtype: int, scale: float, /) -> bool: ...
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
    """One row, from F32 scales and zeros."""
