"""`uqff diff`, which compares the values of two models and prints tables and a heat map."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.options import (
    add_json_option,
    add_reading_options,
    add_threads_option,
    resolve_source,
)
from uqff.cli.output import format_count, print_json, print_table, say, show_progress

if TYPE_CHECKING:
    from uqff.jobs.diff.result import DiffResult, TensorDiff

_MAX_ROWS = 15  # of a table, unless --tensors is given
_STATUS_WORDS = {
    "equal": "equal",
    "different": "different",
    "shape": "of another shape",
    "only_a": "only in A",
    "only_b": "only in B",
}


def _describe_side(type: str | None, shape: tuple[int, ...] | None) -> str:
    return "missing" if shape is None else f"{type} {list(shape)}"


def _format_incomparable(tensor: "TensorDiff") -> list[str]:
    side_a = _describe_side(tensor.type_a, tensor.shape_a)
    side_b = _describe_side(tensor.type_b, tensor.shape_b)
    return [tensor.name, side_a, side_b]


def _format_compared(tensor: "TensorDiff") -> list[str]:
    return [
        tensor.name,
        str(tensor.type_a),
        str(tensor.type_b),
        f"{tensor.relative_rmse:#.3g}",
        f"{tensor.max_abs_error:#.3g}",
        "-" if tensor.cosine is None else f"{tensor.cosine:.6f}",
        f"{tensor.differing:,}",
        "" if tensor.first_index is None else str(list(tensor.first_index)),
    ]


def _print_first_difference(tensor: "TensorDiff") -> None:
    """Say where in the files a tensor first differs, in the form that `inspect --at` takes."""
    if tensor.first_index is None:
        return
    say(f"The first value that differs in {tensor.name}, at {list(tensor.first_index)}:")
    places = {"A": (tensor.file_a, tensor.offset_a), "B": (tensor.file_b, tensor.offset_b)}
    for side, (file, offset) in places.items():
        if file is not None:
            say(f"  {side}: byte {offset} of {file}")
    say()


def _print_rows(header: list[str], rows: list[list[str]], align: str, list_all: bool) -> None:
    if not rows:
        return
    shown = rows if list_all else rows[:_MAX_ROWS]
    print_table(header, shown, align)
    if len(shown) < len(rows):
        say(f"and {len(rows) - len(shown):,} more; --tensors lists all")
    say()


def _print_tables(tensors: Sequence["TensorDiff"], list_all: bool) -> None:
    """Print the tensors that could not be compared, and then those that were."""
    rows = [_format_incomparable(tensor) for tensor in tensors if tensor.relative_rmse is None]
    _print_rows(["Tensor", "A", "B"], rows, "<<<", list_all)

    listed_statuses = ("different", "equal") if list_all else ("different",)
    rows = [_format_compared(tensor) for tensor in tensors if tensor.status in listed_statuses]
    header = ["Tensor", "A", "B", "Relative RMSE", "Largest error", "Cosine", "Differing", "First"]
    _print_rows(header, rows, "<<<>>>><", list_all)

    if different := [tensor for tensor in tensors if tensor.status == "different"]:
        _print_first_difference(different[0])


def _summarize(result: "DiffResult") -> str:
    counts = Counter[str](tensor.status for tensor in result.tensors)
    tallies = [
        f"{counts[status]:,} {words}" for status, words in _STATUS_WORDS.items() if counts[status]
    ]
    total = format_count(len(result.tensors), "tensor")
    summary = f"{total}: {', '.join(tallies) or 'nothing to compare'}"
    if result.max_error is None:
        return summary
    beyond_count = sum(not tensor.is_within(result.max_error) for tensor in result.tensors)
    how_many = f"{beyond_count:,} not" if beyond_count else "all"
    return f"{summary}; {how_many} within {result.max_error:g}"


def _print_result(result: "DiffResult", list_all: bool) -> None:
    from uqff.jobs.diff.grid import build_grid

    _print_tables(result.tensors, list_all)
    if not result.equal:
        grid = build_grid(result.tensors)
        if grid.blocks != [None]:  # without blocks, a map would only repeat the tables
            from uqff.cli.heatmap import print_heat_map

            print_heat_map(grid)
            say()
    say(_summarize(result))


@click.command("diff", short_help="Compare the values of two models, in any formats.")
@click.argument("a", type=resolve_source)
@click.argument("b", type=resolve_source)
@click.option(
    "--max-error", type=float, metavar="X", help="Accept a relative RMSE up to X in each tensor."
)
@click.option("--plot", metavar="FILE", help="Draw the heat map into a .png, .svg or .pdf file.")
@click.option("--tensors", is_flag=True, help="List every tensor, not just the worst.")
@add_json_option
@add_reading_options
@add_threads_option
def command(a: str, b: str, tensors: bool, as_json: bool, **keywords: Any) -> int:
    """Compare B with A, tensor by tensor under Hugging Face's names, worst first. Errors are
    relative to A.

    The exit status is 1 on any difference. With --max-error it is 1 only for a larger error, a
    missing tensor or another shape.
    """
    from uqff.jobs.diff import diff

    with show_progress("Comparing") as progress:
        result = diff(a, b, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _print_result(result, list_all=tensors)
    return 0 if result.ok else 1
