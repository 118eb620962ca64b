"""The options that several commands share. Their names are the library's keywords."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from uqff.cli.output import say

F = TypeVar("F", bound=Callable[..., Any])

_HUB_NAME = re.compile(r"(?P<org>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@\S+)?", re.A)
_FILE_SUFFIXES = (".safetensors", ".uqff", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt")


def source(text: str) -> str:
    """A model's path or URL, or org/name on the Hub where that can be no path."""
    match = _HUB_NAME.fullmatch(text)
    if (
        match is None
        or os.path.lexists(match["org"])
        or match["name"].lower().endswith(_FILE_SUFFIXES)
    ):
        return text
    say(
        f"There is no folder {match['org']}, so {text} is taken for a model on the Hugging Face Hub.",
        err=True,
    )
    return f"hf://{text}"


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def output(help: str) -> Callable[[F], F]:
    def named(context: click.Context, parameter: click.Parameter, value: str) -> str:
        if not value:  # as from an unset variable, which must not mean the current folder
            raise click.BadParameter("it is empty")
        return value

    return click.option("-o", "--output", required=True, metavar="OUT", callback=named, help=help)


def as_json(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(
        function
    )


def threads(function: F) -> F:
    text = "Threads to use.  [default: all cores]"
    return click.option("--threads", type=click.IntRange(1), metavar="N", help=text)(function)


def reading(function: F) -> F:
    return _all(
        click.option(
            "--variant",
            metavar="NAME",
            help="Which model to take from a folder that holds several.",
        ),
        click.option(
            "--allow-newer", is_flag=True, help="Try a UQFF 1.x file that is newer than 1.2."
        ),
        click.option(
            "--world-size",
            type=click.IntRange(1),
            metavar="N",
            help="How many ranks wrote a distributed checkpoint.",
        ),
    )(function)


def writing(function: F) -> F:
    return _all(
        click.option(
            "--dry-run",
            is_flag=True,
            help="Show what would be written, with exact sizes, and write nothing.",
        ),
        click.option("--force", is_flag=True, help="Replace files that exist."),
        click.option(
            "--max-shard-size",
            metavar="SIZE",
            help="Start a new shard above this size, such as 5GB.",
        ),
        threads,
        click.option(
            "--ray",
            metavar="ADDRESS",
            help="Run on this existing Ray cluster, over shared storage.",
        ),
    )(function)
