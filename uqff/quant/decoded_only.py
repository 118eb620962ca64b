"""The types that other tools write into checkpoints, and that are decoded but never encoded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn

import numpy as np

from uqff.quant import floats
from uqff.quant.codec import (
    COARSEST_ERROR,
    MAIN,
    Codec,
    Family,
    Importance,
    Part,
    ScaleLayout,
    Shape,
    find_row_misfit,
)
from uqff.quant.dtypes import DTYPES, U32, DType
from uqff.storage.buffers import Array, Bytes

I32 = DTYPES["i32"]
WORD_BITS = 32

# GPTQ gives up some closeness of the weights for closeness of the layer's outputs.
_MAX_ERROR_BY_BITS = {2: COARSEST_ERROR, 4: 0.4, 8: 0.04}
ZERO_POINT_BITS = tuple(_MAX_ERROR_BY_BITS)

_VALUES_IN_CACHE = 1 << 16
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # the field of a word that holds each of 8 rows


class _DecodedOnly(Codec):
    @property
    def family(self) -> Family:
        return Family.AFQ  # the nearest kind of layer, though no UQFF file holds these types

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> NoReturn:
        raise TypeError(f"{self.name} is only decoded")


@dataclass(frozen=True)
class Afq5(_DecodedOnly):
    """MLX's affine quantization with 5 bits, the one width that UQFF's AFQ lacks."""

    group_size: int
    scale_dtype: DType
    bits = 5

    @property
    def name(self) -> str:
        return "afq5"

    @property
    def block_size(self) -> int:
        return self.group_size

    @property
    def max_relative_error(self) -> float:
        return 0.12

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return MAIN, "scales"

    @property
    def scale_layout(self) -> ScaleLayout:
        return ScaleLayout()

    def find_misfit(self, shape: Shape) -> str | None:
        return find_row_misfit(shape, self.group_size)

    def parts(self, shape: Shape) -> dict[str, Part]:
        *outer, width = shape
        words, groups = width * self.bits // WORD_BITS, width // self.group_size
        codes = Part(U32, (*outer, words), step=self.group_size * self.bits // 8)
        per_group = Part(self.scale_dtype, (*outer, groups), step=self.scale_dtype.nbytes(1))
        return {MAIN: codes, "scales": per_group, "biases": per_group}

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        # Five bytes hold eight codes, each of which lies within two neighbouring bytes.
        fives = parts[MAIN].reshape(-1, 5).astype(np.uint16)
        codes = np.empty((len(fives), 8), np.uint8)
        for index in range(8):
            byte, shift = divmod(5 * index, 8)
            pair = fives[:, byte] | fives[:, min(byte + 1, 4)] << 8
            codes[:, index] = pair >> shift & 31
        scales, biases = (
            floats.widen(parts[name], self.scale_dtype)[:, None] for name in ("scales", "biases")
        )
        with np.errstate(all="ignore"):  # A file may hold any scale.
            out[:] = floats.narrow(codes.reshape(-1, self.group_size) * scales + biases, dtype)


class Zeros(Enum):
    """How zero points are stored."""

    PLAIN = auto()  # as they are: AWQ, and GPTQ's format `gptq_v2`
    LESS_ONE = auto()  # each less one, so that 0 becomes the largest code: AutoGPTQ
    LESS_ONE_BORROWING = auto()  # the same, but a 0 borrows from the next in its word: GPTQModel


@dataclass(frozen=True)
class ZeroPoint(_DecodedOnly):
    """A matrix of GPTQ or AWQ. A value is `(code - zero) * scale`, by its row and column's group.

    Every part is stored transposed, and GPTQ's `g_idx` may put any column into any group. So no
    range of bytes stands on its own, and the whole matrix is one block. `decode_window` decodes
    less than that.

    Attributes:
        method: "gptq", whose words hold the codes of neighbouring columns, or "awq", whose words
            hold those of neighbouring rows. In both, a word of zero points runs across rows.
        shape: The rows (outputs) and the columns (inputs).
        group_size: How many columns share a scale, unless `g_idx` says which do.
        group_count: How many scales a row has.
    """

    method: str
    bits: int
    shape: tuple[int, int]
    group_size: int
    group_count: int
    scale_dtype: DType
    zeros: Zeros
    has_g_idx: bool

    @property
    def name(self) -> str:
        return f"{self.method}{self.bits}"

    @property
    def block_size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def max_relative_error(self) -> float:
        return _MAX_ERROR_BY_BITS[self.bits]

    @property
    def vital_parts(self) -> tuple[str, ...]:
        return MAIN, "scales"

    @property
    def scale_layout(self) -> None:
        return None  # only decoding shows whether `g_idx` is sound

    @property
    def codes_per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def word_shape(self) -> tuple[int, int]:
        """The rows and the columns whose codes share a word."""
        return (self.codes_per_word, 1) if self.method == "awq" else (1, self.codes_per_word)

    def can_move_rows(self, width: int) -> bool:
        return False

    def find_misfit(self, shape: Shape) -> str | None:
        return None if shape == self.shape else f"it is made for the shape {list(self.shape)}"

    def parts(self, shape: Shape) -> dict[str, Part]:
        (rows, columns), (word_rows, word_columns) = shape, self.word_shape
        arrays: dict[str, tuple[DType, Shape]] = {
            MAIN: (I32, (columns // word_columns, rows // word_rows)),
            "scales": (self.scale_dtype, (self.group_count, rows)),
            "zeros": (I32, (self.group_count, rows // self.codes_per_word)),
        }
        if self.has_g_idx:
            arrays["g_idx"] = I32, (columns,)
        return {
            name: Part(dtype, sizes, step=Part(dtype, sizes, 0).nbytes)
            for name, (dtype, sizes) in arrays.items()
        }

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        codes, zeros = (
            parts[name].view("<u4").reshape(self.parts(self.shape)[name].shape).T
            for name in (MAIN, "zeros")
        )
        scales = floats.widen(parts["scales"], self.scale_dtype).reshape(self.group_count, -1).T
        if self.has_g_idx:
            groups = parts["g_idx"].view("<i4")
        else:
            groups = np.arange(self.shape[1]) // self.group_size
        out[:] = floats.narrow(self.decode_window(codes, zeros, scales, groups), dtype)

    def decode_window(self, codes: Array, zeros: Array, scales: Array, groups: Array) -> Array:
        """Return the float32 values of some rows and columns, which fill whole words.

        Args:
            codes: Their words, transposed so that the first axis runs down the rows.
            zeros: The words of those rows' zero points, likewise, with a column for each group.
            scales: Their scales as float32, likewise.
            groups: The group of each of the columns.
        """
        unpack = self._unpack_across_rows if self.method == "awq" else self._unpack_along_rows
        difference = np.int16 if self.bits == 8 else np.int8
        points = self.unpack_zeros(zeros).astype(difference)
        is_symmetric = points.min() == points.max()  # as most checkpoints of GPTQ are
        spread, word_rows = _make_spreader(groups, scales.shape[1]), self.word_shape[0]
        values: Array = np.empty((len(scales), len(groups)), np.float32)
        step = max(1, _VALUES_IN_CACHE // (len(groups) * word_rows))
        for start in range(0, len(codes), step):
            rows = slice(start * word_rows, (start + step) * word_rows)
            unpacked: Array = unpack(codes[start : start + step]).astype(difference)
            unpacked -= points[0, 0] if is_symmetric else spread(points[rows])
            values[rows] = unpacked
            with np.errstate(all="ignore"):  # A file may hold any scale.
                values[rows] *= spread(scales[rows])
        return values

    def unpack_zeros(self, words: Array) -> Array:
        """Return the zero points in a matrix of words, whose first axis runs down the rows."""
        mask = (1 << self.bits) - 1
        if self.zeros == Zeros.LESS_ONE_BORROWING:
            words = words + np.uint32(0xFFFFFFFF // mask)  # this has a 1 in every field
        zeros = self._unpack_across_rows(words)
        return (zeros + 1) & mask if self.zeros == Zeros.LESS_ONE else zeros

    def _unpack_across_rows(self, words: Array) -> Array:
        fields = _AWQ_FIELDS if self.method == "awq" else range(self.codes_per_word)
        codes = np.empty((len(words), len(fields), words.shape[1]), np.uint8)
        for row, field in enumerate(fields):
            codes[:, row] = words >> (field * self.bits)  # this keeps the lowest byte
        codes &= (1 << self.bits) - 1
        return codes.reshape(-1, words.shape[1])

    def _unpack_along_rows(self, words: Array) -> Array:
        """Widen each byte to an integer that has a byte for each of its codes."""
        data = np.ascontiguousarray(words, "<u4").view(np.uint8)
        per_byte = 8 // self.bits
        wide = data.astype(f"<u{per_byte}")
        codes = wide.copy()
        for index in range(1, per_byte):
            codes |= wide << (index * (8 - self.bits))
        codes &= int.from_bytes(bytes([(1 << self.bits) - 1] * per_byte))
        return codes.view(np.uint8)


def _make_spreader(groups: Array, group_count: int) -> Callable[[Array], Array]:
    """Return what turns a column for each group into a column for each entry of `groups`."""
    if (groups[1:] >= groups[:-1]).all():  # repeating is several times faster than gathering
        sizes = np.bincount(groups, minlength=group_count)
        return lambda per_group: np.repeat(per_group, sizes, axis=1)
    indexes = groups.astype(np.intp)
    return lambda per_group: np.take(per_group, indexes, axis=1, mode="clip")
