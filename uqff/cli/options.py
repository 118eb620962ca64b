"""The options that several commands share, as decorators.

Each option has the name of the library's keyword, so that a command can pass its value straight on.
"""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from uqff.cli.output import say
from uqff.spelling import expand_home, normalize_format_name

Function = TypeVar("Function", bound=Callable[..., Any])

_HUB_NAME = re.compile(r"(?P<org>\w[\w.-]*)/(?P<name>\w[\w.-]*)(@\S+)?", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".uqff", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt")


def resolve_source(text: str) -> str:
    """Turn `org/name` into a URL on the Hugging Face Hub, unless it could be a local path.

    Any other path or URL is returned as it is. Commands use this as the type of an argument.
    """
    match = _HUB_NAME.fullmatch(text)
    if match is None:
        return text
    org = match["org"]
    if os.path.lexists(org) or match["name"].lower().endswith(_FILE_SUFFIXES):
        return text
    notice = f"There is no folder {org}, so {text} is taken for a model on the Hugging Face Hub."
    say(notice, err=True)
    return f"hf://{text}"


class FormatChoice(click.Choice[str]):
    """The type of an option that names a format. It takes the spellings that the library takes."""

    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return normalize_format_name(choice)


class LocalPath(click.Path):
    """The type of an option that takes a local path, in which `~` is the home folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_home(value), param, ctx)


def _parse_output(context: click.Context, parameter: click.Parameter, value: str) -> str:
    """Expand `~`, and keep an unset shell variable from meaning the current folder."""
    if not value:
        raise click.BadParameter("it is empty")
    return expand_home(value)


def _parse_adapters(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, float], ...]:
    if not values:
        return ()
    from uqff.jobs.source import split_weight

    pairs = map(split_weight, values)
    return tuple((resolve_source(location), weight) for location, weight in pairs)


def add_output_option(help: str) -> Callable[[Function], Function]:
    """Return a decorator that adds `-o`, with this help text."""
    return click.option(
        "-o", "--output", required=True, metavar="OUT", callback=_parse_output, help=help
    )


add_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
add_force_option = click.option("--force", is_flag=True, help="Replace files that exist.")
add_threads_option = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="Threads to use.  [default: all cores]"
)
add_lora_option = click.option(
    "--lora",
    multiple=True,
    metavar="ADAPTER[:WEIGHT]",
    callback=_parse_adapters,
    help="Merge this PEFT adapter into the source. May be repeated.",
)
add_shard_size_option = click.option(
    "--max-shard-size", metavar="SIZE", help="Start a new shard above this size, such as 5GB."
)


def add_options(function: Function, *decorators: Callable[[Function], Function]) -> Function:
    """Apply decorators as if they stood above the function in this order."""
    for decorate in reversed(decorators):
        function = decorate(function)
    return function


def add_reading_options(function: Function) -> Function:
    """Add the options of every command that opens a model."""
    return add_options(
        function,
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
    )


def add_writing_options(function: Function) -> Function:
    """Add the options that `quantize` and `convert` share."""
    return add_options(
        function,
        click.option(
            "--name", metavar="NAME", help="What to call the GGUF files, or the UQFF variant."
        ),
        add_lora_option,
        click.option(
            "--set",
            multiple=True,
            metavar="KEY=VALUE",
            help="Add or change a key of the metadata. May be repeated.",
        ),
        click.option("--card", is_flag=True, help="Also write a README.md for the model's page."),
        click.option(
            "--dry-run",
            is_flag=True,
            help="Show what would be written, with exact sizes, and write nothing.",
        ),
        click.option(
            "--strict",
            is_flag=True,
            help="Write nothing if the output would not run, or would be wrong.",
        ),
        add_force_option,
        add_shard_size_option,
        add_threads_option,
        click.option(
            "--ray",
            metavar="ADDRESS",
            help="Run on this existing Ray cluster, over shared storage.",
        ),
    )
