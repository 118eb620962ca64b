"""HQQ (half-quadratic quantization), as mistral.rs stores it.

The flattened tensor is seen as a matrix of `group_size` rows. Each column is a block, with a scale
and a zero point of its own, and a value is `(code - zero) * scale`.

To pack the codes, the rows are cut into as many *slabs* as there are codes in a word. The slabs
are laid over each other, with the first in the highest bits. Each row of words that results is a
lane of the main part.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from uqff.errors import ArgumentError, UnsupportedError
from uqff.quant import fit, floats, kernels, searches
from uqff.quant.blockwise import allocate_parts, check_parts, count_blocks, explain_refusal
from uqff.quant.codec import (
    COARSEST_ERROR,
    MAIN,
    Family,
    Importance,
    InterleavedCodec,
    Part,
    ScaleLayout,
    Shape,
)
from uqff.quant.dtypes import BF16, F16, F32, I32, U8, DType
from uqff.quant.floats import slice_elements
from uqff.quant.kernels import DTYPE_CODES, make_format
from uqff.storage.buffers import Array, Bytes

_MAX_ERROR_BY_BITS = {1: COARSEST_ERROR, 2: COARSEST_ERROR, 3: 0.5, 4: 0.25, 8: 0.02}
BITS = tuple(_MAX_ERROR_BY_BITS)


@dataclass(frozen=True)
class Hqq(InterleavedCodec):
    """An HQQ type.

    The last three attributes say how a file was made. They change no arithmetic, and are kept so
    that the file can be written again as it was.

    Attributes:
        bits: The width of a code.
        group_size: How many values share a scale and a zero point.
        scale_dtype: The type in which scales and zero points are stored.
        axis: 0 if the groups are the columns of the matrix. With 1 they are its rows, and then
            the tensor can be listed and copied, but not decoded.
        optimization_steps: How many steps the quantizer took.
        round_zeros: Whether it rounded the zero points.
        channel_wise: Whether it quantized by channel.
    """

    bits: int
    group_size: int = 64
    scale_dtype: DType = F32
    axis: int = 0
    optimization_steps: int = 10
    round_zeros: bool = False
    channel_wise: bool = True

    def __post_init__(self) -> None:
        # A caller chooses these through the arrays that it gives to `Tensor.from_parts`.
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

    @property
    def _word(self) -> DType:
        """The type of the words that the codes are packed into."""
        return I32 if self.bits == 3 else U8

    @property
    def _codes_per_word(self) -> int:
        return self._word.bits // self.bits

    @property
    def _lane_count(self) -> int:
        """How many rows of words there are, which is also the height of a slab."""
        return floats.divide_up(self.group_size, self._codes_per_word)

    def with_groups(self, group_size: int, scale_dtype: DType) -> "Hqq":
        return replace(self, group_size=group_size, scale_dtype=scale_dtype)

    def find_misfit(self, shape: Shape) -> str | None:
        size = math.prod(shape)
        if size % self.group_size:
            return f"its {size} values are no multiple of {self.group_size}"
        rows = size // self.group_size if self.axis else self.group_size
        per_word = self._codes_per_word
        is_padded = self.bits == 3
        if rows % per_word and not is_padded:
            return f"its {rows} rows of codes are no multiple of the {per_word} that share a byte"
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        groups = math.prod(shape) // self.group_size
        if self.axis:
            word_rows = floats.divide_up(groups, self._codes_per_word)
            codes = Part(self._word, (word_rows, self.group_size), step=0)
            per_group = Part(self.scale_dtype, (groups, 1), step=0)
        else:
            lanes = self._lane_count
            codes = Part(self._word, (lanes, groups), step=self._word.nbytes(1), lanes=lanes)
            per_group = Part(self.scale_dtype, (1, groups), step=self.scale_dtype.nbytes(1))
        return {MAIN: codes, "scales": per_group, "zeros": per_group}

    def _require_axis_0(self) -> None:
        if self.axis:
            message = f"is HQQ along axis {self.axis}; as in mistral.rs, only 0 is supported"
            raise UnsupportedError("hqq-axis", message)

    def find_lane(self, row: int) -> int:
        self._require_axis_0()
        return row % self._lane_count

    def _find_shift(self, row: int) -> int:
        """Return the bit of a word at which the codes of this row start."""
        slab = row // self._lane_count
        return self.bits * (self._codes_per_word - 1 - slab)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        self._decode_rows(range(self.group_size), parts, self._lane_count, out, dtype)

    def decode_row(self, row: int, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        self._decode_rows([row], parts, 1, out, dtype)

    def _decode_rows(
        self, rows: Sequence[int], parts: Mapping[str, Bytes], lanes: int, out: Bytes, dtype: DType
    ) -> None:
        """Decode rows from a main part that holds `lanes` lanes: all, or just the one needed."""
        self._require_axis_0()
        columns = floats.count_floats(out, dtype) // len(rows)
        layout = self.parts((self.group_size, columns))
        layout[MAIN] = Part(self._word, (lanes, columns), step=0)
        codes, scale_bytes, zero_bytes = check_parts(layout, parts)
        words = codes.view(f"<u{self._word.word_nbytes}").reshape(lanes, columns)
        out_rows = out.reshape(len(rows), dtype.nbytes(columns))
        stored = self.scale_dtype
        for start, stop in floats.split_range(columns, floats.CHUNK // 2):
            scales = floats.cast(slice_elements(scale_bytes, stored, start, stop), stored, F32)
            zeros = floats.cast(slice_elements(zero_bytes, stored, start, stop), stored, F32)
            targets = out_rows[:, dtype.nbytes(start) : dtype.nbytes(stop)]
            for row, target in zip(rows, targets, strict=True):
                lane = words[self.find_lane(row) % lanes, start:stop]
                self._decode_words(lane, self._find_shift(row), scales, zeros, target, dtype)

    def _decode_words(
        self, words: Array, shift: int, scales: Bytes, zeros: Bytes, out: Bytes, dtype: DType
    ) -> None:
        """Decode the code that starts at bit `shift` of each word. Scales and zeros are F32."""
        dtype_code = DTYPE_CODES[dtype]
        if kernels.run("decode_hqq", self.bits, shift, out, dtype_code, words, scales, zeros):
            return
        q = ((words >> shift) & ((1 << self.bits) - 1)).astype(np.float32)
        with np.errstate(all="ignore"):  # A file may hold any scale.
            out[:] = floats.narrow((q - zeros.view("<f4")) * scales.view("<f4"), dtype)

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        """Encode by a least-squares search for each block.

        Importance is not used, because a block gathers its values from many rows of a weight.
        """
        self._require_axis_0()
        columns = count_blocks(self, data, dtype)
        parts = allocate_parts(self.parts((self.group_size, columns)))
        search = searches.plan_affine(self.bits, False)
        succeeded = None
        if self.group_size <= kernels.MAX_BLOCK_SIZE:
            block_format = make_format("hqq", self.bits, self.group_size, self.scale_dtype)
            inputs = data, DTYPE_CODES[dtype], searches.NO_WEIGHTS
            succeeded = kernels.run("encode", block_format, *inputs, *search, *parts.values())
        if succeeded is None:
            succeeded = self._encode_in_numpy(data, dtype, search.trials, parts)
        if not succeeded:
            raise explain_refusal(self.name, floats.find_peak(data, dtype))
        return parts

    def _encode_in_numpy(
        self, data: Bytes, dtype: DType, trials: Array, parts: dict[str, Bytes]
    ) -> bool:
        """Fill `parts`. As the kernel does, return False if the type cannot hold the values."""
        if not np.isfinite(floats.find_peak(data, dtype)):
            return False
        columns, lanes = count_blocks(self, data, dtype), self._lane_count
        rows = data.reshape(self.group_size, dtype.nbytes(columns))
        words = parts[MAIN].view(f"<u{self._word.word_nbytes}").reshape(lanes, columns)
        words[:] = 0
        columns_per_chunk = floats.divide_up(floats.CHUNK, self.group_size)
        with np.errstate(all="ignore"):
            for start, stop in floats.split_range(columns, columns_per_chunk):
                x = floats.widen(rows[:, dtype.nbytes(start) : dtype.nbytes(stop)], dtype)
                try:
                    q, scales, zeros = self._fit_columns(x, trials)
                except fit.ScaleOverflowError:
                    return False
                for row in range(0, self.group_size, lanes):
                    slab = q[row : row + lanes].astype(words.dtype)
                    words[: len(slab), start:stop] |= slab << self._find_shift(row)
                for name, values in (("scales", scales), ("zeros", zeros)):
                    target = slice_elements(parts[name], self.scale_dtype, start, stop)
                    target[:] = floats.narrow(values, self.scale_dtype)
        return True

    def _fit_columns(self, x: Array, trials: Array) -> tuple[Array, Array, Array]:
        """Return the codes, the scale and the zero point of each column of `x`."""
        top = (1 << self.bits) - 1
        line = fit.find_line(x, None, top, x.min(0), trials)
        # The offset is stored as a multiple of the scale, so even a constant column needs a scale
        # above zero.
        largest_zero = 1 << 15 if self.scale_dtype == F32 else top
        least_scale = np.abs(line.mean) / largest_zero
        scale = fit.round_step(np.maximum(line.scale, least_scale) + fit.ZERO, self.scale_dtype)
        gain = fit.invert(scale)
        zero = np.where(gain > 0, line.mean_code - line.mean * gain, fit.ZERO)
        zero = fit.round_scale(zero + fit.ZERO, self.scale_dtype)
        fit.require_finite(np.maximum(np.abs(zero), np.abs(top - zero)) * scale)
        q = np.rint(np.clip(x * gain + zero, 0, top))
        return q, scale, zero
