"""`uqff verify`, which lists all that is wrong with a model."""

from typing import TYPE_CHECKING, Any

import click

from uqff.cli.options import (
    add_json_option,
    add_reading_options,
    add_threads_option,
    resolve_source,
)
from uqff.cli.output import format_count, format_finding, print_json, say, show_progress
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.verify import VerifyResult


def _describe_coverage(result: "VerifyResult", quick: bool) -> str:
    """Say how much of the model was checked."""
    tensors = format_count(result.tensors, "tensor")
    files = format_count(len(result.files), "file")
    if quick:
        return f"{tensors} in {files}, headers only"
    digests = format_count(result.digests, "digest") if result.digests else "no digests"
    return f"{tensors} in {files}, {format_size(result.payload_nbytes)} read, {digests}"


def _print_result(result: "VerifyResult", quick: bool) -> None:
    for finding in result.findings:
        say(format_finding(finding))
    error_count = sum(finding.severity == "error" for finding in result.findings)
    errors = format_count(error_count, "error")
    warnings = format_count(len(result.findings) - error_count, "warning")
    verdict = f"{'ok' if result.ok else 'FAILED'}: {errors}, {warnings}"
    if result.files:
        verdict += f"; {_describe_coverage(result, quick)}"
    say(verdict)


@click.command("verify", short_help="List all that is wrong with a model.")
@click.argument("source", type=resolve_source)
@click.option("--quick", is_flag=True, help="Read headers only.")
@click.option(
    "--original",
    type=resolve_source,
    metavar="CHECKPOINT",
    help="Hold the model to what it was made from.",
)
@add_json_option
@add_reading_options
@add_threads_option
def command(source: str, as_json: bool, **keywords: Any) -> int:
    """Check a model's headers, its folder and config, and every payload: digests, NaNs and blank
    matrices.

    Each finding has the ID of its rule in the specification. The exit status is 1 if any is an
    error. Without --variant, every UQFF shard set in a folder is checked.
    """
    from uqff.jobs.verify import verify

    with show_progress("Verifying") as progress:
        result = verify(source, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _print_result(result, keywords["quick"])
    return 0 if result.ok else 1
