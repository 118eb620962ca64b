"""Which scales each type tries when it encodes. This is the trade between speed and error.

A search is a list of *trials*, and each trial is a pair of numbers that costs one pass over the
values. The functions of `fit.py` say what the pairs mean. Both numpy and the C kernels read these
lists, so any change here changes the bytes that we write.

The lists come from a greedy search on the weights of SmolLM2, which was cut off where another pass
saved little error. With importance weights they are longer: uneven weights spread the best scales
further apart, and whoever brings an importance matrix cares more about error than about time.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from uqff.storage.buffers import Array

Pairs: TypeAlias = Sequence[tuple[float, float]]

NO_WEIGHTS = np.empty((0, 2), np.float32)
"""The empty array that tells an encoder that all values count alike."""

_REFIT = (0.0, 0.0)
"""The trial that starts from the best result so far, and improves it by least squares."""


class Search(NamedTuple):
    """What an encoder tries, as three float32 arrays of pairs, in the order of their use.

    Attributes:
        trials: The trials for each group.
        steps: The starts of the search for a block's steps, which `steps.py` explains.
        nudges: What is then added to a group's integer scale and to its integer offset. Q3K and
            Q6K have no offsets, and their nudges are trials for `fit.find_factor`.
    """

    trials: Array
    steps: Array
    nudges: Array


# An *overhang* is a pair that says by how many quarter steps the least value lies below the lowest
# code, and the largest value above the highest code. Types with few bits gain by clipping the ends
# of the range. Types with many bits gain by shifting the grid until it happens to fit.
# fmt: off
_CLIPPING = [(3, 3), (4, 2), (2, 4), (4, 1), (1, 4), (1, 1), (2, 0), (0, 2), (3, 0), (0, 3)]
_BALANCED = [
    (1, 1), (3, 0), (0, 2), (2, 0), (0, 3), (2, 2),
    (1, -3), (0, 1), (1, 0), (3, 1), (2, 3), (-1, 1),
]
_SHIFTING = [
    (0, 0), (1, -3), (-3, -3), (-1, 1), (1, -1), (0, -3),
    (-3, -1), (-1, -3), (1, 2), (-3, 0), (2, 0), (-1, 2),
]
# The weighted searches of GGML's types take the first so many of these.
_WEIGHTED_GGML_OVERHANGS_BY_BITS = {
    2: [(2, 2), (0, 3), (2, 0), (0, 1), (4, 1), (1, 0), (1, 3), (5, 0), (0, 5), (3, 2)],
    4: [
        (1, 1), (-1, 2), (2, 0), (1, -3), (0, 1), (-3, -3), (0, -1),
        (1, 3), (4, 0), (-3, -1), (-1, -3), (3, 2), (-1, 0), (2, -1),
    ],
    5: [
        (0, 0), (1, -3), (-4, -4), (0, 2), (2, 0), (-1, -4), (-3, -1),
        (2, 2), (0, -1), (3, 0), (-3, -4), (-1, 1), (-4, -3), (-4, -1),
    ],
}
# fmt: on
_OVERHANGS_BY_BITS = {
    1: _CLIPPING,
    2: _CLIPPING,
    3: _BALANCED,
    4: _BALANCED,
    5: _SHIFTING,
    6: _SHIFTING,
    8: _SHIFTING,
}
_K_OVERHANGS_BY_BITS = {
    2: [(1, 1), (2, 0), (0, 2), (2, 1), (1, 2)],
    4: [(1, 1), (2, -1), (0, 2), (1, 0), (1, -3), (-1, 0)],
    5: [(0, 0), (1, -3), (-1, 1), (1, -1), (-3, -3)],
}
_WEIGHTED_OVERHANGS = [(3, 0), (0, 4), (3, 3), (-3, 0), (-1, -3), (4, -1)]

_NUDGES = [(0, 0), (-1, 0), (1, 0)]
# These take the integers on either side of a scale. A full half would miss a scale that is whole.
_NEIGHBOURS = [(1, -0.45), (1, 0.45)]

# A *level* is the code that a group's peak lands on, and the level 0 is a refit.
_K_LEVELS_BY_BITS: dict[int, list[float]] = {
    3: [-4, -4.375, 0, -3.25, -3.75],
    6: [-30, -32, -31, -29, 0, -28],
}
# The peak goes to the negative side, which has one code more. The kernels take three at a time.
_WEIGHTED_LEVELS_BY_BITS: dict[int, list[float]] = {
    3: [-4, -4.375, -3.25, -5.5, -4.875, -2.875, -3.625, -3.875, -4.625],
    4: [-8, -8.375, -7.125, -9.5, -7.625, -6.25, -8.875, -6.75, -8.1875],
    5: [-16, -16.375, -15, -18, -13, -16.875, -14, -15.5, -14.5],
    6: [-32, -30, -28, -31, -25, -32.75, -29, -27, -26, -34, -24, -31.5],
}

# The levels of the IQ4 types run from -127 to 113, and a peak may do best near either end.
_IQ4_LEVELS = [-129, 116, -138, -123, -108, 110, -144, 131, -150, 92, 122, -102, 137, -117]


@functools.cache
def plan_affine(bits: int, weighted: bool) -> Search:
    """Plan the search for a scale and an offset that are stored as floats."""
    overhangs = _OVERHANGS_BY_BITS[bits]
    if weighted:
        overhangs = overhangs + _WEIGHTED_OVERHANGS
    return _make_search([*_convert_overhangs(overhangs, bits), _REFIT, _REFIT])


@functools.cache
def plan_offset(bits: int, weighted: bool) -> Search:
    """Plan the search of Q4_1 or Q5_1, which only make one with weights."""
    overhangs = _WEIGHTED_GGML_OVERHANGS_BY_BITS[bits]
    return _make_search([*_convert_overhangs(overhangs, bits), _REFIT])


@functools.cache
def plan_centred(bits: int, weighted: bool) -> Search:
    """Plan the search of Q4_0 or Q5_0, which only make one with weights."""
    return _make_search(_convert_levels(_WEIGHTED_LEVELS_BY_BITS[bits]))


@functools.cache
def plan_k_affine(bits: int, weighted: bool) -> Search:
    """Plan the search of Q2K, Q4K or Q5K, whose groups have an integer scale and offset."""
    if not weighted:
        return _make_search(_convert_overhangs(_K_OVERHANGS_BY_BITS[bits], bits), nudges=_NUDGES)
    trials = _convert_overhangs(_WEIGHTED_GGML_OVERHANGS_BY_BITS[bits][:10], bits)
    factors = _list_step_factors(15 if bits == 2 else 63, 2)
    starts = [(d_factor, dmin_factor) for d_factor in factors for dmin_factor in factors]
    return _make_search([*trials, _REFIT], starts, _NUDGES)


@functools.cache
def plan_k_symmetric(bits: int, weighted: bool) -> Search:
    """Plan the search of Q3K or Q6K, whose groups have an integer scale.

    Without weights, the first level also sets the block's `d`: at that level, the group with the
    largest peak has the largest integer scale.
    """
    if not weighted:
        return _make_search(_convert_levels(_K_LEVELS_BY_BITS[bits]))
    starts = [(factor, 0) for factor in _list_step_factors(32 if bits == 3 else 128, 4)]
    return _make_search(_convert_levels(_WEIGHTED_LEVELS_BY_BITS[bits]), starts, _NEIGHBOURS)


@functools.cache
def plan_q8(bits: int, weighted: bool) -> Search:
    """Plan the search for the F16 scale of Q8_0 or Q8_1."""
    # The nudge of the first trial is half of the least F16, and rounds a subnormal scale up.
    levels = _convert_levels(_space_evenly(127 - 127 / 16, 127.9, 14))
    return _make_search([(127, 2**-25), *levels, _REFIT, _REFIT])


@functools.cache
def plan_q8k(bits: int, weighted: bool) -> Search:
    """Plan the search for the F32 scale of Q8K."""
    return _make_search([*_convert_levels(_space_evenly(127, 124, 8)), _REFIT])


@functools.cache
def plan_iq4(weighted: bool) -> Search:
    """Plan the search of IQ4_NL or IQ4_XS. Only the latter has a step."""
    starts = [(factor, 0) for factor in _list_step_factors(32, 6)] if weighted else []
    return _make_search(_convert_levels(_IQ4_LEVELS), starts)


@functools.cache
def plan_f8q8(weighted: bool) -> Search:
    """Plan the search for an E4M3 scale. Neighbouring scales lie 6 to 12% apart."""
    levels = (127, 119, 112, 105) if weighted else (127, 119)
    # The nudge is half of the least E4M3, and rounds a subnormal scale up.
    return _make_search([(level, 2**-10) for level in levels])


@functools.cache
def plan_mxfp4(weighted: bool) -> Search:
    """Plan the search of MXFP4. A trial is a factor on the scale that the OCP standard gives."""
    factors = (1, 2, 0.5) if weighted else (1, 2)
    return _make_search([(factor, 0) for factor in factors])


def _make_search(trials: Pairs, steps: Pairs = (), nudges: Pairs = ()) -> Search:
    arrays = (np.array(pairs, np.float32).reshape(-1, 2) for pairs in (trials, steps, nudges))
    return Search(*arrays)


def _list_step_factors(limit: int, count: int) -> list[float]:
    """Return the factors on a step that bring the largest integer from `limit` down by 0, 1, ..."""
    return [limit / (limit - lowering) for lowering in range(count)]


def _space_evenly(first: float, last: float, count: int) -> list[float]:
    """Return `count` numbers from `first` to `last`, at equal distances."""
    return [first + (last - first) * index / (count - 1) for index in range(count)]


def _convert_levels(levels: Sequence[float]) -> list[tuple[float, float]]:
    """Turn levels into trials for `fit.find_factor` that have no nudge."""
    return [(level, 0) for level in levels]


def _convert_overhangs(overhangs: Pairs, bits: int) -> list[tuple[float, float]]:
    """Turn overhangs into trials for `fit.find_line`, leaving out any that repeat."""
    top = (1 << bits) - 1
    trials = []
    for below, above in dict.fromkeys(overhangs):
        stretch = (top + (below + above) / 4) / top
        trials.append((stretch, -below / 4))
    return trials
