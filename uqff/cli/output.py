"""Printing lines, tables, JSON and progress bars.

Names and metadata come from files that anyone may have made. So control characters are spelled out
before anything is printed, and text from a file can never act on the terminal.
"""

import contextlib
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from uqff.errors import Finding, escape_unprintable

_MAX_COLUMN_WIDTH = 100  # a longer cell sticks out, and does not widen the other rows


def say(line: object = "", *, err: bool = False) -> None:
    """Print one line to stdout, or with `err` to stderr."""
    try:
        click.echo(escape_unprintable(line), file=sys.stderr if err else sys.stdout)
    except OSError:
        if not err:
            raise
        # Nobody reads stderr any more, as after `2>&1 | head`. That is no reason to stop a job.
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), sys.stderr.fileno())


def format_count(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 file" or "1,024 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_finding(finding: Finding) -> str:
    """Write a finding as one line. Its offset is written as `inspect --at` takes it."""
    place = "" if finding.offset is None else f" (at byte {finding.offset})"
    return f"{finding.severity} [{finding.rule}] {finding}{place}"


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], align: str) -> None:
    """Print a table. Nothing is cut or wrapped, so that the output can be searched for a name.

    Args:
        header: The title of each column, or None for a table without titles.
        rows: The cells of each row.
        align: One character for each column: "<" to align it left, or ">" to align it right.
    """
    table = [
        [escape_unprintable(cell) for cell in row] for row in (header or [""] * len(align), *rows)
    ]
    columns = zip(*table, strict=True)
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in columns]
    cell_formats = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    heading, *lines = ("  ".join(map(format, row, cell_formats)).rstrip() for row in table)
    click.echo("\n".join([click.style(heading, bold=True), *lines] if header else lines))


def _convert_for_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: _convert_for_json(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _convert_for_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_for_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has neither NaN nor infinity
    return value


def print_json(result: Any) -> None:
    """Print one of the library's results, with each dataclass as a JSON object."""
    click.echo(json.dumps(_convert_for_json(result), indent=2))


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Give a job's `progress` callback, which draws a bar, or None if stderr is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        label,
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
    )
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.start()  # not before now, so that the warnings from planning are printed first
        bar.update(task, completed=done, total=total, refresh=True)

    try:
        yield update
    finally:
        bar.stop()
