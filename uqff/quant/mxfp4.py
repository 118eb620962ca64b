"""MXFP4: 4-bit floats, with a power of two for each 32 of them."""

from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, searches
from uqff.quant.bits import pack_stream, unpack_stream
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import U8
from uqff.quant.kernels import Format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _power(exponents: Array) -> Array:
    """The engine puts the byte into a float's exponent field, so 0 gives 0 and 255 infinity."""
    return (exponents.astype(np.uint32) << 23).view(np.float32)


def _nearest(size: Array) -> Array:
    """The nearest magnitude, ties to even. Adding a large power of two leaves just the digits that the type has."""
    size = np.minimum(size, 6)
    large = _power((np.maximum(size, 1).view(np.int32) >> 23) + 22)
    result: Array = size + large - large
    return result


@dataclass(frozen=True)
class Mxfp4(Blockwise):
    @property
    def name(self) -> str:
        return "mxfp4"

    @property
    def family(self) -> Family:
        return Family.MXFP4

    @property
    def max_relative_error(self) -> float:
        return 0.45

    @property
    def block_size(self) -> int:
        return 32

    def parts(self, shape: Shape) -> dict[str, Part]:
        *rows, length = shape
        return {
            MAIN: Part(U8, (*rows, length // 2), 16),
            "scales": Part(U8, (*rows, length // 32), 1),
        }

    @property
    def _format(self) -> Format:
        return Format.of("mxfp4", 4, 32)

    def _search(self, weighted: bool) -> Search:
        return searches.mxfp4(weighted)

    def _decode(self, *parts: Array) -> Array:
        values: Array = _VALUES[unpack_stream(parts[0], 4)] * _power(parts[1])
        return values

    def _encode(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        size = np.abs(x)
        peak = size.max(0)
        if (peak >= 7 * 2.0**125).any():  # these would round to a value beyond float32
            raise fit.ScaleOverflowError
        # The standard's scale puts the peak between 4 and 8. The bounds keep half and twice that scale storable.
        exponent = np.clip((peak.view(np.int32) >> 23) - 2, 2, 252)
        size *= _power(254 - exponent)
        best = fit.Best(np.ones_like(peak))
        for factor, _ in search.trials:
            r = _nearest(size * (1 / factor)) * factor - size
            best.offer(fit.total(r * r, w), np.full_like(peak, factor))
        v = _nearest(size * (1 / best.values[0]))
        q = np.where(v < 1, (v + v).astype(np.int32), (v.view(np.int32) >> 22) - 252).astype(
            np.uint8
        )
        q |= (x < 0).view(np.uint8) << 3
        return pack_stream(q.T, 4), (exponent + (best.values[0].view(np.int32) >> 23) - 127).astype(
            np.uint8
        )
