"""Measuring how far the values of two tensors lie apart, for `diff` and `verify --original`.

Threads reduce each unit of values to a few sums, so memory stays flat. The measures follow from
the totals of those sums.
"""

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

_FIRST_ROUNDED_INTEGER = 2**53  # From here on, float64 cannot hold every integer.


@dataclass(frozen=True, slots=True)
class Distance:
    """How far a tensor lies from a reference.

    NaNs and infinities that both have in the same places count as equal. Anywhere else they make
    both errors infinite.

    Attributes:
        relative_rmse: The norm of the difference, divided by the norm of the reference.
        max_abs_error: The largest difference between two corresponding values.
        cosine: The cosine similarity. It is None if just one side is all zero, or if the errors
            are infinite.
        differing: How many values differ.
        first_position: Where the first of them is in the flattened tensor, if there is one.
    """

    relative_rmse: float
    max_abs_error: float
    cosine: float | None
    differing: int
    first_position: int | None


class _Sums(NamedTuple):
    """All that must be kept of a range of values: sums of squares, and what differs."""

    reference: float
    other: float
    difference: float
    largest_difference: float
    differing: int
    first_position: int | None


class _Task(NamedTuple):
    """A range of the values of one pair of tensors."""

    pair_index: int
    start: int
    stop: int


def count_compared_bytes(pairs: Sequence[tuple[View, View]]) -> int:
    """Return how many bytes `measure_distances` reads for these pairs."""
    return sum(reference.nbytes + other.nbytes for reference, other in pairs)


def measure_distances(
    pairs: Sequence[tuple[View, View]], threads: int, tick: Callable[[int], object]
) -> list[Distance]:
    """Compare tensors a unit at a time, and return the distance within each pair.

    Args:
        pairs: Each holds a reference, and then another tensor with as many values.
        threads: How many threads to use.
        tick: Is called now and then with how much of `count_compared_bytes` is done.
    """
    sums_by_pair: list[list[_Sums]] = [[] for _ in pairs]
    nbytes_by_pair = [count_compared_bytes([pair]) for pair in pairs]

    def compare(task: _Task) -> int:
        index, start, stop = task
        reference, other = pairs[index]
        sums_by_pair[index].append(_sum_unit(reference, other, start, stop))
        # The shares are rounded so that those of all units add up to the pair's bytes.
        nbytes = nbytes_by_pair[index]
        return nbytes * stop // reference.size - nbytes * start // reference.size

    crew = Crew(_list_tasks(pairs), compare)
    crew.run(threads, lambda: tick(crew.amount))
    return [_derive_distance(_add_up(sums)) for sums in sums_by_pair]


def _list_tasks(pairs: Sequence[tuple[View, View]]) -> Iterator[_Task]:
    for index, (reference, _) in enumerate(pairs):
        for start, stop in floats.split_range(reference.size, UNIT):
            yield _Task(index, start, stop)


def _sum_unit(reference: View, other: View, start: int, stop: int) -> _Sums:
    reference_values = _read_values(reference, start, stop)
    other_values = _read_values(other, start, stop)
    with np.errstate(all="ignore"):
        chunk_sums = [
            _sum_chunk(reference_values[low:high], other_values[low:high], start + low)
            for low, high in floats.split_range(stop - start, floats.CHUNK // 2)
        ]
        return _add_up(chunk_sums)


def _read_values(view: View, start: int, stop: int) -> Array:
    is_narrow_float = view.dtype.is_float and view.dtype.bits < 32
    dtype = F32 if is_narrow_float else view.dtype
    with view.locate_errors():
        return to_array(view.read_values(start, stop, dtype), dtype)


def _sum_chunk(reference: Array, other: Array, start: int) -> _Sums:
    wide_dtype = np.result_type(reference, other, np.float64)  # It is complex if either side is.
    wide_reference, wide_other = reference.astype(wide_dtype), other.astype(wide_dtype)
    difference = wide_other - wide_reference
    largest = float(np.abs(difference).max())
    if not math.isfinite(largest):
        return _sum_chunk_with_non_finite(wide_reference, wide_other, start)

    are_integers = reference.dtype.kind in "iu" and other.dtype.kind in "iu"
    if are_integers and np.abs(wide_reference).max() >= _FIRST_ROUNDED_INTEGER:
        # Python's own integers subtract exactly.
        difference = (other.astype(object) - reference.astype(object)).astype(np.float64)
        largest = float(np.abs(difference).max())
    squares = _sum_squares(wide_reference), _sum_squares(wide_other), _sum_squares(difference)
    count, first_position = _count_differing(difference != 0, start) if largest else (0, None)
    return _Sums(*squares, largest, count, first_position)


def _count_differing(differs: Array, start: int) -> tuple[int, int]:
    """Return how many values of a chunk differ, and the position of the first. Some do."""
    return int(np.count_nonzero(differs)), start + int(differs.argmax())


def _sum_chunk_with_non_finite(reference: Array, other: Array, start: int) -> _Sums:
    """Leave out the NaNs and infinities that both sides share. Any other is infinitely far off."""
    are_alike = (reference == other) | (np.isnan(reference) & np.isnan(other))
    shared = are_alike & ~np.isfinite(reference)
    if not shared.any():
        count, first_position = _count_differing(~are_alike, start)
        return _Sums(0, 0, math.inf, math.inf, count, first_position)
    return _sum_chunk(np.where(shared, 0, reference), np.where(shared, 0, other), start)


def _sum_squares(values: Array) -> float:
    reals = values.view(np.float64)  # A complex number becomes its two parts.
    # `np.dot` would call BLAS, which starts threads of its own within ours.
    return float(np.einsum("i,i", reals, reals))


def _add_up(pieces: Sequence[_Sums]) -> _Sums:
    # The terms are sorted, so that the result does not depend on which thread finished first.
    positions = [piece.first_position for piece in pieces if piece.first_position is not None]
    return _Sums(
        reference=sum(sorted(piece.reference for piece in pieces)),
        other=sum(sorted(piece.other for piece in pieces)),
        difference=sum(sorted(piece.difference for piece in pieces)),
        largest_difference=max((piece.largest_difference for piece in pieces), default=0),
        differing=sum(piece.differing for piece in pieces),
        first_position=min(positions, default=None),
    )


def _derive_distance(sums: _Sums) -> Distance:
    relative_rmse, cosine = _derive_measures(sums)
    largest = float(sums.largest_difference)
    return Distance(relative_rmse, largest, cosine, sums.differing, sums.first_position)


def _derive_measures(sums: _Sums) -> tuple[float, float | None]:
    """Return the relative RMSE and the cosine."""
    if not sums.largest_difference:
        return 0.0, 1.0
    are_finite = math.isfinite(sums.reference + sums.other + sums.difference)
    if not sums.reference or not are_finite:
        return math.inf, None
    return math.sqrt(sums.difference) / math.sqrt(sums.reference), _derive_cosine(sums)


def _derive_cosine(sums: _Sums) -> float | None:
    """Find the angle between two tensors by the law of cosines, from the three squared norms."""
    reference_norm, other_norm = math.sqrt(sums.reference), math.sqrt(sums.other)
    if not other_norm:
        return None
    difference_from_angle = sums.difference - (reference_norm - other_norm) ** 2
    cosine = 1 - difference_from_angle / (2 * reference_norm * other_norm)
    return min(1.0, max(-1.0, cosine))  # Rounding may carry it just past either end.
