"""uqff edit"""

import click

from uqff.cli import options
from uqff.cli.output import print_json, progress_bar, say, size


@click.command("edit", short_help="Change the metadata of a safetensors or UQFF file.")
@click.argument("file")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Add or change a key. May be repeated.",
)
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. May be repeated.")
@options.as_json
def command(file: str, settings: tuple[str, ...], unset: tuple[str, ...], as_json: bool) -> None:
    """Change the metadata of one safetensors or UQFF file.

    The header is changed in place if it has room. Otherwise the file is rewritten, with room for later edits.
    """
    if not settings and not unset:
        raise click.UsageError("give --set or --unset; `uqff inspect` shows the metadata")
    from uqff.jobs.edit import edit

    with progress_bar("Rewriting") as progress:
        result = edit(file, set=settings, unset=unset, progress=progress)
    if (
        result.metadata
        and "format" not in result.metadata
        and file.lower().endswith(".safetensors")
    ):
        say(
            "warning: huggingface_hub refuses metadata without the key format; add --set format=pt",
            err=True,
        )
    if as_json:
        print_json(result)
    elif not result.changed:
        say(f"{file} has this metadata already.")
    elif result.in_place:
        say(f"Changed {file} in place; its header has {size(result.spare_nbytes)} to spare.")
    else:
        say(
            f"The header had no room, so {file} was rewritten; it now has {size(result.spare_nbytes)} to spare."
        )
