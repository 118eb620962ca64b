"""Which scales each type tries: the trade between speed and error. numpy and the kernels both read these tables.

`fit.symmetric` and `fit.affine` say what the pairs mean. Each pair costs one pass over the values. Any change here
changes the bytes that we write.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from uqff.storage.buffers import Array

Pairs: TypeAlias = Sequence[tuple[float, float]]

NONE = np.empty((0, 2), np.float32)
REFIT = [(0.0, 0.0)]


class Search(NamedTuple):
    trials: Array
    nudges: Array  # K types with offsets: what is added to a group's integer scale and offset


def _search(trials: Pairs, nudges: Pairs = ()) -> Search:
    return Search(*(np.array(pairs, np.float32).reshape(-1, 2) for pairs in (trials, nudges)))


def _spread(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * index / (count - 1) for index in range(count)]


def _ends(top: int, moves: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Trials that put the least and the largest value so many steps beyond the codes 0 and `top`."""
    return [((top + below + above) / top, -below) for below, above in moves]


def _grid(top: int, first: float, last: float, count: int) -> list[tuple[float, float]]:
    moves = _spread(first, last, count)
    return _ends(top, ((below, above) for below in moves for above in moves))


@functools.cache
def affine(bits: int, weighted: bool) -> Search:
    """For a scale and an offset that are stored as floats."""
    return _search([*_grid((1 << bits) - 1, -0.2, 0.6, 4), *REFIT * 2])


@functools.cache
def k_affine(bits: int, weighted: bool) -> Search:
    return _search([*_grid((1 << bits) - 1, -0.2, 0.5, 3), *REFIT], [(0, 0), (1, 0), (-1, 0)])


@functools.cache
def k_symmetric(bits: int, weighted: bool) -> Search:
    return _search([(-(1 << bits - 1), n) for n in range(-2, 5)])


@functools.cache
def symmetric(bits: int, weighted: bool) -> Search:
    """For one F16 scale. Under 8 bits the peak goes to the negative side, which has one level more."""
    end, sign = (127, 1) if bits == 8 else (1 << bits - 1, -1)
    levels = _spread(end - max(1, end / 16), end + 0.9, 14)
    return _search([(sign * end, 2**-25), *((sign * level, 0) for level in levels), *REFIT * 2])


@functools.cache
def q8k(bits: int, weighted: bool) -> Search:
    return _search([*((level, 0) for level in _spread(127, 124, 8)), *REFIT])


@functools.cache
def f8q8(weighted: bool) -> Search:
    """The scales of E4M3 lie 6 to 12% apart. The nudge, half of the least one, rounds subnormal scales up."""
    return _search([(level, 2**-10) for level in (127, 119, 112, 105)[: 4 if weighted else 2]])


@functools.cache
def mxfp4(weighted: bool) -> Search:
    """Factors on the scale that the OCP standard gives."""
    return _search([(factor, 0) for factor in (1, 2, 0.5)[: 3 if weighted else 2]])
