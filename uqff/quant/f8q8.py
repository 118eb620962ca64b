"""F8Q8, a type of mistral.rs whose block is one E4M3 scale followed by 32 signed bytes.

A value is `code * scale / 416`. Blocks run over the flattened tensor, whatever its rows are, and
the last block is padded with zeros. So the type holds every shape.
"""

import math
from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, floats, searches
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, ScaleLayout, Shape
from uqff.quant.dtypes import F8_E4M3, U8
from uqff.quant.fp8 import E4M3_MAX, MISTRALRS_E4M3_MAX
from uqff.quant.kernels import BlockFormat, make_format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_BLOCK_SIZE = 32
_BLOCK_NBYTES = 1 + _BLOCK_SIZE
_CODE_RANGE = -127, 127

_SCALE_UNIT = np.array(1 / MISTRALRS_E4M3_MAX)
"""The step between two codes when the stored scale is 1."""

_LARGEST_VALUE = 137
"""The value of the code 127 at the largest scale, and less than half a step more."""


def _snap_scale(scale: Array) -> Array:
    """Return the nearest scale that a block can store."""
    return floats.round_to(np.minimum(np.abs(scale), E4M3_MAX), F8_E4M3)


@dataclass(frozen=True)
class F8q8(Blockwise):
    """The F8Q8 type, which has no parameters."""

    @property
    def name(self) -> str:
        return "f8q8"

    @property
    def family(self) -> Family:
        return Family.F8Q8

    @property
    def block_size(self) -> int:
        return _BLOCK_SIZE

    @property
    def max_relative_error(self) -> float:
        return 0.12

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return (MAIN,)

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout(in_blocks=((0, F8_E4M3),))

    def find_misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        count = floats.divide_up(math.prod(shape), _BLOCK_SIZE)
        return {MAIN: Part(U8, (count * _BLOCK_NBYTES,), _BLOCK_NBYTES)}

    @property
    def _format(self) -> BlockFormat:
        return make_format("f8q8", 8, _BLOCK_SIZE)

    def _plan_search(self, weighted: bool) -> Search:
        return searches.plan_f8q8(weighted)

    def _decode_chunk(self, *parts: Array) -> Array:
        (blocks,) = parts
        steps = floats.widen(blocks[:, :1], F8_E4M3) / MISTRALRS_E4M3_MAX
        values: Array = blocks[:, 1:].view(np.int8) * steps
        return values

    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        peak = np.abs(x).max(0)
        if (peak > _LARGEST_VALUE).any():
            raise fit.ScaleOverflowError
        scale = fit.find_factor(x, w, _CODE_RANGE, peak, _SCALE_UNIT, _snap_scale, search.trials)
        q = fit.find_codes(x, scale * _SCALE_UNIT, *_CODE_RANGE).astype(np.int8)
        blocks = np.vstack([floats.narrow(scale, F8_E4M3), q.view(np.uint8)]).T
        return (blocks,)
