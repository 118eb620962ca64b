"""`uqff edit`, which changes the metadata of one file."""

from typing import TYPE_CHECKING

import click

from uqff.cli.options import (
    add_json_option,
)
from uqff.cli.output import print_json, say, show_progress
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.edit import EditResult


def _warn_if_hub_refuses(file: str, result: "EditResult") -> None:
    is_safetensors = file.lower().endswith(".safetensors")
    if is_safetensors and result.metadata and "format" not in result.metadata:
        problem = "huggingface_hub refuses metadata without the key format"
        say(f"warning: {problem}; add --set format=pt", err=True)


def _describe_result(file: str, result: "EditResult") -> str:
    if not result.changed:
        return f"{file} has this metadata already."
    if not result.spare_nbytes:
        return f"Changed {file}."
    spare = format_size(result.spare_nbytes)
    if result.in_place:
        return f"Changed {file} in place; its header has {spare} to spare."
    return (
        f"{file} was rewritten, as its header had no room or it had hard links; "
        f"it now has {spare} to spare."
    )


@click.command("edit", short_help="Change the metadata of a file, or a model's chat template.")
@click.argument("file")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Add or change a key. May be repeated.",
)
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. May be repeated.")
@click.option(
    "--chat-template", metavar="FILE", help="Take the chat template from this Jinja file."
)
@add_json_option
def command(
    file: str,
    settings: tuple[str, ...],
    unset: tuple[str, ...],
    chat_template: str | None,
    as_json: bool,
) -> None:
    """Change the metadata of one safetensors, UQFF or GGUF file, or a model's chat template.

    The header is changed in place if it has room. Otherwise the file is rewritten, with room for
    later edits. A GGUF is always rewritten. Its values get the type that llama.cpp expects, or the
    one that stands before them, as in my.key=u32:7.
    """
    if not settings and not unset and chat_template is None:
        raise click.UsageError(
            "give --set, --unset or --chat-template; `uqff inspect` shows the metadata"
        )
    from uqff.jobs.edit import edit

    with show_progress("Rewriting") as progress:
        result = edit(
            file, set=settings, unset=unset, chat_template=chat_template, progress=progress
        )
    _warn_if_hub_refuses(file, result)
    if as_json:
        print_json(result)
    else:
        say(_describe_result(file, result))
