"""The heat map of a diff as a picture."""

import errno
import io
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from uqff import extras
from uqff.errors import ArgumentError
from uqff.jobs.diff.grid import Grid, build_grid, shorten
from uqff.jobs.diff.result import DiffResult
from uqff.storage import disk

# What each format would otherwise stamp with the time, so that the same diff gives the same bytes.
_METADATA = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
# Names come from files, and are never read as markup.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "uqff", "font.size": 9}
_EQUAL, _BROKEN = "#d9d9d9", "#1f6fd6"
_CELL_INCHES = 0.3


def _matplotlib(module: str) -> Any:
    return extras.require(f"matplotlib.{module}", "plot", "drawing a picture")


def check_drawable(path: str | os.PathLike[str]) -> None:
    """Fail before the comparison, and not after it."""
    if Path(path).suffix.lower() not in _METADATA:
        raise ArgumentError(
            f"a picture's name ends in {', '.join(_METADATA)}, and {Path(path).name!r} does not"
        )
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(Path(path).parent))
    _matplotlib("figure")


def _figure(result: DiffResult, grid: Grid) -> Any:
    colors, ticker = _matplotlib("colors"), _matplotlib("ticker")
    palette = _matplotlib("cm").YlOrRd
    rows, columns = max(len(grid.modules), 1), max(len(grid.blocks), 1)
    pixels = np.ones((rows, columns, 4))
    for (row, column), _ in np.ndenumerate(pixels[: len(grid.modules), : len(grid.blocks), 0]):
        if (error := grid.cells.get((grid.modules[row], grid.blocks[column]))) is not None:
            color = (
                _EQUAL
                if not error
                else _BROKEN
                if error == math.inf
                else palette(grid.position(error))
            )
            pixels[row, column] = colors.to_rgba(color)

    width, height = min(max(columns * _CELL_INCHES, 3), 24), max(rows * _CELL_INCHES, 2)
    figure = _matplotlib("figure").Figure((width, height), dpi=120)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.pcolormesh(pixels, edgecolors="white", linewidth=1 if columns <= 80 else 0)
    axes.invert_yaxis()
    stride = -(-columns // 80)
    numbers = ["none" if block is None else str(block) for block in grid.blocks]
    axes.set_xticks(np.arange(len(numbers))[::-stride] + 0.5, numbers[::-stride])
    axes.set_yticks(
        np.arange(len(grid.modules)) + 0.5, [shorten(module, 60) for module in grid.modules]
    )
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("block" + " (the worst modules and blocks only)" * grid.is_cut)
    axes.set_title(
        f"A: {shorten(result.a, 70)}\nB: {shorten(result.b, 70)}", loc="left", fontsize=9
    )

    scale = _matplotlib("cm").ScalarMappable(colors.LogNorm(grid.low, grid.high), palette)
    bar = figure.colorbar(scale, cax=figure.add_axes((1 + 0.2 / width, 0, 0.18 / width, 1)))
    bar.set_label("relative RMSE of B against A")
    ticks = np.geomspace(grid.low, grid.high, 5)
    bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    bar.ax.yaxis.set_minor_locator(ticker.NullLocator())
    keys = {"equal": _EQUAL, "missing, another shape, or no finite error": _BROKEN}
    patches = [
        _matplotlib("patches").Patch(color=color, label=label) for label, color in keys.items()
    ]
    axes.legend(
        handles=patches, loc="upper left", bbox_to_anchor=(0, -0.4 / height), ncols=2, frameon=False
    )
    return figure


def draw(result: DiffResult, path: str | os.PathLike[str]) -> None:
    suffix, content = Path(path).suffix.lower(), io.BytesIO()
    with _matplotlib("style").context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a character is drawn as a box
        figure = _figure(result, build_grid(result.tensors))
        figure.savefig(content, format=suffix[1:], bbox_inches="tight", metadata=_METADATA[suffix])
    disk.write_file(Path(path), content.getvalue())
