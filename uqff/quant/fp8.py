"""FP8: E4M3 values with one scale for the whole tensor."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqff.quant import floats
from uqff.quant.blockwise import require_finite
from uqff.quant.codec import MAIN, Codec, Family, Importance, Part, Shape
from uqff.quant.dtypes import BF16, F8_E4M3, F32, DType
from uqff.storage.buffers import Bytes

ENGINE_E4M3_MAX = np.float32(416)
"""What the engine takes for the largest E4M3 number. The true one is 448."""

SCALARS = ("dequant_w_scale", "dequant_x_scale", "quant_scale")


@dataclass(frozen=True)
class Fp8(Codec):
    dtype_code: int = 9  # the engine's number for E4M3; kept so that a record can be rebuilt

    needs_peak = True

    @property
    def name(self) -> str:
        return "fp8"

    @property
    def family(self) -> Family:
        return Family.FP8

    @property
    def block_size(self) -> int:
        return 1

    def misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(F8_E4M3, shape, 1)} | dict.fromkeys(SCALARS, Part(F32, (), 0))

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        with np.errstate(all="ignore"):
            values = floats.widen(parts[MAIN], F8_E4M3) * floats.widen(parts["dequant_w_scale"], F32)
        out[:] = floats.narrow(values, dtype)

    def encode(
        self, data: Bytes, dtype: DType, *, importance: Importance | None = None, peak: float | None = None
    ) -> dict[str, Bytes]:
        peak = floats.peak(data, dtype) if peak is None else peak
        require_finite(peak)
        with np.errstate(all="ignore"):
            gain = floats.rounded(1 / floats.rounded(np.array([peak], np.float32), BF16), BF16)
            gain = np.minimum(floats.rounded(gain * ENGINE_E4M3_MAX, BF16), ENGINE_E4M3_MAX)
            x = floats.rounded(floats.rounded(floats.widen(data, dtype), BF16) * gain, BF16)
        scalars = (floats.narrow(value, F32) for value in (1 / gain, 1 / gain, gain))
        return {MAIN: floats.narrow(np.clip(x, -448, 448), F8_E4M3)} | dict(zip(SCALARS, scalars, strict=True))
