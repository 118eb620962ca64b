"""Picking one option from each of many menus, so that the sizes fit a limit and the cost is least.

This is the multiple-choice knapsack problem. Taking the best bargains first solves it well only if
every step is small, and an embedding may be a third of a model. So the menus are taken one after
the other, and for each of a few thousand ranges of total size the best choice so far is kept.

The answer is the same on every machine. Sizes are integers, costs are only added and multiplied
one pair at a time, and a tie goes to the earlier option.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uqff.storage.buffers import Array

_RANGE_COUNT = 4096
_PRICE_BOUNDS = (1e-100, 1e100)
_PRICE_HALVINGS = 24  # which leave the price uncertain by less than 0.01%
_EQUALLY_GOOD = 1.1  # Costs are estimates, and a ratio below this is within their error.


class Option(NamedTuple):
    nbytes: int
    cost: float


def choose_options(menus: Sequence[Sequence[Option]], limit: int, enough: int) -> list[int]:
    """Return the number of the option to take from each menu.

    Args:
        menus: The options of each menu, from the smallest on. Each costs less than the one before.
        limit: The most bytes that the options may have together. The smallest ones must fit.
        enough: A choice of at least this size is preferred, if one is about as good as the best.
    """
    smallest = sum(menu[0].nbytes for menu in menus)
    room = limit - smallest
    extras = [np.array([nbytes - menu[0].nbytes for nbytes, _ in menu], np.int64) for menu in menus]
    costs = [np.array([cost for _, cost in menu], np.float64) for menu in menus]
    if sum(int(extra[-1]) for extra in extras) <= room:
        return [len(menu) - 1 for menu in menus]

    price = _find_price(extras, costs, room)
    sizes, totals, history = np.zeros(1, np.int64), np.zeros(1), []
    for extra, cost in zip(extras, costs, strict=True):
        sizes, totals = np.add.outer(sizes, extra).ravel(), np.add.outer(totals, cost).ravel()
        kept = _thin_out(sizes, totals + price * sizes, room)
        sizes, totals = sizes[kept], totals[kept]
        history.append(kept)

    is_full = (smallest + sizes >= enough) & (totals <= _EQUALLY_GOOD * totals.min())
    choice = int(np.argmin(np.where(is_full, totals, np.inf) if is_full.any() else totals))
    numbers = []
    for kept, menu in zip(reversed(history), reversed(menus), strict=True):
        choice, number = divmod(int(kept[choice]), len(menu))
        numbers.append(number)
    return numbers[::-1]


def _find_price(extras: Sequence[Array], costs: Sequence[Array], room: int) -> float:
    """Return the lowest cost for a byte at which each menu's cheapest option leaves them fitting.

    With that Lagrange multiplier, two choices of slightly different sizes can be compared.
    """
    width = max(map(len, extras))
    extra_table, cost_table = (
        np.array([np.pad(row, (0, width - len(row)), "edge") for row in rows])
        for rows in (extras, costs)
    )
    low, high = _PRICE_BOUNDS
    for _ in range(_PRICE_HALVINGS):
        price = math.sqrt(low * high)
        cheapest = np.argmin(cost_table + price * extra_table, axis=1)
        if extra_table[np.arange(len(extras)), cheapest].sum() <= room:
            high = price
        else:
            low = price
    return high


def _thin_out(sizes: Array, scores: Array, room: int) -> Array:
    """Return the positions of the choices that fit, and that score lowest in their range."""
    fitting = np.flatnonzero(sizes <= room)
    ranges, scores = sizes[fitting] // (room // _RANGE_COUNT + 1), scores[fitting]
    lowest = np.full(_RANGE_COUNT, np.inf)
    np.minimum.at(lowest, ranges, scores)
    is_lowest = scores == lowest[ranges]
    _, firsts = np.unique(ranges[is_lowest], return_index=True)
    kept: Array = fitting[is_lowest][firsts]
    return kept
