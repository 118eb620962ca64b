"""`uqff calibrate`, which runs a model on text and writes an importance matrix."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.options import (
    add_force_option,
    add_json_option,
    add_lora_option,
    add_output_option,
    add_reading_options,
    add_threads_option,
    resolve_source,
)
from uqff.cli.output import format_count, print_json, say
from uqff.cli.running import add_text_options, show_token_progress
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.calibrate import IdleExperts

_MOST_LISTED_EXPERTS = 16  # of one block; --json lists all


def _print_idle_experts(blocks: Sequence["IdleExperts"]) -> None:
    if not blocks:
        return
    count = format_count(sum(len(block.experts) for block in blocks), "expert")
    say(f"{count} saw no token, and will be rounded without guidance; more text may reach them:")
    for block in blocks:
        numbers = ", ".join(map(str, block.experts[:_MOST_LISTED_EXPERTS]))
        more = ", ..." if len(block.experts) > _MOST_LISTED_EXPERTS else ""
        say(f"  {block.module}: {len(block.experts)} of {block.expert_count} ({numbers}{more})")


@click.command("calibrate", short_help="Measure how much each weight of a model matters.")
@click.argument("source", type=resolve_source)
@add_output_option("The file to write, such as imatrix.gguf.")
@add_text_options(default_tokens="up to 8192, from all over the text")
@add_lora_option
@add_force_option
@add_threads_option
@add_reading_options
@add_json_option
def command(source: str, output: str, as_json: bool, **keywords: Any) -> None:
    """Run a model on text, and write an importance matrix.

    Both uqff quantize and llama-quantize take the file as --imatrix. It also holds the
    sensitivities by which --size and --bits choose each layer's type. This needs the extra "run".
    """
    start = time.perf_counter()
    from uqff.jobs.calibrate import calibrate

    with show_token_progress("Calibrating") as progress:
        result = calibrate(source, output, progress=progress, **keywords)
    if as_json:
        print_json(result)
        return
    say(
        f"Measured {format_count(result.layers, 'layer')} on {result.tokens:,} tokens "
        f"in {format_count(result.windows, 'window')}."
    )
    _print_idle_experts(result.idle_experts)
    seconds = time.perf_counter() - start
    say(f"Wrote {result.output}, {format_size(result.nbytes)}, in {seconds:.1f} s.")
