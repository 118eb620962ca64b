"""FP8 as mistral.rs stores it: E4M3 values, with one scale for the whole tensor.

A value is `code * dequant_w_scale`. The other two scalars are stored for the GPU's matrix
multiplication, and play no part in decoding. The encoder follows the arithmetic of mistral.rs,
which rounds every step to BF16, and so it gives the same bytes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqff.quant import floats, kernels
from uqff.quant.blockwise import check_parts, count_blocks, explain_refusal
from uqff.quant.codec import (
    MAIN,
    Codec,
    Family,
    Importance,
    Part,
    PeakExceededError,
    ScaleLayout,
    Shape,
)
from uqff.quant.dtypes import BF16, F8_E4M3, F32, DType
from uqff.quant.kernels import DTYPE_CODES
from uqff.storage.buffers import Array, Bytes, allocate

E4M3_MAX = 448
"""The largest E4M3 number."""

MISTRALRS_E4M3_MAX = np.float32(416)
"""What mistral.rs takes for the largest E4M3 number when it computes a scale."""

_WEIGHT_SCALE = "dequant_w_scale"
SCALARS = (_WEIGHT_SCALE, "dequant_x_scale", "quant_scale")
"""The names of the parts that hold one float32 each."""

_SCALAR = Part(F32, (), step=0)

_LARGEST_VALUE = 2.0**127
"""Above this, the top code times the scale can overflow float32."""


@dataclass(frozen=True)
class Fp8(Codec):
    """The FP8 type. A block is one value.

    Attributes:
        dtype_code: The number that mistral.rs has for E4M3. It is kept so that a file's record
            can be written again as it was.
    """

    dtype_code: int = 9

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

    @property
    def max_relative_error(self) -> float:
        return 0.12

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return MAIN, _WEIGHT_SCALE

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout()

    def find_misfit(self, shape: Shape) -> str | None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(F8_E4M3, shape, step=1)} | dict.fromkeys(SCALARS, _SCALAR)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        count = count_blocks(self, out, dtype)
        needed = {MAIN: self.parts((count,))[MAIN], _WEIGHT_SCALE: _SCALAR}
        codes, scale_bytes = check_parts(needed, parts)
        scale = floats.widen(scale_bytes, F32)[0]
        if kernels.run("decode_fp8", codes, out, DTYPE_CODES[dtype], float(scale)):
            return
        # There are only 256 codes, so numpy decodes each once and then looks the values up.
        every_code = np.arange(256, dtype=np.uint8)
        word = f"<u{dtype.word_nbytes}"
        with np.errstate(all="ignore"):  # A file may hold any scale.
            table = floats.narrow(floats.widen(every_code, F8_E4M3) * scale, dtype).view(word)
        for start, stop in floats.split_range(count):
            out.view(word)[start:stop] = table[codes[start:stop]]

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        own_peak = floats.find_peak(data, dtype)
        if peak is None or not math.isfinite(own_peak):
            peak = own_peak
        if math.isnan(peak) or peak > _LARGEST_VALUE:
            raise explain_refusal(self.name, peak)
        if own_peak > peak:
            message = f"the values reach {own_peak}, which is above the stated peak {peak}"
            raise PeakExceededError(message)
        gain = _compute_gain(peak)
        codes = allocate(floats.count_floats(data, dtype))
        if not kernels.run("encode_fp8", data, DTYPE_CODES[dtype], codes, float(gain[0])):
            _encode_in_numpy(data, dtype, gain, codes)
        scalars = [floats.narrow(value, F32) for value in (1 / gain, 1 / gain, gain)]
        return {MAIN: codes} | dict(zip(SCALARS, scalars, strict=True))


def _compute_gain(peak: float) -> Array:
    """Return the factor that turns values into codes, as an array of one float32."""
    with np.errstate(all="ignore"):
        rounded_peak = floats.round_to(np.abs(np.array([peak], np.float32)), BF16)
        reciprocal = floats.round_to(1 / rounded_peak, BF16)
        gain = floats.round_to(reciprocal * MISTRALRS_E4M3_MAX, BF16)
        capped: Array = np.minimum(gain, MISTRALRS_E4M3_MAX)
    return capped


def _encode_in_numpy(data: Bytes, dtype: DType, gain: Array, codes: Bytes) -> None:
    """Fill `codes` with the values times the gain."""
    for start, stop in floats.split_range(codes.size):
        values = floats.widen(floats.slice_elements(data, dtype, start, stop), dtype)
        scaled = floats.round_to(floats.round_to(values, BF16) * gain, BF16)
        codes[start:stop] = floats.narrow(np.clip(scaled, -E4M3_MAX, E4M3_MAX), F8_E4M3)
