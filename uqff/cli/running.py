"""What the commands that run a model share: their options, and the display of their progress."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

import click

from uqff.cli.options import Function, add_options
from uqff.cli.output import say

_SECONDS_BETWEEN_LINES = 30
_SECONDS_IN_A_DAY = 24 * 60 * 60


def add_text_options(default_tokens: str) -> Callable[[Function], Function]:
    """Return a decorator that adds the options which say what a model is run on, and where."""
    options = [
        click.option(
            "--text",
            multiple=True,
            metavar="FILE",
            help="A UTF-8 text file. May be repeated.  [default: a built-in text]",
        ),
        click.option(
            "--tokens",
            type=int,
            metavar="N",
            help=f"How many tokens to run.  [default: {default_tokens}]",
        ),
        click.option(
            "--context", type=int, metavar="N", help="The tokens in a window.  [default: 512]"
        ),
        click.option(
            "--device", metavar="DEVICE", help="A torch device, such as cuda.  [default: cpu]"
        ),
    ]
    return lambda function: add_options(function, *options)


class _Lines:
    """Reports progress in a line now and then, which suits a log file."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._start: float | None = None
        self._next_line = float(_SECONDS_BETWEEN_LINES)

    def __call__(self, done: int, total: int) -> None:
        if self._start is None:
            self._start = time.monotonic()
        seconds = time.monotonic() - self._start
        if seconds >= self._next_line and 0 < done < total:
            left = datetime.timedelta(seconds=round(seconds * (total - done) / done))
            say(f"{self._label}: {done:,} of {total:,} tokens, about {left} left", err=True)
            self._next_line = seconds + _SECONDS_BETWEEN_LINES


@contextlib.contextmanager
def show_token_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Give a `progress` callback that shows the tokens and the time left, as a bar or in lines."""
    if not sys.stderr.isatty():
        yield _Lines(label)
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        label,
        progress.BarColumn(),
        "{task.completed:,} of {task.total:,} tokens",
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=_SECONDS_IN_A_DAY,  # one block of a large model can take minutes
    )
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # not before now, so that earlier warnings are printed first

    try:
        yield update
    finally:
        bar.stop()
