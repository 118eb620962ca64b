"""The errors of a diff as a grid of module by block, which the terminal and the picture both show."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from uqff.errors import escape_unprintable
from uqff.jobs.diff.result import TensorDiff

MAX_MODULES, MAX_BLOCKS, _FEW_MODULES = 60, 256, 24
# From one end of the scale to the other. Errors that are alike must look it, and one tiny error must not flatten all.
_LEAST_SPAN, _MOST_SPAN = 4, 100
_BLOCK = re.compile(r"(?:^|\.)([0-9]{1,9})\.")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]+(?=\.)")


@dataclass(frozen=True, slots=True)
class Grid:
    """A cell is a relative RMSE, and infinite where there is none to give. Of experts it is the worst."""

    modules: list[str]
    blocks: list[int | None]  # None stands for the tensors outside the blocks
    cells: dict[tuple[str, int | None], float]
    low: float  # the ends of the scale, which is logarithmic
    high: float
    is_cut: bool  # whether only the worst modules or blocks are in it

    def position(self, error: float) -> float:
        """Where a positive error lies on the scale, from 0 to 1."""
        return min(
            1.0,
            max(
                0.0,
                (math.log(error) - math.log(self.low)) / (math.log(self.high) - math.log(self.low)),
            ),
        )


def _split(name: str) -> tuple[str, int | None, str]:
    """What comes before a tensor's block number, that number, and the module."""
    name = _EXPERT.sub("*", name).removesuffix(".weight")
    match = _BLOCK.search(name + ".")
    return (
        (name[: match.start(1)], int(match[1]), name[match.end() :]) if match else ("", None, name)
    )


def build_grid(tensors: Iterable[TensorDiff]) -> Grid:
    placed = [
        (_split(row.name), math.inf if row.relative_rmse is None else row.relative_rmse)
        for row in tensors
    ]
    # Only a model with several towers needs to say which one a module is in.
    towers = sorted({tower for (tower, block, _), _ in placed if block is not None})
    words = zip(*(tower.split(".") for tower in towers), strict=False)
    shared = sum(
        len(word[0]) + 1 for word in itertools.takewhile(lambda word: len(set(word)) == 1, words)
    )
    cells: dict[tuple[str, int | None], float] = defaultdict(float)
    by_module: dict[str, float] = defaultdict(float)
    by_block: dict[int | None, float] = defaultdict(float)
    for (tower, block, module), error in placed:
        module = (tower[shared:] + module) or "weight"
        cells[module, block] = max(cells[module, block], error)
        by_module[module], by_block[block] = (
            max(by_module[module], error),
            max(by_block[block], error),
        )
    modules = sorted(by_module, key=lambda module: -by_module[module])[:MAX_MODULES]
    if len(modules) > _FEW_MODULES:  # then rows without any difference would bury those with one
        modules = [module for module in modules if by_module[module]] or modules[:_FEW_MODULES]
    blocks = sorted(by_block, key=lambda block: -by_block[block])[:MAX_BLOCKS]
    errors = [error for error in cells.values() if 0 < error < math.inf] or [1.0]
    low, high = max(min(errors), max(errors) / _MOST_SPAN), max(errors)
    margin = math.sqrt(max(1, _LEAST_SPAN * low / high))
    return Grid(
        sorted(modules, key=lambda module: ((module, None) in cells, module)),
        sorted(blocks, key=lambda block: (block is None, block)),
        dict(cells),
        low / margin,
        high * margin,
        len(modules) < len(by_module) or len(blocks) < len(by_block),
    )


def shorten(text: str, limit: int) -> str:
    text = escape_unprintable(text)
    return text if len(text) <= limit else f"...{text[3 - limit :]}"
