"""Quick looks at a tensor's stored bytes, which spare `verify` the decoding of sound tensors.

A *screen* takes some blocks of one part, and returns a magnitude:

- It is 0 if the blocks are blank.
- It is NaN, or at least `SUSPECT`, if they may decode to something that is not finite. Only
  decoding can then say whether they do.

Nothing here knows a type by name. Each codec's `scale_layout` says where to look.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from uqff.quant.codec import MAIN, Codec, Part, ScaleLayout
from uqff.quant.dtypes import F32
from uqff.quant.floats import find_peak
from uqff.quant.types import ALL_TYPES
from uqff.storage.buffers import Bytes, allocate

Screen: TypeAlias = Callable[[Bytes], float]

SUSPECT = 2.0**50
"""Below this, no scale can overflow float32: a decoder multiplies a code by at most two floats."""

VITAL = frozenset(name for codec in ALL_TYPES.values() for name in codec.vital_parts)
"""The names of the parts that cannot be blank in a real matrix."""

# Real data is seldom blank, so a look at its start nearly always settles that it is not.
_GLANCE_BLOCKS = 8
_GLANCE_NBYTES = 256


def make_screens(codec: Codec, parts: dict[str, Part]) -> dict[str, Screen] | None:
    """Return a screen for each part of a tensor, or None if its type has to be decoded."""
    layout = codec.scale_layout
    if layout is None:
        return None
    return {name: _choose_screen(codec, layout, name, part) for name, part in parts.items()}


def _choose_screen(codec: Codec, layout: ScaleLayout, name: str, part: Part) -> Screen:
    if name == MAIN and layout.in_blocks:
        return functools.partial(_screen_blocks, codec, layout, part.step)
    if name == layout.exponent_part:
        return _screen_exponents
    if part.dtype.is_float:
        return functools.partial(find_peak, dtype=part.dtype)
    return functools.partial(_screen_codes, layout.magnitude_mask)


def _screen_codes(magnitude_mask: int, data: Bytes) -> float:
    """Return 1 if any code has a magnitude, and 0 otherwise. Integer codes are always finite."""
    return float((data[:_GLANCE_NBYTES] & magnitude_mask).any() or (data & magnitude_mask).any())


def _screen_exponents(data: Bytes) -> float:
    """Return the largest of the scales that these float32 exponent fields stand for."""
    largest = int(data.max())
    return 2.0 ** (largest - 127) if largest else 0.0


def _screen_blocks(codec: Codec, layout: ScaleLayout, block_nbytes: int, data: Bytes) -> float:
    """Screen blocks that hold their own scales, by those scales and the first few values."""
    glance = _decode_peak(codec, block_nbytes, data[: _GLANCE_BLOCKS * block_nbytes])
    if not glance:
        # Scales alone cannot show whether all the values are zero.
        return _decode_peak(codec, block_nbytes, data)
    peaks = [glance]
    count = data.size // block_nbytes
    for offset, dtype in layout.in_blocks:
        word = f"<u{dtype.word_nbytes}"
        scales = np.ndarray(count, word, buffer=data, offset=offset, strides=(block_nbytes,))
        peaks.append(find_peak(scales.copy().view(np.uint8), dtype))
    return float(np.max(peaks))  # Unlike Python's `max`, this never drops a NaN.


def _decode_peak(codec: Codec, block_nbytes: int, blocks: Bytes) -> float:
    """Decode blocks, and return the largest magnitude among their values."""
    count = blocks.size // block_nbytes
    values = allocate(F32.nbytes(count * codec.block_size))
    codec.decode({MAIN: blocks}, values, F32)
    return find_peak(values, F32)
