"""F8Q8: 32 signed bytes behind an E4M3 scale, in blocks that run over the flattened tensor."""

import math
from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, floats, searches
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import F8_E4M3, U8
from uqff.quant.fp8 import ENGINE_E4M3_MAX
from uqff.quant.kernels import Format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_UNIT = np.array(1 / ENGINE_E4M3_MAX)
_LARGEST = 137  # the code 127 at the scale 448, and less than half a step more


def _snap(scale: Array) -> Array:
    return floats.rounded(np.minimum(np.abs(scale), 448), F8_E4M3)


@dataclass(frozen=True)
class F8q8(Blockwise):
    @property
    def name(self) -> str:
        return "f8q8"

    @property
    def family(self) -> Family:
        return Family.F8Q8

    @property
    def max_relative_error(self) -> float:
        return 0.12

    @property
    def block_size(self) -> int:
        return 32

    def find_misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(U8, (-(-math.prod(shape) // 32) * 33,), 33)}

    @property
    def _format(self) -> Format:
        return Format.of("f8q8", 8, 32)

    def _search(self, weighted: bool) -> Search:
        return searches.f8q8(weighted)

    def _decode(self, *parts: Array) -> Array:
        values: Array = parts[0][:, 1:].view(np.int8) * (
            floats.widen(parts[0][:, :1], F8_E4M3) / ENGINE_E4M3_MAX
        )
        return values

    def _encode(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        peak = np.abs(x).max(0)
        if (peak > _LARGEST).any():
            raise fit.ScaleOverflowError
        scale = fit.symmetric(x, w, (-127, 127), peak, _UNIT, _snap, search.trials)
        q = fit.codes(x, scale * _UNIT, -127, 127).astype(np.int8)
        return (np.vstack([floats.narrow(scale, F8_E4M3), q.view(np.uint8)]).T,)
