"""The C kernels, where they were built, and the choice between them and numpy. All variants give the same bytes."""

import functools
import os
from types import ModuleType
from typing import Any, NamedTuple

from uqff.errors import ArgumentError
from uqff.quant.dtypes import BF16, F8_E4M3, F16, F32, DType

DTYPE_CODES = {F32: 0, F16: 1, BF16: 2, F8_E4M3: 3}  # `enum dtype` of api.h
MAX_BLOCK_SIZE = 256


class Format(NamedTuple):
    """A block type, as the kernels are told of it."""

    kernel: str
    bits: int
    block_size: int
    scale_dtype: int

    @classmethod
    def of(cls, kernel: str, bits: int, block_size: int, scale_dtype: DType = F32) -> "Format":
        return cls(kernel, bits, block_size, DTYPE_CODES[scale_dtype])


@functools.cache
def _extension() -> ModuleType | None:
    try:
        from uqff.quant.kernels import _native
    except ImportError:
        return None
    return _native


def list_variants() -> tuple[str, ...]:
    """The variants that this installation can run on this processor, fastest first."""
    extension = _extension()
    return (*(extension.variants if extension else ()), "numpy")


def choose_variant() -> str:
    """Which code does the arithmetic: "avx2", "baseline" or "numpy". The variable UQFF_KERNELS forces one."""
    choices = list_variants()
    chosen = os.environ.get("UQFF_KERNELS") or choices[0]
    if chosen not in choices:
        raise ArgumentError(
            f"UQFF_KERNELS is {chosen!r}, but this installation runs only {', '.join(choices)}"
        )
    return chosen


def run(function: str, *arguments: Any) -> Any:
    """Call a function of `_native.pyi` in the chosen variant. The result is None only if numpy must do the work."""
    chosen = choose_variant()
    return None if chosen == "numpy" else getattr(_extension(), function)(chosen, *arguments)
