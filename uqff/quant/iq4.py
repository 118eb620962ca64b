"""IQ4_NL and IQ4_XS, the 4-bit types of GGUF whose codes pick from a table of uneven levels.

The levels lie closer together near zero, where most weights are. A value is its level times the
scale of its group of 32 values.

- IQ4_NL has one group in a block, and stores its scale as the F16 `d`.
- IQ4_XS has eight. The scale of each is `d` times a signed integer of 6 bits.

`kernels/encode_iq4.h` is the encoder's twin in C, and makes the same operations in the same order.
"""

import math
from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, searches, steps
from uqff.quant.bits import pack_planes, unpack_planes
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, ScaleLayout, Shape
from uqff.quant.dtypes import F16, U8
from uqff.quant.kernels import BlockFormat, make_format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_GROUP_SIZE = 32
_SCALE_LIMIT = 32  # the integer scales run from -32 to 31, and are stored with this added
_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)

# Every boundary between two levels is a multiple of one half. So the number of whole halves in a
# value decides its code exactly, and a table is much faster than a search.
_MOST_HALVES = 256
_CODES_BY_HALVES = np.searchsorted(
    _LEVELS[:-1] + _LEVELS[1:], np.arange(-_MOST_HALVES, _MOST_HALVES + 1), side="right"
).astype(np.uint8)


@dataclass(frozen=True)
class Iq4(Blockwise):
    """One of the two types.

    Attributes:
        code: Its number in GGML.
        label: Its name.
        group_count: How many groups a block holds.
    """

    code: int
    label: str
    group_count: int

    @property
    def name(self) -> str:
        return self.label

    @property
    def family(self) -> Family:
        return Family.GGML

    @property
    def block_size(self) -> int:
        return self.group_count * _GROUP_SIZE

    @property
    def max_relative_error(self) -> float:
        return 0.25

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return (MAIN,)

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout(in_blocks=((0, F16),))

    def parts(self, shape: Shape) -> dict[str, Part]:
        block_nbytes = self._codes_offset + self.block_size // 2
        count = math.prod(shape) // self.block_size
        return {MAIN: Part(U8, (count * block_nbytes,), block_nbytes)}

    @property
    def _has_integer_scales(self) -> bool:
        return self.group_count > 1

    @property
    def _codes_offset(self) -> int:
        """The codes follow the 2 bytes of `d`, and the 6 of the integer scales if there are any."""
        return 8 if self._has_integer_scales else 2

    @property
    def _format(self) -> BlockFormat:
        return make_format(self.name, 4, self.block_size)

    @property
    def _group_size(self) -> int:
        return _GROUP_SIZE

    def _plan_search(self, weighted: bool) -> Search:
        return searches.plan_iq4(weighted)

    def _decode_chunk(self, *parts: Array) -> Array:
        d_bytes, scale_bytes, code_bytes = np.hsplit(parts[0], [2, self._codes_offset])
        scales = d_bytes.copy().view("<f2").astype(np.float32)
        if self._has_integer_scales:
            scales = scales * _unpack_integer_scales(scale_bytes)
        levels = _LEVELS[unpack_planes(code_bytes, 4, 16)]
        values: Array = levels.reshape(len(levels), -1, _GROUP_SIZE) * scales[:, :, None]
        return values

    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        x = fit.split_groups(x, _GROUP_SIZE)
        w = None if w is None else fit.split_groups(w, _GROUP_SIZE)
        slope = _find_slope(x, w, search)
        scale_fields = []
        if self._has_integer_scales:
            d = steps.find_signed_step(slope, _SCALE_LIMIT, search.steps)
            integers = fit.find_codes(slope.scale, d, -_SCALE_LIMIT, _SCALE_LIMIT - 1)
            scales = integers * d
            scale_fields.append(_pack_integer_scales(integers.T))
        else:
            d = scales = fit.round_scale(slope.scale[0], F16)
        codes = fit.join_groups(_find_nearest_codes(x * fit.invert(scales))).T
        d_bytes = d.astype("<f2")[:, None].view(np.uint8)
        return (np.hstack([d_bytes, *scale_fields, pack_planes(codes, 4, 16)]),)


def _find_nearest_codes(values: Array) -> Array:
    """Return the code of the level that is nearest to each value. A tie goes to the higher one."""
    halves = np.floor(np.clip(values + values, -_MOST_HALVES, _MOST_HALVES))
    codes: Array = _CODES_BY_HALVES[halves.astype(np.intp) + _MOST_HALVES]
    return codes


def _find_slope(x: Array, w: Array | None, search: Search) -> fit.Slope:
    """Find each group's best scale for the levels."""

    def round_to_levels(values: Array) -> Array:
        levels: Array = _LEVELS[_find_nearest_codes(values)]
        return levels

    peak = fit.find_signed_peak(x)
    if w is None:
        # Large weights tend to matter more to a model, so the peak counts four times as much as 0.
        position = x * fit.invert(peak)
        w = 1 + 3 * (position * position)
    return fit.find_slope(x, w, peak, round_to_levels, search.trials)


def _unpack_integer_scales(data: Array) -> Array:
    """Unpack 8 scales: 2 bytes hold their high 2 bits, and 4 bytes their low 4 bits."""
    high, low = unpack_planes(data[:, :2], 2, 1), unpack_planes(data[:, 2:], 4, 1)
    unsigned: Array = low | (high << 4)
    return unsigned.astype(np.float32) - _SCALE_LIMIT


def _pack_integer_scales(integers: Array) -> Array:
    unsigned = (integers + _SCALE_LIMIT).astype(np.uint8)
    return np.hstack([pack_planes(unsigned >> 4, 2, 1), pack_planes(unsigned, 4, 1)])


IQ4_TYPES = {codec.code: codec for codec in (Iq4(20, "iq4_nl", 1), Iq4(23, "iq4_xs", 8))}
"""These types, by their number in GGML."""
