"""The heat map of a diff in the terminal. Its glyphs say all, so it survives a pipe; colour only helps."""

import math
import shutil
import sys

import click

from uqff.cli.output import say
from uqff.jobs.diff.grid import Grid, shorten

_COLOURS = (229, 221, 214, 202, 160)  # yellow to red, of the 256
_BARS, _ASCII_BARS = "▁▂▄▆█", "_:+*#"
_EQUAL, _BROKEN = "=", "X"
_LABEL_WIDTH = 48


def _bars() -> str:
    try:
        _BARS.encode(sys.stdout.encoding or "ascii")
    except UnicodeError:
        return _ASCII_BARS
    return _BARS


def _cell(grid: Grid, error: float | None, bars: str, width: int) -> str:
    if error is None:
        return " " * width
    if not error:
        return click.style(_EQUAL.rjust(width), dim=True)
    if error == math.inf:
        return click.style(_BROKEN * width, fg="bright_blue", bold=True)
    level = min(int(grid.position(error) * len(bars)), len(bars) - 1)
    return click.style(bars[level] * width, fg=_COLOURS[level])


def _legend(grid: Grid, bars: str) -> str:
    keys = [f"{_cell(grid, 0, bars, 1)} equal"]
    for level in (
        range(len(bars)) if any(0 < error < math.inf for error in grid.cells.values()) else ()
    ):
        middle, top = (
            grid.low ** (1 - at) * grid.high**at
            for at in ((level + d) / len(bars) for d in (0.5, 1))
        )
        keys.append(f"{_cell(grid, middle, bars, 1)} to {top:.2g}")
    return "  ".join([*keys, f"{_cell(grid, math.inf, bars, 1)} not comparable"])


def show_heat_map(grid: Grid) -> None:
    bars, labels = _bars(), [shorten(module, _LABEL_WIDTH) for module in grid.modules]
    numbers = ["-" if block is None else str(block) for block in grid.blocks]
    title = "Module, by block"
    margin, width = max(map(len, [title, *labels])) + 1, max(2, *map(len, numbers))
    band = max(8, (shutil.get_terminal_size((120, 24)).columns - margin) // (width + 1))
    for start in range(0, len(numbers), band):
        blocks = grid.blocks[start : start + band]
        heading = "".join(f" {number:>{width}}" for number in numbers[start : start + band])
        click.secho(f"{title:<{margin}}{heading}", bold=True)
        for module, label in zip(grid.modules, labels, strict=True):
            errors = [grid.cells.get((module, block)) for block in blocks]
            if any(error is not None for error in errors):
                click.echo(
                    " ".join(
                        [f"{label:<{margin}}", *(_cell(grid, e, bars, width) for e in errors)]
                    ).rstrip()
                )
        say()
    click.echo(_legend(grid, bars))
    if grid.is_cut:
        say("Only the worst modules and blocks are shown.")
