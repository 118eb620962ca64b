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


def _ends(bits: int, moves: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Trials that put the least and the largest value so many quarter steps beyond the lowest and the highest code."""
    top = (1 << bits) - 1
    return [
        ((top + (below + above) / 4) / top, -below / 4) for below, above in dict.fromkeys(moves)
    ]


# The lists below come from a greedy search on SmolLM2's weights, cut off where another pass saved little error.
# Few bits gain by clipping the ends, and many bits by trying grids until one happens to fit.
_CLIPPING = [(3, 3), (4, 2), (2, 4), (4, 1), (1, 4), (1, 1), (2, 0), (0, 2), (3, 0), (0, 3)]
_BALANCED = [
    (1, 1),
    (3, 0),
    (0, 2),
    (2, 0),
    (0, 3),
    (2, 2),
    (1, -3),
    (0, 1),
    (1, 0),
    (3, 1),
    (2, 3),
    (-1, 1),
]
_SHIFTING = [
    (0, 0),
    (1, -3),
    (-3, -3),
    (-1, 1),
    (1, -1),
    (0, -3),
    (-3, -1),
    (-1, -3),
    (1, 2),
    (-3, 0),
    (2, 0),
    (-1, 2),
]
_AFFINE = {
    1: _CLIPPING,
    2: _CLIPPING,
    3: _BALANCED,
    4: _BALANCED,
    5: _SHIFTING,
    6: _SHIFTING,
    8: _SHIFTING,
}
_K_AFFINE = {
    2: [(1, 1), (2, 0), (0, 2), (2, 1), (1, 2)],
    4: [(1, 1), (2, -1), (0, 2), (1, 0), (1, -3), (-1, 0)],
    5: [(0, 0), (1, -3), (-1, 1), (1, -1), (-3, -3)],
}
_K_SYMMETRIC: dict[int, list[float]] = {
    3: [-4, -4.375, 0, -3.25, -3.75],
    6: [-30, -32, -31, -29, 0, -28],
}
_NUDGES = [(0, 0), (-1, 0), (1, 0)]

# Uneven weights spread the best scales further, and whoever brings an importance matrix cares more for error.
_WEIGHTED_ENDS = [(3, 0), (0, 4), (3, 3), (-3, 0), (-1, -3), (4, -1)]
_WEIGHTED_NUDGES = [(-2, 0), (2, 0), (0, 1), (0, -1), (1, 1), (-1, -1)]
_WEIGHTED_LEVELS: dict[int, list[float]] = {3: [-4.875, -2.875, -5.5], 6: [-27, -26, -25, -33]}
_REFITS = [(0, 0), (0, -1), (0, 1)]


@functools.cache
def affine(bits: int, weighted: bool) -> Search:
    """For a scale and an offset that are stored as floats."""
    return _search(_ends(bits, _AFFINE[bits] + _WEIGHTED_ENDS * weighted) + REFIT * 2)


@functools.cache
def k_affine(bits: int, weighted: bool) -> Search:
    trials = _ends(bits, _K_AFFINE[bits] + _WEIGHTED_ENDS * weighted) + REFIT * weighted
    return _search(trials, _NUDGES + _WEIGHTED_NUDGES * weighted)


@functools.cache
def k_symmetric(bits: int, weighted: bool) -> Search:
    """The first level also sets the block's `d`: there, the largest group has the largest integer scale."""
    levels = _K_SYMMETRIC[bits] + _WEIGHTED_LEVELS[bits] * weighted
    return _search([*((level, 0) for level in levels), *_REFITS * weighted])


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
