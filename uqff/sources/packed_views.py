"""Making one quantized view of the several tensors in which a checkpoint holds a matrix."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uqff.core.arrange import Transposed
from uqff.core.view import UNIT, FileOffset, Stored, View, join
from uqff.errors import InvalidError
from uqff.quant import floats
from uqff.quant.codec import MAIN, Codec, Shape
from uqff.quant.decoded_only import ZeroPoint
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32, DType
from uqff.storage.buffers import Array, Bytes
from uqff.storage.source import Span

_FEW_VALUES = 256
"""Up to so many values of one row are read without a pass over the whole matrix."""

_CHEAP_TO_SKIP = 4096
"""Reading fewer unwanted elements than this in each row costs less than one read for each row."""


def locate_parts(codec: Codec, shape: Shape, tensors: Mapping[str, View]) -> dict[str, Span]:
    """Return where the tensors lie that are the parts of a matrix, given by the parts' names.

    Raises:
        InvalidError: A tensor is not what the type needs as that part.
    """
    spans = {}
    for name, part in codec.parts(shape).items():
        view = tensors[name]
        if (view.dtype, view.shape) != (part.dtype, part.shape):
            message = (
                f"it is {view.dtype.name} {list(view.shape)}, and a matrix of {list(shape)} in "
                f"{codec.name} needs {part.dtype.name} {list(part.shape)}"
            )
            raise InvalidError("source-scales", message, file=view.file, tensor=view.name)
        if not isinstance(view, Stored):  # a caller's array, or a pickle's with strides
            view = Stored.in_memory(view.shape, view.codec, view.read_parts())
        spans[name] = view.main
    return spans


class _Band(NamedTuple):
    """The words of zero points and the scales of some rows, with a column for each group."""

    owner: object
    rows: range
    zeros: Array
    scales: Array


class _Recent(threading.local):
    band: _Band | None = None


_RECENT = _Recent()


class ZeroPointMatrix(Stored):
    """A matrix of GPTQ or AWQ. Although it is one block, it is decoded a few rows at a time."""

    __slots__ = ("_arrays", "_codes_by_row", "_identity", "_type")

    def __init__(self, codec: ZeroPoint, tensors: Mapping[str, View], name: str) -> None:
        super().__init__(codec.shape, codec, locate_parts(codec, codec.shape, tensors), name)
        self._type = codec
        self._identity = object()  # A band that named the view itself would keep its files open.
        self._arrays = {
            key: Stored(part.shape, Dense(part.dtype), {DATA: self.spans[key]}, tensors[key].name)
            for key, part in self.parts.items()
        }
        self._codes_by_row = Transposed(self._arrays[MAIN])

    def locate_value(self, position: int) -> FileOffset | None:
        codes, (word_rows, word_columns) = self._arrays[MAIN], self._type.word_shape
        row, column = divmod(position, self.shape[1])
        return codes.locate_value(column // word_columns * codes.shape[1] + row // word_rows)

    def read_first_zeros(self) -> list[int]:
        """Return the zero points of the first word."""
        word = _read_window(self._arrays["zeros"], range(1), range(1))
        zeros: list[int] = self._type.unpack_zeros(word).ravel().tolist()
        return zeros

    def _decode(self, start: int, stop: int, dtype: DType, out: Bytes) -> None:
        width, per_word = self.shape[1], self._type.codes_per_word
        row, column = divmod(start, width)
        rows = _widen_to_words(row, floats.divide_up(stop, width), per_word)
        columns = range(width)
        if stop - start <= min(_FEW_VALUES, width - column):
            columns = _widen_to_words(column, column + stop - start, self._type.word_shape[1])
        values = self._read_matrix(rows, columns).reshape(-1)
        skipped = (row - rows.start) * len(columns) + column - columns.start
        floats.cast(floats.narrow(values[skipped:][: stop - start], F32), F32, dtype, out)

    def _read_matrix(self, rows: range, columns: range) -> Array:
        codec, groups = self._type, self._read_groups(columns)
        if len(columns) < self.shape[1]:
            used = range(int(groups.min()), int(groups.max()) + 1)
            band, groups = self._read_band(rows, used), groups - used.start
        else:
            band = self._find_band(rows)
        within = range(rows.start - band.rows.start, rows.stop - band.rows.start)
        words = _count_in_words(within, codec.codes_per_word)
        zeros, scales = (
            band.zeros[words.start : words.stop],
            band.scales[within.start : within.stop],
        )
        codes = self._read_codes(*map(_count_in_words, (rows, columns), codec.word_shape))
        return codec.decode_window(codes, zeros, scales, groups)

    def _find_band(self, rows: range) -> _Band:
        """Reading a row's scales takes a read for each group, so this reads those of many rows."""
        band, codec = _RECENT.band, self._type
        if band and band.owner is self._identity and rows[0] in band.rows and rows[-1] in band.rows:
            return band
        stop = min(max(rows.stop, rows.start + UNIT // codec.group_count), self.shape[0])
        wide = _widen_to_words(rows.start, stop, codec.codes_per_word)
        _RECENT.band = self._read_band(wide, range(codec.group_count))
        return _RECENT.band

    def _read_band(self, rows: range, groups: range) -> _Band:
        words = _count_in_words(rows, self._type.codes_per_word)
        zeros = _read_window(self._arrays["zeros"], groups, words)
        scales = _read_window(self._arrays["scales"], groups, rows)
        return _Band(self._identity, rows, zeros.T.copy(), scales.T.copy())

    def _read_codes(self, rows: range, columns: range) -> Array:
        by_row = self._codes_by_row
        if len(columns) < by_row.shape[1]:
            return _read_window(self._arrays[MAIN], columns, rows).T
        data = by_row.read_values(rows.start * len(columns), rows.stop * len(columns), by_row.dtype)
        return data.view("<u4").reshape(len(rows), -1)

    def _read_groups(self, columns: range) -> Array:
        g_idx, count = self._arrays.get("g_idx"), self._type.group_count
        if g_idx is None:
            return np.arange(columns.start, columns.stop) // self._type.group_size
        groups = g_idx.read_values(columns.start, columns.stop, g_idx.dtype).view("<i4")
        if (wrong := groups[(groups < 0) | (groups >= count)]).size:
            message = f"its g_idx names the group {wrong[0]}, and it has scales for {count} groups"
            raise InvalidError("source-scales", message, file=g_idx.file, tensor=self.name)
        return groups


def _widen_to_words(start: int, stop: int, per_word: int) -> range:
    return range(start - start % per_word, floats.divide_up(stop, per_word) * per_word)


def _count_in_words(indexes: range, per_word: int) -> range:
    return range(indexes.start // per_word, indexes.stop // per_word)


def _read_window(matrix: View, rows: range, columns: range) -> Array:
    """Read a rectangle of a dense matrix: floats as float32, and integers as unsigned words."""
    dtype, word = (F32, "<f4") if matrix.dtype.is_float else (matrix.dtype, "<u4")
    width = matrix.shape[1]
    if width - len(columns) < _CHEAP_TO_SKIP and len(rows) * width <= UNIT:
        data = matrix.read_values(rows.start * width, rows.stop * width, dtype)
        return data.view(word).reshape(-1, width)[:, columns.start : columns.stop]
    starts = (row * width + columns.start for row in rows)
    chunks = [matrix.read_values(start, start + len(columns), dtype) for start in starts]
    return join(chunks).view(word).reshape(len(rows), -1)
