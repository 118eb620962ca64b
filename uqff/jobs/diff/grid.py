"""Arranging the errors of a diff in a grid, which the terminal and the picture show as a heat map.

A row is a module, such as `mlp.up_proj`, and a column is a transformer block. Both are read from
the tensors' names alone, so this works for any architecture.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from uqff.errors import escape_unprintable
from uqff.jobs.diff.result import TensorDiff

MAX_MODULES = 60
MAX_BLOCKS = 256
_FEW_MODULES = 24  # up to this many, modules without any difference are shown too

# The ratio between the two ends of the colour scale. It is at least the first, so that similar
# errors look alike, and at most the second, so that one tiny error does not flatten all the others.
_MIN_SCALE_RATIO = 4
_MAX_SCALE_RATIO = 100

_BLOCK_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,9})\.")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+(?=\.)")


@dataclass(frozen=True, slots=True)
class Grid:
    """The errors of a diff, by module and block.

    Attributes:
        modules: The rows, in the order to show.
        blocks: The columns, in the order to show. None stands for the tensors outside the blocks.
        cells: The relative RMSE for each module and block. It is infinite if the tensor could not
            be compared. The experts of a module share a cell, which holds their worst error.
        low: The lower end of the colour scale, which is logarithmic.
        high: Its upper end.
        is_cut: Whether some modules or blocks are left out, so that only the worst remain.
    """

    modules: list[str]
    blocks: list[int | None]
    cells: dict[tuple[str, int | None], float]
    low: float
    high: float
    is_cut: bool

    def place_on_scale(self, error: float) -> float:
        """Return where a positive error lies on the colour scale, from 0 to 1."""
        log_low, log_high = math.log(self.low), math.log(self.high)
        position = (math.log(error) - log_low) / (log_high - log_low)
        return min(1.0, max(0.0, position))


class _Place(NamedTuple):
    """A tensor's name, split at its block number, as "model.layers.", 3 and "mlp.up_proj"."""

    tower: str
    block: int | None
    module: str


def _split_name(name: str) -> _Place:
    name = _EXPERT_NUMBER.sub("*", name).removesuffix(".weight")
    match = _BLOCK_NUMBER.search(name + ".")
    if match is None:
        return _Place("", None, name)
    return _Place(name[: match.start(1)], int(match[1]), name[match.end() :])


def _measure_shared_prefix(places: Iterable[_Place]) -> int:
    """Return the length of the words that all towers start with, including their dots."""
    towers = {place.tower for place in places if place.block is not None}
    words_by_tower = [tower.split(".") for tower in towers]
    shared_words = os.path.commonprefix(words_by_tower)  # noqa: RUF071 (it compares whole words)
    return sum(len(word) + 1 for word in shared_words)


def _fill_cells(tensors: Iterable[TensorDiff]) -> dict[tuple[str, int | None], float]:
    tensors = list(tensors)
    places = [_split_name(tensor.name) for tensor in tensors]
    # A row's label keeps only as much of its tower as tells it from the other towers.
    prefix_length = _measure_shared_prefix(places)
    cells: dict[tuple[str, int | None], float] = defaultdict(float)
    for tensor, (tower, block, module) in zip(tensors, places, strict=True):
        label = (tower[prefix_length:] + module) or "weight"
        error = math.inf if tensor.relative_rmse is None else tensor.relative_rmse
        cells[label, block] = max(cells[label, block], error)
    return dict(cells)


def _choose_modules(worst_errors: Mapping[str, float]) -> list[str]:
    modules = sorted(worst_errors, key=lambda module: -worst_errors[module])[:MAX_MODULES]
    if len(modules) <= _FEW_MODULES:
        return modules
    # Among so many rows, those without any difference would bury the others.
    differing = [module for module in modules if worst_errors[module]]
    return differing or modules[:_FEW_MODULES]


def _choose_scale(errors: Iterable[float]) -> tuple[float, float]:
    """Return the lower and the upper end of the colour scale."""
    measurable = [error for error in errors if 0 < error < math.inf] or [1.0]
    high = max(measurable)
    low = max(min(measurable), high / _MAX_SCALE_RATIO)
    widening = math.sqrt(max(1, _MIN_SCALE_RATIO * low / high))
    return low / widening, high * widening


def build_grid(tensors: Iterable[TensorDiff]) -> Grid:
    """Arrange the tensors of a diff. If there are very many, only the worst are kept."""
    cells = _fill_cells(tensors)
    worst_by_module: dict[str, float] = defaultdict(float)
    worst_by_block: dict[int | None, float] = defaultdict(float)
    for (module, block), error in cells.items():
        worst_by_module[module] = max(worst_by_module[module], error)
        worst_by_block[block] = max(worst_by_block[block], error)

    modules = _choose_modules(worst_by_module)
    blocks = sorted(worst_by_block, key=lambda block: -worst_by_block[block])[:MAX_BLOCKS]
    is_cut = len(modules) < len(worst_by_module) or len(blocks) < len(worst_by_block)
    # What lies outside the blocks comes last, among both the rows and the columns.
    modules.sort(key=lambda module: ((module, None) in cells, module))
    blocks.sort(key=lambda block: (block is None, block))
    low, high = _choose_scale(cells.values())
    return Grid(modules, blocks, cells, low, high, is_cut)


def shorten(text: str, limit: int) -> str:
    """Make a printable label of at most `limit` characters. A long text loses its start."""
    text = escape_unprintable(text)
    if len(text) <= limit:
        return text
    kept = limit - len("...")
    return "..." + text[-kept:]
