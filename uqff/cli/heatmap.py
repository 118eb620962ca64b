"""Printing the heat map of a diff in the terminal.

A cell shows its error by the height of a bar, so the map can still be read after a pipe has removed
the colours.
"""

import math
import shutil
from collections.abc import Sequence

import click
from rich.console import Console

from uqff.cli.output import say
from uqff.jobs.diff.grid import Grid, shorten

# Each of the five levels of error has a bar and a colour, which runs from yellow to red.
_UNICODE_BARS = "▁▂▄▆█"
_ASCII_BARS = "_:+*#"
_COLOURS = (229, 221, 214, 202, 160)  # in the 256-colour palette
_LEVEL_COUNT = len(_COLOURS)

_EQUAL_MARK = "="
_INCOMPARABLE_MARK = "X"
_TITLE = "Module, by block"
_MAX_LABEL_WIDTH = 48
_MIN_BLOCKS_IN_LINE = 8
_PIPE_SIZE = (120, 24)  # the columns and lines to assume without a terminal


def _format_bar(level: int, bars: str, width: int) -> str:
    return click.style(bars[level] * width, fg=_COLOURS[level])


def _format_cell(grid: Grid, error: float | None, bars: str, width: int) -> str:
    if error is None:
        return " " * width
    if error == 0:
        return click.style(_EQUAL_MARK.rjust(width), dim=True)
    if error == math.inf:
        return click.style(_INCOMPARABLE_MARK * width, fg="bright_blue", bold=True)
    level = min(int(grid.place_on_scale(error) * _LEVEL_COUNT), _LEVEL_COUNT - 1)
    return _format_bar(level, bars, width)


def _format_legend(grid: Grid, bars: str) -> str:
    keys = [f"{_format_cell(grid, 0, bars, 1)} equal"]
    if any(0 < error < math.inf for error in grid.cells.values()):
        for level in range(_LEVEL_COUNT):
            position = (level + 1) / _LEVEL_COUNT
            largest_error = grid.low ** (1 - position) * grid.high**position
            keys.append(f"{_format_bar(level, bars, 1)} to {largest_error:.2g}")
    keys.append(f"{_format_cell(grid, math.inf, bars, 1)} not comparable")
    return "  ".join(keys)


def _label_block(block: int | None) -> str:
    return "-" if block is None else str(block)


def _print_row(label: str, cells: Sequence[str]) -> None:
    click.echo(" ".join([label, *cells]).rstrip())


def print_heat_map(grid: Grid) -> None:
    """Print the grid and its legend. Blocks that do not fit into one line continue below."""
    bars = _ASCII_BARS if Console().options.ascii_only else _UNICODE_BARS
    labels = [shorten(module, _MAX_LABEL_WIDTH) for module in grid.modules]
    label_width = max(map(len, [_TITLE, *labels])) + 1
    cell_width = max(2, *(len(_label_block(block)) for block in grid.blocks))
    free_columns = shutil.get_terminal_size(_PIPE_SIZE).columns - label_width
    blocks_in_line = max(_MIN_BLOCKS_IN_LINE, free_columns // (cell_width + 1))

    for start in range(0, len(grid.blocks), blocks_in_line):
        blocks = grid.blocks[start : start + blocks_in_line]
        numbers = [_label_block(block).rjust(cell_width) for block in blocks]
        click.secho(" ".join([_TITLE.ljust(label_width), *numbers]), bold=True)
        for module, label in zip(grid.modules, labels, strict=True):
            errors = [grid.cells.get((module, block)) for block in blocks]
            if any(error is not None for error in errors):
                cells = [_format_cell(grid, error, bars, cell_width) for error in errors]
                _print_row(label.ljust(label_width), cells)
        say()
    click.echo(_format_legend(grid, bars))
    if grid.is_cut:
        say("Only the worst modules and blocks are shown.")
