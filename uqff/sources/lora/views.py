"""A weight together with a LoRA's factors, as one view of the merged values.

Every sum here has a fixed order, so the bytes are the same on any machine.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uqff.core.arrange import Concat, Indices, Rows
from uqff.core.recode import make_not_finite_error, recode
from uqff.core.view import UNIT, WORKING_DTYPES, Elementwise, View
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.quant.floats import divide_up, split_range
from uqff.quant.low_rank import add_low_rank, cut_into_strips
from uqff.storage.buffers import Array, Bytes, allocate

_RECENT = threading.local()
"""Holds the right factors that each thread used last. Nothing else keeps one in memory."""


class Update(NamedTuple):
    """What a LoRA does to one matrix: it adds `scale * left @ right`.

    Attributes:
        left: A factor with a row for each row of the matrix.
        right: A factor with a row for each column of `left`.
        scale: The factor of the product.
        magnitudes: For DoRA, the length that each row of the sum is then stretched to.
        is_transposed: Whether the matrix has a column for each output. The magnitudes are then
            those of its columns.
    """

    left: View
    right: View
    scale: float
    magnitudes: View | None = None
    is_transposed: bool = False


class Merged(Elementwise):
    """A tensor with an update, in float32. It counts as a matrix with the rows of `update.left`."""

    __slots__ = ("_column_gains", "_lock", "_strips", "_width", "update")

    def __init__(self, base: View, update: Update) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.update = update
        self._width = base.size // update.left.shape[0]
        self._lock = threading.RLock()
        self._strips: weakref.ref[Array] | None = None
        self._column_gains: Array | None = None

    def origins(self) -> Iterator[View]:
        for view in (self.base, self.update.left, self.update.right, self.update.magnitudes):
            if view is not None:
                yield from view.origins()

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: allocate(0)}
        top, skipped = divmod(start, self._width)
        bottom = divide_up(stop, self._width)
        rows = self._add_product(top, bottom)
        magnitudes = self.update.magnitudes
        with np.errstate(all="ignore"):  # Whatever stores the values refuses an infinity.
            if magnitudes is not None and self.update.is_transposed:
                rows *= self._find_column_gains(magnitudes)
            elif magnitudes is not None:
                wanted = _read_factor(magnitudes, top, bottom)
                rows *= _find_gains(wanted, _sum_squares(rows.T))[:, None]
        return {DATA: rows.reshape(-1)[skipped : skipped + stop - start].view(np.uint8)}

    def _add_product(self, top: int, bottom: int) -> Array:
        """Return some rows of the base plus the scaled product."""
        rank = self.update.right.shape[0]
        left = _read_factor(self.update.left, top * rank, bottom * rank).reshape(-1, rank)
        with np.errstate(all="ignore"):
            left = left * np.float32(self.update.scale)
        dtype = self.base.dtype if self.base.dtype in WORKING_DTYPES else F32
        data = self.base.read_values(top * self._width, bottom * self._width, dtype)
        return add_low_rank(data, dtype, left, self._get_strips())

    def _get_strips(self) -> Array:
        """Return the right factor, which all rows need. It is read unless some thread has it."""
        with self._lock:
            strips = None if self._strips is None else self._strips()
            if strips is None:
                right = self.update.right
                values = _read_factor(right, 0, right.size).reshape(-1, self._width)
                strips = cut_into_strips(values)
                self._strips = weakref.ref(strips)
        # The base may be the merge of an earlier adapter, whose factor is in use at the same time.
        earlier = _RECENT.factors if isinstance(self.base, Merged) else ()
        _RECENT.factors = (*earlier, strips)
        return strips

    def _find_column_gains(self, magnitudes: View) -> Array:
        """Return what each column is multiplied by. The first call takes a pass over all rows."""
        with self._lock:
            if self._column_gains is None:
                squares = np.zeros(self._width, np.float64)
                step = divide_up(UNIT, self._width)
                for top, bottom in split_range(self.size // self._width, step):
                    squares += _sum_squares(self._add_product(top, bottom))
                wanted = _read_factor(magnitudes, 0, magnitudes.size)
                self._column_gains = _find_gains(wanted, squares.astype(np.float32))
            return self._column_gains


def _read_factor(view: View, start: int, stop: int) -> Array:
    """Read values of an adapter. A training run that diverged has left NaN in them."""
    with view.locate_errors():
        values = view.read_values(start, stop, F32).view("<f4")
        if not np.isfinite(values).all():
            raise make_not_finite_error()
    return values


def _sum_squares(matrix: Array) -> Array:
    """Sum the squares down each column, by adding the last rows to the first until one is left."""
    sums = matrix * matrix
    while len(sums) > 1:
        half = len(sums) // 2
        sums[:half] += sums[-half:]
        sums = sums[:-half]
    result: Array = sums[0]
    return result


def _find_gains(magnitudes: Array, squares: Array) -> Array:
    """Return what stretches vectors to these lengths. A vector of zeros stays as it is."""
    return np.where(squares == 0, np.float32(1), magnitudes / np.sqrt(squares))


def replace_rows(matrix: View, numbers: Sequence[int], rows: View) -> View:
    """Return a matrix in float32, with `rows` in the place of those with these numbers."""
    height, width = matrix.shape
    order = np.argsort(numbers, kind="stable")
    replaced = np.array(numbers, np.int64)[order]

    def pick(wanted: Indices) -> Indices:
        places = np.searchsorted(replaced, wanted).clip(max=len(replaced) - 1)
        return np.where(replaced[places] == wanted, height + order[places], wanted)

    parts = [recode(view, Dense(F32)) for view in (matrix, rows)]
    return Rows(Concat(parts, (height + len(numbers), width)), matrix.shape, width, pick)
