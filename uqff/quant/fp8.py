"""FP8: E4M3 values with one scale for the whole tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqff.errors import ArgumentError
from uqff.quant import floats, kernels
from uqff.quant.blockwise import checked, refusal, whole_blocks
from uqff.quant.codec import MAIN, Codec, Family, Importance, Part, Shape
from uqff.quant.dtypes import BF16, F8_E4M3, F32, DType
from uqff.quant.kernels import DTYPE_CODES
from uqff.storage.buffers import Array, Bytes, allocate

ENGINE_E4M3_MAX = np.float32(416)
"""What the engine takes for the largest E4M3 number. The true one is 448."""

SCALARS = ("dequant_w_scale", "dequant_x_scale", "quant_scale")
_SCALAR = Part(F32, (), 0)
_LARGEST = 2.0**127  # above it, the top code times the scale can overflow float32


def _bf16(values: Array) -> Array:
    return floats.rounded(values, BF16)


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
    def max_relative_error(self) -> float:
        return 0.12

    @property
    def block_size(self) -> int:
        return 1

    def find_misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(F8_E4M3, shape, 1)} | dict.fromkeys(SCALARS, _SCALAR)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        count = whole_blocks(self, out, dtype)
        codes, scalar = checked({MAIN: self.parts((count,))[MAIN], SCALARS[0]: _SCALAR}, parts)
        scale = floats.widen(scalar, F32)[0]
        if kernels.run("decode_fp8", codes, out, DTYPE_CODES[dtype], float(scale)):
            return
        with np.errstate(all="ignore"):
            table = floats.narrow(
                floats.widen(np.arange(256, dtype=np.uint8), F8_E4M3) * scale, dtype
            )
        word = f"<u{dtype.word_nbytes}"
        for start, stop in floats.split_range(count):
            out.view(word)[start:stop] = table.view(word)[codes[start:stop]]

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        """The engine's arithmetic, which rounds every step to BF16."""
        own_peak = floats.find_peak(data, dtype)
        peak = own_peak if peak is None or not math.isfinite(own_peak) else peak
        if not peak <= _LARGEST:
            raise refusal(self.name, peak)
        if own_peak > peak:
            raise ArgumentError(
                f"the values reach {own_peak}, which is above the stated peak {peak}"
            )
        with np.errstate(all="ignore"):
            gain = _bf16(1 / _bf16(np.abs(np.array([peak], np.float32))))
            gain = np.minimum(_bf16(gain * ENGINE_E4M3_MAX), ENGINE_E4M3_MAX)
        codes = allocate(floats.count_of(data, dtype))
        if not kernels.run("encode_fp8", data, DTYPE_CODES[dtype], codes, float(gain[0])):
            for start, stop in floats.split_range(codes.size):
                x = _bf16(floats.widen(data[dtype.nbytes(start) : dtype.nbytes(stop)], dtype))
                codes[start:stop] = floats.narrow(np.clip(_bf16(x * gain), -448, 448), F8_E4M3)
        scalars = (floats.narrow(value, F32) for value in (1 / gain, 1 / gain, gain))
        return {MAIN: codes} | dict(zip(SCALARS, scalars, strict=True))
