"""Drawing the heat map of a diff. This needs the extra `plot`."""

import math
from typing import Any

import numpy as np

from uqff.jobs.diff.grid import Grid, build_grid, shorten
from uqff.jobs.diff.result import DiffResult
from uqff.jobs.pictures import import_matplotlib

_EQUAL_COLOUR = "#d9d9d9"
_INCOMPARABLE_COLOUR = "#1f6fd6"
_CELL_INCHES = 0.3
_MAX_LABELLED_COLUMNS = 80  # above this, only some columns get a number, and cells get no border


def _choose_colour(grid: Grid, error: float, palette: Any) -> Any:
    if not error:
        return _EQUAL_COLOUR
    if error == math.inf:
        return _INCOMPARABLE_COLOUR
    return palette(grid.place_on_scale(error))


def _colour_cells(grid: Grid, palette: Any) -> Any:
    """Return an RGBA image with a pixel for each cell. It has one white pixel for an empty grid."""
    to_rgba = import_matplotlib("colors").to_rgba
    pixels = np.ones((max(len(grid.modules), 1), max(len(grid.blocks), 1), 4))
    for row, module in enumerate(grid.modules):
        for column, block in enumerate(grid.blocks):
            error = grid.cells.get((module, block))
            if error is not None:
                pixels[row, column] = to_rgba(_choose_colour(grid, error, palette))
    return pixels


def _label_axes(axes: Any, grid: Grid, result: DiffResult) -> None:
    block_labels = ["none" if block is None else str(block) for block in grid.blocks]
    column_centres = np.arange(len(block_labels)) + 0.5
    # Counting from the right keeps the label of the last column.
    step = -max(math.ceil(len(block_labels) / _MAX_LABELLED_COLUMNS), 1)
    axes.set_xticks(column_centres[::step], block_labels[::step])

    row_centres = np.arange(len(grid.modules)) + 0.5
    axes.set_yticks(row_centres, [shorten(module, 60) for module in grid.modules])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("block (the worst modules and blocks only)" if grid.is_cut else "block")
    title = f"A: {shorten(result.a, 70)}\nB: {shorten(result.b, 70)}"
    axes.set_title(title, loc="left", fontsize=9)


def _add_colour_bar(figure: Any, grid: Grid, palette: Any) -> None:
    norm = import_matplotlib("colors").LogNorm(grid.low, grid.high)
    scale = import_matplotlib("cm").ScalarMappable(norm, palette)
    # Positions are fractions of the figure. Dividing by its width keeps them fixed in inches.
    width = figure.get_figwidth()
    bar = figure.colorbar(scale, cax=figure.add_axes((1 + 0.2 / width, 0, 0.18 / width, 1)))
    bar.set_label("relative RMSE of B against A")
    ticks = np.geomspace(grid.low, grid.high, 5)
    bar.set_ticks(ticks, labels=[f"{tick:.2g}" for tick in ticks])
    bar.ax.yaxis.set_minor_locator(import_matplotlib("ticker").NullLocator())


def _add_legend(figure: Any, axes: Any) -> None:
    make_patch = import_matplotlib("patches").Patch
    patches = [
        make_patch(color=_EQUAL_COLOUR, label="equal"),
        make_patch(color=_INCOMPARABLE_COLOUR, label="missing, another shape, or no finite error"),
    ]
    below_axes = (0, -0.4 / figure.get_figheight())
    axes.legend(
        handles=patches, loc="upper left", bbox_to_anchor=below_axes, ncols=2, frameon=False
    )


def build_figure(result: DiffResult) -> Any:
    """Return the figure with the heat map."""
    grid = build_grid(result.tensors)
    palette = import_matplotlib("cm").YlOrRd
    pixels = _colour_cells(grid, palette)
    rows, columns, _ = pixels.shape
    width = min(max(columns * _CELL_INCHES, 3), 24)
    height = max(rows * _CELL_INCHES, 2)
    figure = import_matplotlib("figure").Figure((width, height), dpi=120)

    # The cells fill the whole figure. Saving enlarges it to take in the labels around them.
    axes = figure.add_axes((0, 0, 1, 1))
    border_width = 1 if columns <= _MAX_LABELLED_COLUMNS else 0
    axes.pcolormesh(pixels, edgecolors="white", linewidth=border_width)
    axes.invert_yaxis()
    _label_axes(axes, grid, result)
    _add_colour_bar(figure, grid, palette)
    _add_legend(figure, axes)
    return figure
