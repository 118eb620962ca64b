"""AFQ, which is the affine quantization of MLX.

Each row is cut into groups, and each group has a scale and a bias. A value is
`code * scale + bias`. The codes form one stream of bits, which is stored as 32-bit words.
"""

from dataclasses import dataclass, replace

import numpy as np

from uqff.errors import ArgumentError
from uqff.quant import fit, floats, searches
from uqff.quant.bits import pack_stream, unpack_stream
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import COARSEST_ERROR, MAIN, Family, Part, ScaleLayout, Shape
from uqff.quant.dtypes import BF16, F16, F32, U32, DType
from uqff.quant.kernels import BlockFormat, make_format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

_MAX_ERROR_BY_BITS = {2: COARSEST_ERROR, 3: 0.5, 4: 0.25, 6: 0.06, 8: 0.02}
BITS = tuple(_MAX_ERROR_BY_BITS)
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Afq(Blockwise):
    """An AFQ type. A block is one group.

    Attributes:
        bits: The width of a code.
        group_size: How many values share a scale and a bias.
        scale_dtype: The type in which scales and biases are stored.
    """

    bits: int
    group_size: int = 64
    scale_dtype: DType = F32

    def __post_init__(self) -> None:
        # A caller chooses these through the arrays that it gives to `Tensor.from_parts`.
        has_known_sizes = self.bits in BITS and self.group_size in GROUP_SIZES
        if not has_known_sizes or self.scale_dtype not in (F32, F16, BF16):
            raise ArgumentError(
                f"AFQ has {BITS} bits in groups of {GROUP_SIZES}, "
                f"and f32, f16 or bf16 scales: {self}"
            )

    @property
    def name(self) -> str:
        return f"afq{self.bits}"

    @property
    def family(self) -> Family:
        return Family.AFQ

    @property
    def block_size(self) -> int:
        return self.group_size

    @property
    def max_relative_error(self) -> float:
        return _MAX_ERROR_BY_BITS[self.bits]

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return MAIN, "scales"

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout()

    def with_groups(self, group_size: int, scale_dtype: DType) -> "Afq":
        return replace(self, group_size=group_size, scale_dtype=scale_dtype)

    def find_misfit(self, shape: Shape) -> str | None:
        if len(shape) < 2:
            return "it has fewer than 2 dimensions"
        return super().find_misfit(shape)

    def parts(self, shape: Shape) -> dict[str, Part]:
        *outer, width = shape
        words, groups = width * self.bits // 32, width // self.group_size
        codes = Part(U32, (*outer, words), step=self.group_size * self.bits // 8)
        per_group = Part(self.scale_dtype, (*outer, groups), step=self.scale_dtype.nbytes(1))
        return {MAIN: codes, "scales": per_group, "biases": per_group}

    @property
    def _format(self) -> BlockFormat:
        return make_format("afq", self.bits, self.group_size, self.scale_dtype)

    def _plan_search(self, weighted: bool) -> Search:
        return searches.plan_affine(self.bits, weighted)

    def _decode_chunk(self, *parts: Array) -> Array:
        codes, scale_bytes, bias_bytes = parts
        scales = floats.widen(scale_bytes, self.scale_dtype)
        biases = floats.widen(bias_bytes, self.scale_dtype)
        values: Array = unpack_stream(codes, self.bits) * scales + biases
        return values

    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        top = (1 << self.bits) - 1
        q, scales, biases = fit.find_scale_and_offset(x, w, top, search.trials, self.scale_dtype)
        return (
            pack_stream(q.astype(np.uint8).T, self.bits),
            floats.narrow(scales, self.scale_dtype),
            floats.narrow(biases, self.scale_dtype),
        )
