"""uqff diff"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from uqff.cli import options
from uqff.cli.output import count, print_json, progress_bar, say, table

if TYPE_CHECKING:
    from uqff.jobs.diff.result import DiffResult, TensorDiff

_ROWS = 15
_STATUSES = {
    "equal": "equal",
    "different": "different",
    "shape": "of another shape",
    "only_a": "only in A",
    "only_b": "only in B",
}


def _stored(row: "TensorDiff") -> list[str]:
    sides = ((row.type_a, row.shape_a), (row.type_b, row.shape_b))
    return ["missing" if shape is None else f"{type} {list(shape)}" for type, shape in sides]


def _measured(row: "TensorDiff") -> list[str]:
    cosine = "-" if row.cosine is None else f"{row.cosine:.6f}"
    return [
        f"{row.type_a}",
        f"{row.type_b}",
        f"{row.relative_rmse:#.3g}",
        f"{row.max_abs_error:#.3g}",
        cosine,
    ]


def _list(header: list[str], rows: list[list[str]], align: str, everything: bool) -> None:
    if rows:
        table(header, rows if everything else rows[:_ROWS], align)
        if len(rows) > _ROWS and not everything:
            say(f"and {len(rows) - _ROWS:,} more; --tensors lists all")
        say()


def _show(result: "DiffResult", everything: bool) -> None:
    from uqff.cli.heatmap import show_heat_map
    from uqff.jobs.diff.grid import build_grid

    unpaired = [[row.name, *_stored(row)] for row in result.tensors if row.relative_rmse is None]
    _list(["Tensor", "A", "B"], unpaired, "<<<", everything)
    listed = ("different", "equal") if everything else ("different",)
    rows = [[row.name, *_measured(row)] for row in result.tensors if row.status in listed]
    _list(
        ["Tensor", "A", "B", "Relative RMSE", "Largest error", "Cosine"], rows, "<<<>>>", everything
    )
    if not result.equal and (grid := build_grid(result.tensors)).blocks != [None]:
        show_heat_map(grid)
        say()
    counts = Counter[str](row.status for row in result.tensors)
    parts = [f"{counts[status]:,} {text}" for status, text in _STATUSES.items() if counts[status]]
    line = f"{count(len(result.tensors), 'tensor')}: {', '.join(parts) or 'nothing to compare'}"
    if result.max_error is not None:
        beyond = sum(not row.is_within(result.max_error) for row in result.tensors)
        line += f"; {f'{beyond:,} not' if beyond else 'all'} within {result.max_error:g}"
    say(line)


@click.command("diff", short_help="Compare the values of two models, in any formats.")
@click.argument("a", type=options.source)
@click.argument("b", type=options.source)
@click.option(
    "--max-error", type=float, metavar="X", help="Accept a relative RMSE up to X in each tensor."
)
@click.option("--plot", metavar="FILE", help="Draw the heat map into a .png, .svg or .pdf file.")
@click.option("--tensors", is_flag=True, help="List every tensor, not just the worst.")
@options.as_json
@options.reading
@options.threads
def command(a: str, b: str, tensors: bool, as_json: bool, **keywords: Any) -> int:
    """Compare B with A, tensor by tensor under Hugging Face's names, worst first. Errors are relative to A.

    The exit status is 1 on any difference. With --max-error it is 1 only for a larger error, a missing tensor or
    another shape.
    """
    from uqff.jobs.diff import diff

    with progress_bar("Comparing") as progress:
        result = diff(a, b, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _show(result, tensors)
    return int(not result.ok)
