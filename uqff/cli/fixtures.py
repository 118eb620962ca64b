"""uqff fixtures"""

from pathlib import Path
from typing import Any

import click

from uqff.cli import options
from uqff.cli.output import count, print_json, progress_bar, say, size
from uqff.cli.written import written

_SIZE = click.IntRange(1)


@click.group(
    "fixtures", short_help="Make files for tests: a seeded model, or the conformance cases."
)
def command() -> None:
    """Make files for tests. The same options always give the same bytes."""


@command.command("model", short_help="Write a model with seeded random weights.")
@options.output("A folder.")
@click.option(
    "-a",
    "--architecture",
    metavar="NAME",
    help="A model_type, such as qwen3_moe.  [default: llama]",
)
@click.option(
    "--format",
    type=click.Choice(["safetensors", "sharded", "dcp", "uqff-0", "uqff"]),
    help="How the weights are stored.  [default: safetensors]",
)
@click.option(
    "-t", "--type", metavar="TYPE", help="The weights' type.  [default: q8_0 for UQFF, else bf16]"
)
@click.option("--seed", type=int, metavar="N", help="[default: 0]")
@click.option("--hidden-size", type=_SIZE, metavar="N", help="[default: 256]")
@click.option(
    "--intermediate-size", type=_SIZE, metavar="N", help="[default: twice the hidden size]"
)
@click.option("--layers", type=_SIZE, metavar="N", help="Transformer blocks.  [default: 2]")
@click.option("--vocab-size", type=_SIZE, metavar="N", help="[default: 288]")
@click.option("--heads", type=_SIZE, metavar="N", help="Attention heads.  [default: 4]")
@click.option(
    "--kv-heads", type=_SIZE, metavar="N", help="Key-value heads.  [default: half as many]"
)
@click.option(
    "--experts", type=_SIZE, metavar="N", help="In each block that has any.  [default: 4]"
)
@click.option(
    "--max-shard-size", metavar="SIZE", help="Start a new shard above this size, such as 5GB."
)
@click.option("--threads", type=_SIZE, metavar="N", help="Threads to use.  [default: all cores]")
@click.option("--force", is_flag=True, help="Replace files that exist.")
@options.as_json
def model(as_json: bool, **keywords: Any) -> None:
    """Write a model with seeded random weights, with its config and tokenizer. By default it is tiny."""
    from uqff.testing.model import make_model

    with progress_bar("Generating") as progress:
        result = make_model(
            progress=progress,
            **{key: value for key, value in keywords.items() if value is not None},
        )
    if as_json:
        print_json(result)
    else:
        what = f"{result.architecture} with {result.parameters:,} parameters in {result.type}"
        say(f"{written(result.files, result.output, dry_run=False)}: {what}.")


@command.command("cases", short_help="Write the conformance cases.")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="A folder.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Replace cases that differ, and remove those that the suite no longer has.",
)
def cases(output: Path, force: bool) -> None:
    """Write the conformance cases: a folder for each, with its input files and its expected result in case.json."""
    from uqff.conformance.suite import write_suite

    files = write_suite(output, force=force)
    total = sum(name.endswith("/case.json") for name in files)
    say(f"Wrote {count(total, 'case')}, {size(sum(map(len, files.values())))}, to {output}.")
