"""The bridge to the C kernels, and the choice between them and numpy.

The extension is optional. It holds the kernels once for each kind of processor, and numpy can do
the same work without it. Each of these is a *variant*, and all variants give the same bytes.
`variant.h` is the place to start reading the C.
"""

import functools
import os
from types import ModuleType
from typing import Any, NamedTuple

from uqff.errors import ArgumentError
from uqff.quant.dtypes import BF16, F8_E4M3, F16, F32, DType

DTYPE_CODES = {F32: 0, F16: 1, BF16: 2, F8_E4M3: 3}
"""The dtypes that the kernels know, with their numbers in `enum dtype` of api.h."""

MAX_BLOCK_SIZE = 256
"""The most values that a kernel can take as one block. It is `MAX_BLOCK` in api.h."""


class BlockFormat(NamedTuple):
    """A quantized type, as the kernels are told of it.

    Attributes:
        kernel: The name of its row in `FORMATS` of module.c.
        bits: The width of a code.
        block_size: How many values a block holds.
        scale_dtype: The dtype code of the scales, for the types that let it be chosen.
    """

    kernel: str
    bits: int
    block_size: int
    scale_dtype: int


def make_format(kernel: str, bits: int, block_size: int, scale_dtype: DType = F32) -> BlockFormat:
    """Describe a quantized type to the kernels."""
    return BlockFormat(kernel, bits, block_size, DTYPE_CODES[scale_dtype])


@functools.cache
def _load_extension() -> ModuleType | None:
    """Import the extension, or return None if it was not built."""
    try:
        from uqff.quant.kernels import _native
    except ImportError:
        return None
    return _native


def list_variants() -> tuple[str, ...]:
    """Return the variants that this installation can run on this processor, fastest first."""
    extension = _load_extension()
    compiled = extension.variants if extension else ()
    return (*compiled, "numpy")


def choose_variant() -> str:
    """Return the variant that does the arithmetic: "avx2", "baseline" or "numpy".

    It is the fastest one, unless the environment variable UQFF_KERNELS names another.

    Raises:
        ArgumentError: UQFF_KERNELS names a variant that cannot run here.
    """
    choices = list_variants()
    chosen = os.environ.get("UQFF_KERNELS") or choices[0]
    if chosen not in choices:
        raise ArgumentError(
            f"UQFF_KERNELS is {chosen!r}, but this installation runs only {', '.join(choices)}"
        )
    return chosen


def run(function: str, *arguments: Any) -> Any:
    """Call a kernel in the chosen variant.

    Args:
        function: The name of a function in `_native.pyi`.
        arguments: Its arguments, without the variant.

    Returns:
        The function's result, or None if the variant is numpy and the caller must do the work.
    """
    variant = choose_variant()
    if variant == "numpy":
        return None
    return getattr(_load_extension(), function)(variant, *arguments)
