"""HQQ: the tensor as a matrix of `group_size` rows, with a scale and a zero point for each column."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uqff.errors import UnsupportedError
from uqff.quant import fit, floats
from uqff.quant.blockwise import require_finite
from uqff.quant.codec import MAIN, Codec, Family, Importance, Part, Shape
from uqff.quant.dtypes import BF16, F16, F32, I32, U8, DType
from uqff.storage.buffers import Bytes

BITS = (1, 2, 3, 4, 8)


@dataclass(frozen=True)
class Hqq(Codec):
    bits: int
    group_size: int = 64
    scale_dtype: DType = F32
    axis: int = 0
    # The last three say how a file was made. They are kept so that it can be rebuilt, and change no arithmetic.
    optimization_steps: int = 10
    round_zeros: bool = False
    channel_wise: bool = True

    interleaved = True

    def __post_init__(self) -> None:
        if self.bits not in BITS or self.group_size < 1 or self.scale_dtype not in (F32, F16, BF16):
            raise ValueError(f"HQQ has {BITS} bits in groups of 1 or more, and f32, f16 or bf16 scales: {self}")

    @property
    def name(self) -> str:
        return f"hqq{self.bits}"

    @property
    def family(self) -> Family:
        return Family.HQQ

    @property
    def block_size(self) -> int:
        return self.group_size

    @property
    def _word(self) -> DType:
        return I32 if self.bits == 3 else U8

    @property
    def _slabs(self) -> int:
        """How many codes share a word."""
        return self._word.bits // self.bits

    @property
    def _lanes(self) -> int:
        return -(-self.group_size // self._slabs)

    def misfit(self, shape: Shape) -> str | None:
        groups, rest = divmod(math.prod(shape), self.group_size)
        if rest:
            return f"its {math.prod(shape)} values are no multiple of {self.group_size}"
        rows = groups if self.axis else self.group_size
        if self.bits != 3 and rows % self._slabs:  # only 3 bits are padded
            return f"its {rows} rows of codes are no multiple of the {self._slabs} that share a byte"
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        groups = math.prod(shape) // self.group_size
        if self.axis:
            codes = Part(self._word, (-(-groups // self._slabs), self.group_size), 0)
            scales = Part(self.scale_dtype, (groups, 1), 0)
        else:
            codes = Part(self._word, (self._lanes, groups), self._word.nbytes(1), self._lanes)
            scales = Part(self.scale_dtype, (1, groups), self.scale_dtype.nbytes(1))
        return {MAIN: codes, "scales": scales, "zeros": scales}

    def _require_axis(self) -> None:
        if self.axis:
            raise UnsupportedError("hqq-axis", f"is HQQ along axis {self.axis}; as in the engine, only 0 is supported")

    def packed_row(self, row: int) -> int:
        """The lane of the main part that holds this row of the matrix."""
        self._require_axis()
        return row % self._lanes

    def _shift(self, row: int) -> int:
        return self.bits * (self._slabs - 1 - row // self._lanes)

    def decode_row(self, row: int, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        """Decode some columns of one row, from their run of the lane `packed_row(row)` and their scales and zeros."""
        self._require_axis()
        words = parts[MAIN].view(f"<u{self._word.word_nbytes}")
        with np.errstate(all="ignore"):
            scales, zeros = (floats.widen(parts[name], self.scale_dtype) for name in ("scales", "zeros"))
            q = (words >> self._shift(row) & (1 << self.bits) - 1).astype(np.float32)
            out[:] = floats.narrow((q - zeros) * scales, dtype)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        self._require_axis()
        if out.size:
            lanes = parts[MAIN].reshape(self._lanes, -1)
            for row, target in enumerate(out.reshape(self.group_size, -1)):
                self.decode_row(row, {**parts, MAIN: lanes[self.packed_row(row)]}, target, dtype)

    def encode(
        self, data: Bytes, dtype: DType, *, importance: Importance | None = None, peak: float | None = None
    ) -> dict[str, Bytes]:
        self._require_axis()
        require_finite(floats.peak(data, dtype))
        x, top = floats.widen(data, dtype).reshape(self.group_size, -1), (1 << self.bits) - 1
        with np.errstate(all="ignore"):
            scale = np.maximum((x.max(0) - x.min(0)) / top, np.float32(5e-5))
            zero = -x.min(0) / scale
            q = np.clip(np.rint(x * fit.inverse(scale) + zero), 0, top).astype(f"<u{self._word.word_nbytes}")
        words = np.zeros((self._lanes, x.shape[1]), q.dtype)
        for row in range(self.group_size):
            words[self.packed_row(row)] |= q[row] << self._shift(row)
        scales, zeros = (floats.narrow(v, self.scale_dtype) for v in (scale, zero))
        return {MAIN: words.reshape(-1).view(np.uint8), "scales": scales, "zeros": zeros}
