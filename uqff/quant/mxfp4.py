"""MXFP4: 4-bit floats, with a power of two for each 32 of them."""

from dataclasses import dataclass

import numpy as np

from uqff.quant.bits import pack_stream, unpack_stream
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import U8
from uqff.storage.buffers import Array

_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _power(exponents: Array) -> Array:
    """The engine puts the byte into a float's exponent field, so 0 gives 0 and 255 infinity."""
    return (exponents.astype(np.uint32) << 23).view(np.float32)


@dataclass(frozen=True)
class Mxfp4(Blockwise):
    @property
    def name(self) -> str:
        return "mxfp4"

    @property
    def family(self) -> Family:
        return Family.MXFP4

    @property
    def block_size(self) -> int:
        return 32

    def parts(self, shape: Shape) -> dict[str, Part]:
        *rows, length = shape
        return {MAIN: Part(U8, (*rows, length // 2), 16), "scales": Part(U8, (*rows, length // 32), 1)}

    def _decode(self, *parts: Array) -> Array:
        values: Array = _VALUES[unpack_stream(parts[0], 4)] * _power(parts[1])
        return values

    def _encode(self, x: Array, importance: Array | None) -> tuple[Array, ...]:
        exponent = np.maximum(np.abs(x).max(1, keepdims=True).view(np.int32) >> 23, 3) - 2
        q = np.searchsorted((_VALUES[:7] + _VALUES[1:8]) / 2, np.abs(x) / _power(exponent)) + 8 * (x < 0)
        return pack_stream(q.astype(np.uint8), 4), exponent.astype(np.uint8)
