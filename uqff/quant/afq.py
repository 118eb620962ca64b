"""AFQ, which is MLX's affine format: a stream of codes, with a scale and a bias for each group along the row."""

from dataclasses import dataclass

import numpy as np

from uqff.errors import ArgumentError
from uqff.quant import fit, floats, searches
from uqff.quant.bits import pack_stream, unpack_stream
from uqff.quant.blockwise import Blockwise
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import BF16, F16, F32, U32, DType
from uqff.quant.kernels import Format
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

BITS = (2, 3, 4, 6, 8)
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Afq(Blockwise):
    bits: int
    group_size: int = 64
    scale_dtype: DType = F32

    def __post_init__(self) -> None:
        if (
            self.bits not in BITS
            or self.group_size not in GROUP_SIZES
            or self.scale_dtype not in (F32, F16, BF16)
        ):
            raise ArgumentError(
                f"AFQ has {BITS} bits in groups of {GROUP_SIZES}, and f32, f16 or bf16 scales: {self}"
            )

    @property
    def name(self) -> str:
        return f"afq{self.bits}"

    @property
    def family(self) -> Family:
        return Family.AFQ

    @property
    def max_relative_error(self) -> float:
        return {2: 0.9, 3: 0.5, 4: 0.25, 6: 0.06, 8: 0.02}[self.bits]

    @property
    def block_size(self) -> int:
        return self.group_size

    def find_misfit(self, shape: Shape) -> str | None:
        return "it has fewer than 2 dimensions" if len(shape) < 2 else super().find_misfit(shape)

    def parts(self, shape: Shape) -> dict[str, Part]:
        *rows, length = shape
        codes = Part(U32, (*rows, length * self.bits // 32), self.group_size * self.bits // 8)
        scales = Part(
            self.scale_dtype, (*rows, length // self.group_size), self.scale_dtype.nbytes(1)
        )
        return {MAIN: codes, "scales": scales, "biases": scales}

    @property
    def _format(self) -> Format:
        return Format.of("afq", self.bits, self.group_size, self.scale_dtype)

    def _search(self, weighted: bool) -> Search:
        return searches.affine(self.bits, weighted)

    def _decode(self, *parts: Array) -> Array:
        scales, biases = (floats.widen(part, self.scale_dtype) for part in parts[1:])
        values: Array = unpack_stream(parts[0], self.bits) * scales + biases
        return values

    def _encode(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        q, *parameters = fit.scale_and_offset(
            x, w, (1 << self.bits) - 1, search.trials, self.scale_dtype
        )
        return pack_stream(q.astype(np.uint8).T, self.bits), *(
            floats.narrow(v, self.scale_dtype) for v in parameters
        )
