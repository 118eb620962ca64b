"""`uqff fixtures`, whose subcommands write a random model, a fault or the conformance cases."""

from pathlib import Path
from typing import Any

import click

from uqff.cli.options import (
    FormatChoice,
    add_force_option,
    add_json_option,
    add_output_option,
    add_shard_size_option,
    add_threads_option,
    resolve_source,
)
from uqff.cli.output import format_count, print_json, print_table, say, show_progress
from uqff.cli.written import describe_written
from uqff.spelling import format_size, make_path

_POSITIVE = click.IntRange(1)


@click.group(
    "fixtures", short_help="Make files for tests: seeded models, faults and conformance cases."
)
def command() -> None:
    """Make files for tests. The same options always give the same bytes."""


@command.command("model", short_help="Write a model with seeded random weights.")
@add_output_option("A folder. For GGUF it may be a .gguf file.")
@click.option(
    "-a",
    "--architecture",
    metavar="NAME",
    help="A model_type, such as qwen3_moe.  [default: llama]",
)
@click.option(
    "--like",
    type=resolve_source,
    metavar="CONFIG",
    help="Make a tiny twin of a real model: its config.json, its folder, or org/name on the Hub.",
)
@click.option(
    "--format",
    type=FormatChoice(["safetensors", "sharded", "dcp", "uqff-0", "uqff", "gguf"]),
    help="How the weights are stored.  [default: safetensors]",
)
@click.option(
    "-t", "--type", metavar="TYPE", help="The weights' type.  [default: q8_0 for UQFF, else bf16]"
)
@click.option("--seed", type=int, metavar="N", help="[default: 0]")
@click.option("--hidden-size", type=_POSITIVE, metavar="N", help="[default: 256]")
@click.option(
    "--intermediate-size", type=_POSITIVE, metavar="N", help="[default: twice the hidden size]"
)
@click.option(
    "--layers",
    type=_POSITIVE,
    metavar="N",
    help="Transformer blocks.  [default: 2, or one of each kind]",
)
@click.option("--vocab-size", type=_POSITIVE, metavar="N", help="[default: 288]")
@click.option("--heads", type=_POSITIVE, metavar="N", help="Attention heads.  [default: 4]")
@click.option(
    "--kv-heads", type=_POSITIVE, metavar="N", help="Key-value heads.  [default: half as many]"
)
@click.option(
    "--experts", type=_POSITIVE, metavar="N", help="In each block that has any.  [default: 4]"
)
@click.option("--misalign", is_flag=True, help="Start the payloads at odd bytes. Not for GGUF.")
@click.option("--big-endian", is_flag=True, help="Write a GGUF for big-endian machines.")
@click.option(
    "--fault", metavar="NAME", help="Give it one of the faults of `uqff fixtures faults`."
)
@add_shard_size_option
@add_threads_option
@add_force_option
@add_json_option
def write_model(as_json: bool, **keywords: Any) -> None:
    """Write a model with seeded random weights, with its config and tokenizer. By default it is
    tiny.
    """
    from uqff.testing.model import make_model

    # An option that was not given is left out, so that the library's default applies.
    given = {key: value for key, value in keywords.items() if value is not None}
    with show_progress("Generating") as progress:
        result = make_model(progress=progress, **given)
    if as_json:
        print_json(result)
    else:
        written = describe_written(result.files, result.output, dry_run=False)
        model = f"{result.architecture} with {result.parameters:,} parameters in {result.type}"
        fault = f", and the fault {result.fault}" if result.fault else ""
        say(f"{written}: {model}{fault}.")


@command.command("faults", short_help="List the faults that a model can be given.")
def list_faults() -> None:
    """List the faults, each with the rule that verify reports for it and the formats it is for."""
    from uqff.testing.faults import FAULTS
    from uqff.testing.faults.fault import name_formats

    rows = [
        [fault.name, fault.rule, name_formats(fault.formats), fault.description]
        for fault in FAULTS.values()
    ]
    print_table(["Fault", "Rule", "Formats", "What it does"], rows, "<<<<")


@command.command("damage", short_help="Give an existing file or model a fault, in place.")
@click.argument("path")
@click.argument("fault")
@click.option("--variant", metavar="NAME", help="Which model of a folder that holds several.")
def damage_model(path: str, fault: str, variant: str | None) -> None:
    """Give a safetensors, UQFF or GGUF file, or a model's folder, one of the faults that `uqff
    fixtures faults` lists. This cannot be undone, so use a copy.
    """
    from uqff.testing.faults import damage

    done = damage(path, fault, variant=variant)
    say(f"Applied {done.fault} to {done.file}; verify reports it as {done.rule}.")


@command.command("cases", short_help="Write the conformance cases.")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    type=make_path,
    help="A folder.",
)
@click.option(
    "--force",
    is_flag=True,
    help="Replace cases that differ, and remove those that the suite no longer has.",
)
def write_cases(output: Path, force: bool) -> None:
    """Write the conformance cases: a folder for each, with its input files and its expected result
    in case.json.
    """
    from uqff.conformance.suite import write_suite

    files = write_suite(output, force=force)
    case_count = sum(name.endswith("/case.json") for name in files)
    nbytes = sum(map(len, files.values()))
    say(f"Wrote {format_count(case_count, 'case')}, {format_size(nbytes)}, to {output}.")
