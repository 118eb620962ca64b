"""How far the values of two models lie apart, for `diff` and `verify --original`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from uqff.core.view import UNIT, View
from uqff.execution.workers import Crew
from uqff.quant import floats
from uqff.quant.dtypes import F32, to_array
from uqff.storage.buffers import Array


@dataclass(frozen=True, slots=True)
class Distance:
    """NaNs and infinities in the same places count as equal. Anywhere else they make both errors infinite."""

    relative_rmse: float  # the norm of the difference over the norm of the reference
    max_abs_error: float
    cosine: float | None  # None where just one side is all zero, or the errors are infinite


class _Sums(NamedTuple):
    """Sums of squares, and the largest difference."""

    reference: float
    other: float
    difference: float
    largest: float


def _read(view: View, start: int, stop: int) -> Array:
    dtype = F32 if view.dtype.is_float and view.dtype.bits < 32 else view.dtype
    with view.locate_errors():
        return to_array(view.read_values(start, stop, dtype), dtype)


def _squares(values: Array) -> float:
    parts = values.view(np.float64)
    return float(
        np.einsum("i,i", parts, parts)
    )  # not dot, whose BLAS would start threads within ours


def _sums(reference: Array, other: Array) -> _Sums:
    wide = np.result_type(reference, other, np.float64)
    x, y = reference.astype(wide), other.astype(wide)
    difference = y - x
    largest = float(np.abs(difference).max())
    if not math.isfinite(largest):
        shared = ~np.isfinite(x) & ((x == y) | (np.isnan(x) & np.isnan(y)))
        return (
            _sums(np.where(shared, 0, x), np.where(shared, 0, y))
            if shared.any()
            else _Sums(0, 0, *[math.inf] * 2)
        )
    if (
        reference.dtype.kind in "iu" and other.dtype.kind in "iu" and np.abs(x).max() >= 2**53
    ):  # float64 rounds these
        difference = (other.astype(object) - reference.astype(object)).astype(np.float64)
        largest = float(np.abs(difference).max())
    return _Sums(_squares(x), _squares(y), _squares(difference), largest)


def _total(pieces: Sequence[_Sums]) -> _Sums:
    *squares, largest = zip(*pieces or [_Sums(0, 0, 0, 0)], strict=True)
    # Sorted, so that the result does not depend on which thread finished first.
    reference, other, difference = (sum(sorted(column)) for column in squares)
    return _Sums(reference, other, difference, max(largest))


def _distance(sums: _Sums) -> Distance:
    if not sums.largest:
        return Distance(0.0, 0.0, 1.0)
    if not (sums.reference and math.isfinite(sums.reference + sums.other + sums.difference)):
        return Distance(math.inf, sums.largest, None)
    x, y = math.sqrt(sums.reference), math.sqrt(sums.other)
    cosine = min(1.0, max(-1.0, 1 - (sums.difference - (x - y) ** 2) / (2 * x * y))) if y else None
    return Distance(math.sqrt(sums.difference) / x, sums.largest, cosine)


def count_compared_bytes(pairs: Sequence[tuple[View, View]]) -> int:
    return sum(reference.nbytes + other.nbytes for reference, other in pairs)


def measure_distances(
    pairs: Sequence[tuple[View, View]], threads: int, tick: Callable[[int], object]
) -> list[Distance]:
    """Compare tensors of equal size a unit at a time. `tick` is told how much of `compared_nbytes` is done."""
    pieces: list[list[_Sums]] = [[] for _ in pairs]
    weights = [count_compared_bytes([pair]) for pair in pairs]

    def tasks() -> Iterator[tuple[int, int, int]]:
        return (
            (number, *span)
            for number, (view, _) in enumerate(pairs)
            for span in floats.split_range(view.size, UNIT)
        )

    def work(task: tuple[int, int, int]) -> int:
        number, start, stop = task
        reference, other = (_read(view, start, stop) for view in pairs[number])
        with np.errstate(all="ignore"):
            spans = floats.split_range(stop - start, floats.CHUNK // 2)
            pieces[number].append(
                _total([_sums(reference[low:high], other[low:high]) for low, high in spans])
            )
        size = pairs[number][0].size
        return weights[number] * stop // size - weights[number] * start // size

    crew = Crew(tasks(), work)
    crew.run(threads, lambda: tick(crew.amount))
    return [_distance(_total(sums)) for sums in pieces]
