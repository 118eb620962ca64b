"""Estimating the weighted squared error of a matrix in some type, from a sample of its rows.

The estimate decides which bytes a job writes, so it must be the same on every machine. The
encoders are. Here no sum is left to numpy's or a BLAS's own order, and no function is used that
IEEE 754 does not require to be rounded exactly.
"""

import numpy as np

from uqff.core.recode import recode
from uqff.core.view import ArrayView, View
from uqff.formats.sensitivities import Sensitivity
from uqff.quant.codec import Codec, Importance
from uqff.quant.dense import convert
from uqff.quant.dtypes import F32
from uqff.quant.floats import divide_up
from uqff.storage.buffers import Array

_SAMPLED_SHARE = 64  # One value in so many is sampled, within the next two bounds.
_FEWEST_VALUES = 1 << 16
_MOST_VALUES = 1 << 18
_FEWEST_ROWS = 16
_ROW_LENGTH = 256  # Every type can hold rows of this length.
_GOLDEN_RATIO = 0.6180339887498949


def add_up(values: Array) -> float:
    """Sum in float64, in an order that depends only on how many values there are."""
    values = values.astype(np.float64).ravel()
    while len(values) > 1:
        half = len(values) // 2
        values[:half] += values[-half:]
        values = values[:-half]
    return float(values[0]) if len(values) else 0.0


class RowSample:
    """Some rows of a matrix, or of a stack of them, each weighted for the rows that it stands for.

    Args:
        view: The matrix.
        factors: The weight of an error is the sum over these of `rows[r] * columns[c]`. The more
            a row weighs, the likelier it is to be drawn.
    """

    def __init__(self, view: View, factors: list[Sensitivity]) -> None:
        self._view = view
        height, width = view.shape[-2:]
        row_weights = np.zeros((view.size // (height * width), height))
        for rows, columns in factors:
            row_weights += rows * np.array([[add_up(row)] for row in columns])
        size = min(max(view.size // _SAMPLED_SHARE, _FEWEST_VALUES), _MOST_VALUES)
        numbers, shares = _draw(row_weights.ravel(), max(divide_up(size, width), _FEWEST_ROWS))

        self._matrices, within = np.divmod(numbers, height)
        self._values = _read_rows(view, numbers)
        weights = np.zeros((len(numbers), width))
        for rows, columns in factors:
            matrices = self._matrices % len(rows)  # All experts may share one set of factors.
            weights += (shares * rows[matrices, within])[:, None] * columns[matrices]
        self._weights = weights.ravel()

    def weigh_values(self) -> float:
        """Estimate the weighted sum of the squares of the matrix's own values."""
        return self._weigh(self._values)

    def weigh_error(self, codec: Codec, importance: Importance | None) -> float:
        """Estimate the weighted sum of the squared errors that storing it in a type makes."""
        values, width = self._values, self._view.shape[-1]
        if importance is not None and importance.size > width:  # Each expert has its own.
            importance = importance.reshape(-1, width)[self._matrices].ravel()
        rows = np.pad(values, (0, -values.size % _ROW_LENGTH)).reshape(-1, _ROW_LENGTH)
        sample = ArrayView(rows)
        sample.file, sample.name = self._view.file, self._view.name
        stored = recode(sample, codec, importance).read_values(0, values.size, F32).view("<f4")
        with np.errstate(all="ignore"):
            return self._weigh(stored - values)

    def _weigh(self, values: Array) -> float:
        with np.errstate(all="ignore"):  # The encoders refuse values that are not finite.
            return add_up(self._weights * values * values)


def _read_rows(view: View, numbers: Array) -> Array:
    """Read rows, whose numbers rise, as one flat float32 array. Neighbours are read together."""
    width = view.shape[-1]
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    ranges = [(int(run[0]) * width, (int(run[-1]) + 1) * width) for run in runs]
    with view.locate_errors():
        data = np.concatenate([view.read_values(start, stop, view.dtype) for start, stop in ranges])
    return convert(data, view.dtype, F32).view("<f4")


def _draw(weights: Array, count: int) -> tuple[Array, Array]:
    """Draw rows in proportion to their weights, and return each with how many it stands for.

    The rows are laid end to end, each as long as its weight, and one is drawn from each of `count`
    equal stretches. The place within the stretch varies, or every draw might hit the same row of
    another attention head.
    """
    if count >= len(weights):
        return np.arange(len(weights)), np.ones(len(weights))
    if not weights.any():
        weights = np.ones(len(weights))
    ends = np.add.accumulate(weights)  # By its definition this adds in order.
    stretch, steps = ends[-1] / count, np.arange(count)
    places = (steps + (0.5 + steps * _GOLDEN_RATIO) % 1) * stretch
    numbers, hits = np.unique(np.searchsorted(ends, places), return_counts=True)
    return numbers, hits * stretch / weights[numbers]
