"""uqff verify"""

from typing import TYPE_CHECKING, Any

import click

from uqff.cli import options
from uqff.cli.output import count, print_json, progress_bar, say, size

if TYPE_CHECKING:
    from uqff.jobs.verify import VerifyResult


def _show(result: "VerifyResult", quick: bool) -> None:
    for finding in result.findings:
        say(f"{finding.severity} [{finding.rule}] {finding}")
    errors = sum(finding.severity == "error" for finding in result.findings)
    found = f"{count(errors, 'error')}, {count(len(result.findings) - errors, 'warning')}"
    digests = count(result.digests, "digest") if result.digests else "no digests"
    depth = "headers only" if quick else f"{size(result.payload_nbytes)} read, {digests}"
    scope = (
        f"; {count(result.tensors, 'tensor')} in {count(len(result.files), 'file')}, {depth}"
        * bool(result.files)
    )
    say(f"{'ok' if result.ok else 'FAILED'}: {found}{scope}")


@click.command("verify", short_help="List all that is wrong with a model.")
@click.argument("source", type=options.source)
@click.option("--quick", is_flag=True, help="Read headers only.")
@click.option(
    "--original",
    type=options.source,
    metavar="CHECKPOINT",
    help="Hold the model to what it was made from.",
)
@options.as_json
@options.reading
@options.threads
def command(source: str, as_json: bool, **keywords: Any) -> int:
    """Check a model's headers, its folder and config, and every payload: digests, NaNs and blank matrices.

    Each finding has the ID of its rule in the specification. The exit status is 1 if any is an error. Without
    --variant, every UQFF shard set in a folder is checked.
    """
    from uqff.jobs.verify import verify

    with progress_bar("Verifying") as progress:
        result = verify(source, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _show(result, keywords["quick"])
    return int(not result.ok)
