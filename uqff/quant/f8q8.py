"""F8Q8: 32 signed bytes behind an E4M3 scale, in blocks that run over the flattened tensor."""

import math
from dataclasses import dataclass

import numpy as np

from uqff.quant import fit, floats
from uqff.quant.blockwise import Blockwise, storable
from uqff.quant.codec import MAIN, Family, Part, Shape
from uqff.quant.dtypes import F8_E4M3, U8
from uqff.quant.fp8 import ENGINE_E4M3_MAX
from uqff.storage.buffers import Array


@dataclass(frozen=True)
class F8q8(Blockwise):
    @property
    def name(self) -> str:
        return "f8q8"

    @property
    def family(self) -> Family:
        return Family.F8Q8

    @property
    def block_size(self) -> int:
        return 32

    def misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(U8, (-(-math.prod(shape) // 32) * 33,), 33)}

    def _decode(self, *parts: Array) -> Array:
        values: Array = parts[0][:, 1:].view(np.int8) * (floats.widen(parts[0][:, :1], F8_E4M3) / ENGINE_E4M3_MAX)
        return values

    def _encode(self, x: Array, importance: Array | None) -> tuple[Array, ...]:
        scale = storable(np.abs(x).max(1, keepdims=True) / 120 * ENGINE_E4M3_MAX, F8_E4M3)
        q = np.clip(np.rint(x * fit.inverse(scale / ENGINE_E4M3_MAX)), -127, 127).astype(np.int8)
        return (np.hstack([floats.narrow(scale, F8_E4M3)[:, None], q.view(np.uint8)]),)
