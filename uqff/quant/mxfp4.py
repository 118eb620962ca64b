"""MXFP4, the OCP's microscaling format: 4-bit floats, with a power of two for each 32 of them.

A code is a sign bit and one of eight magnitudes. A block's scale is one byte, which is the
exponent field of a float32. Codes and scales are stored as two parts, as UQFF has them.
"""

from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, searches
from uqff.quant.bits import pack_stream, unpack_stream
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, ScaleLayout, Shape
from uqff.quant.dtypes import U8
from uqff.quant.kernels import BlockFormat, make_format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_BLOCK_SIZE = 32

_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
"""The value of each code."""

_TOO_LARGE = 7 * 2.0**125
"""From here on, a value would be rounded to one that float32 cannot hold."""


@dataclass(frozen=True)
class Mxfp4(Blockwise):
    """The MXFP4 type, which has no parameters."""

    @property
    def name(self) -> str:
        return "mxfp4"

    @property
    def family(self) -> Family:
        return Family.MXFP4

    @property
    def block_size(self) -> int:
        return _BLOCK_SIZE

    @property
    def max_relative_error(self) -> float:
        return 0.45

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return MAIN, "scales"

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout(exponent_part="scales", magnitude_mask=0x77)

    def parts(self, shape: Shape) -> dict[str, Part]:
        *outer, width = shape
        return {
            MAIN: Part(U8, (*outer, width // 2), step=_BLOCK_SIZE // 2),
            "scales": Part(U8, (*outer, width // _BLOCK_SIZE), step=1),
        }

    @property
    def _format(self) -> BlockFormat:
        return make_format("mxfp4", 4, _BLOCK_SIZE)

    def _plan_search(self, weighted: bool) -> Search:
        return searches.plan_mxfp4(weighted)

    def _decode_chunk(self, *parts: Array) -> Array:
        codes, exponents = parts
        values: Array = _VALUES[unpack_stream(codes, 4)] * _make_power_of_two(exponents)
        return values

    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        magnitude = np.abs(x)
        peak = magnitude.max(0)
        if (peak >= _TOO_LARGE).any():
            raise fit.ScaleOverflowError
        # The standard's scale puts the peak between 4 and 8. The bounds make sure that half and
        # twice that scale can be stored too.
        exponent = np.clip(_read_exponent(peak) - 2, 2, 252)
        magnitude *= _make_power_of_two(254 - exponent)  # This divides by the scale.

        best = fit.Best(np.ones_like(peak))
        for factor, _ in search.trials:
            error = _round_magnitude(magnitude * (1 / factor)) * factor - magnitude
            best.offer(fit.sum_in_order(error * error, w), np.full_like(peak, factor))
        (best_factor,) = best.values

        q = _encode_magnitude(_round_magnitude(magnitude * (1 / best_factor)))
        q |= (x < 0).view(np.uint8) << 3
        scales = exponent + _read_exponent(best_factor) - 127
        return pack_stream(q.T, 4), scales.astype(np.uint8)


def _read_exponent(positive: Array) -> Array:
    """Return the exponent field of float32 values that have no sign bit."""
    return positive.view(np.int32) >> 23


def _make_power_of_two(exponents: Array) -> Array:
    """Return the floats with these exponent fields. As in mistral.rs, 0 is 0 and 255 infinity."""
    return (exponents.astype(np.uint32) << 23).view(np.float32)


def _round_magnitude(magnitude: Array) -> Array:
    """Round to the nearest of the eight magnitudes, with ties to even."""
    magnitude = np.minimum(magnitude, 6)
    # Adding a large power of two, and taking it away again, leaves just the digits that a code has.
    large = _make_power_of_two(_read_exponent(np.maximum(magnitude, 1)) + 22)
    rounded: Array = magnitude + large - large
    return rounded


def _encode_magnitude(magnitude: Array) -> Array:
    """Return the codes, from 0 to 7, of magnitudes that are rounded already."""
    # From 1 on, a code is the float's exponent and its first bit of mantissa, less a constant.
    normal = (magnitude.view(np.int32) >> 22) - 252
    subnormal = (magnitude + magnitude).astype(np.int32)
    return np.where(magnitude < 1, subnormal, normal).astype(np.uint8)
