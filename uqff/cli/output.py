"""Printing. Everything goes through `shown`, so that text from a file can never act on the terminal."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

from uqff.errors import escape_unprintable


def say(line: object = "", *, err: bool = False) -> None:
    click.echo(escape_unprintable(line), file=sys.stderr if err else sys.stdout)


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes:.0f} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> None:
    """Print columns, each aligned by its "<" or ">". Nothing is cut or wrapped, so that names can be searched."""
    lines = [[escape_unprintable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 100) for column in zip(*lines, strict=True)]
    texts = [
        "  ".join(f"{c:{side}{w}}" for c, side, w in zip(line, align, widths, strict=True)).rstrip()
        for line in lines
    ]
    click.echo("\n".join([click.style(texts[0], bold=True), *texts[1:]]))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return (
        None if isinstance(value, float) and not math.isfinite(value) else value
    )  # JSON has no NaN


def print_json(result: Any) -> None:
    click.echo(json.dumps(_plain(result), indent=2))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A progress callback that draws a bar on a terminal, or None elsewhere."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        label, *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    )
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.start()  # only now, so that the warnings of planning come first
        bar.update(task, completed=done, total=total, refresh=True)

    try:
        yield update
    finally:
        bar.stop()
