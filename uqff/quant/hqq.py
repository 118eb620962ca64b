"""HQQ: the tensor as a matrix of `group_size` rows, with a scale and a zero point for each column."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from uqff.errors import ArgumentError, UnsupportedError
from uqff.quant import fit, floats, kernels, searches
from uqff.quant.blockwise import checked, refusal, whole_blocks
from uqff.quant.codec import MAIN, Codec, Family, Importance, Part, Shape
from uqff.quant.dtypes import BF16, F16, F32, I32, U8, DType
from uqff.quant.kernels import DTYPE_CODES, Format
from uqff.storage.buffers import Array, Bytes, allocate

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
            raise ArgumentError(
                f"HQQ has {BITS} bits in groups of 1 or more, and f32, f16 or bf16 scales: {self}"
            )

    @property
    def name(self) -> str:
        return f"hqq{self.bits}"

    @property
    def family(self) -> Family:
        return Family.HQQ

    @property
    def max_relative_error(self) -> float:
        return {1: 0.9, 2: 0.9, 3: 0.5, 4: 0.25, 8: 0.02}[self.bits]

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

    def find_misfit(self, shape: Shape) -> str | None:
        groups, rest = divmod(math.prod(shape), self.group_size)
        if rest:
            return f"its {math.prod(shape)} values are no multiple of {self.group_size}"
        rows = groups if self.axis else self.group_size
        if self.bits != 3 and rows % self._slabs:  # only 3 bits are padded
            return (
                f"its {rows} rows of codes are no multiple of the {self._slabs} that share a byte"
            )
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
            raise UnsupportedError(
                "hqq-axis", f"is HQQ along axis {self.axis}; as in the engine, only 0 is supported"
            )

    def packed_row(self, row: int) -> int:
        """The lane of the main part that holds this row of the matrix."""
        self._require_axis()
        return row % self._lanes

    def _shift(self, row: int) -> int:
        return self.bits * (self._slabs - 1 - row // self._lanes)

    def decode_row(self, row: int, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        """Decode some columns of one row, from their run of the lane `packed_row(row)` and their scales and zeros."""
        self._decode_rows([row], parts, 1, out, dtype)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        self._decode_rows(range(self.group_size), parts, self._lanes, out, dtype)

    def _decode_rows(
        self, rows: Sequence[int], parts: Mapping[str, Bytes], lanes: int, out: Bytes, dtype: DType
    ) -> None:
        self._require_axis()
        columns = floats.count_of(out, dtype) // len(rows)
        layout = self.parts((self.group_size, columns)) | {
            MAIN: Part(self._word, (lanes, columns), 0)
        }
        main, *parameters = checked(layout, parts)
        words = main.view(f"<u{self._word.word_nbytes}").reshape(lanes, columns)
        targets = out.reshape(len(rows), dtype.nbytes(columns))
        for start, stop in floats.split_range(columns, floats.CHUNK // 2):
            span = slice(self.scale_dtype.nbytes(start), self.scale_dtype.nbytes(stop))
            scales, zeros = (floats.cast(part[span], self.scale_dtype, F32) for part in parameters)
            for row, target in zip(
                rows, targets[:, dtype.nbytes(start) : dtype.nbytes(stop)], strict=True
            ):
                lane, shift = words[self.packed_row(row) % lanes, start:stop], self._shift(row)
                if not kernels.run(
                    "decode_hqq", self.bits, shift, target, DTYPE_CODES[dtype], lane, scales, zeros
                ):
                    q = (lane >> shift & (1 << self.bits) - 1).astype(np.float32)
                    with np.errstate(all="ignore"):  # a file may hold any scale
                        target[:] = floats.narrow(
                            (q - zeros.view("<f4")) * scales.view("<f4"), dtype
                        )

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        """A least-squares search for each column. A column spans many rows of a weight, so importance has no part."""
        self._require_axis()
        columns = whole_blocks(self, data, dtype)
        parts = {
            name: allocate(part.nbytes)
            for name, part in self.parts((self.group_size, columns)).items()
        }
        search, done = searches.affine(self.bits, False), None
        if self.group_size <= kernels.MAX_BLOCK_SIZE:
            form = Format.of("hqq", self.bits, self.group_size, self.scale_dtype)
            done = kernels.run(
                "encode", form, data, DTYPE_CODES[dtype], searches.NONE, *search, *parts.values()
            )
        if done is None:
            done = np.isfinite(floats.find_peak(data, dtype)) and self._encode_in_numpy(
                data, dtype, search.trials, parts
            )
        if not done:
            raise refusal(self.name, floats.find_peak(data, dtype))
        return parts

    def _encode_in_numpy(
        self, data: Bytes, dtype: DType, trials: Array, parts: dict[str, Bytes]
    ) -> bool:
        columns = whole_blocks(self, data, dtype)
        rows = data.reshape(self.group_size, dtype.nbytes(columns))
        words = parts[MAIN].view(f"<u{self._word.word_nbytes}").reshape(self._lanes, columns)
        words[:] = 0
        with np.errstate(all="ignore"):
            for start, stop in floats.split_range(columns, -(-floats.CHUNK // self.group_size)):
                try:
                    q, *parameters = self._fit(
                        floats.widen(rows[:, dtype.nbytes(start) : dtype.nbytes(stop)], dtype),
                        trials,
                    )
                except fit.ScaleOverflowError:
                    return False
                for row in range(0, self.group_size, self._lanes):
                    slab = q[row : row + self._lanes].astype(words.dtype)
                    words[: len(slab), start:stop] |= slab << self._shift(row)
                for name, values in zip(("scales", "zeros"), parameters, strict=True):
                    span = slice(self.scale_dtype.nbytes(start), self.scale_dtype.nbytes(stop))
                    parts[name][span] = floats.narrow(values, self.scale_dtype)
        return True

    def _fit(self, x: Array, trials: Array) -> tuple[Array, Array, Array]:
        top = (1 << self.bits) - 1
        line = fit.affine(x, None, top, x.min(0), trials)
        # The offset is stored as a multiple of the scale, so even a constant column needs a scale above zero.
        least = np.abs(line.mean) / (1 << 15 if self.scale_dtype == F32 else top)
        scale = fit.stored_step(np.maximum(line.scale, least) + fit.ZERO, self.scale_dtype)
        gain = fit.inverse(scale)
        zero = fit.stored(
            np.where(gain > 0, line.mean_code - line.mean * gain, fit.ZERO) + fit.ZERO,
            self.scale_dtype,
        )
        fit.finite(np.maximum(np.abs(zero), np.abs(top - zero)) * scale)
        return np.rint(np.clip(x * gain + zero, 0, top)), scale, zero
