"""`uqff evaluate`, which runs models on text and prints how far they stray from their original."""

import math
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.options import (
    add_json_option,
    add_reading_options,
    add_threads_option,
    resolve_source,
)
from uqff.cli.output import format_count, print_json, print_table, say
from uqff.cli.running import add_text_options, show_token_progress
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.evaluate.result import EvaluateResult, ModelScore


def _format_row(model: "ModelScore") -> list[str]:
    bits = "" if model.bits_per_weight is None else f"{model.bits_per_weight:.2f}"
    figures = [
        f"{model.kl:.6f} ± {model.kl_error:.6f}",
        f"{model.same_top:.1%}",
        f"{model.perplexity:.3f}",
    ]
    shown = ["not a number", "", ""] if math.isnan(model.kl) else figures
    return [model.source, format_size(model.nbytes), bits, *shown]


def _print_result(result: "EvaluateResult") -> None:
    header = ["Model", "Size", "Bits", "KL divergence", "Same top", "Perplexity"]
    size, perplexity = format_size(result.original_nbytes), f"{result.original_perplexity:.3f}"
    original = [f"{result.original} (original)", size, "", "", "", perplexity]
    print_table(header, [*map(_format_row, result.models), original], "<>>>>>")
    text = ", ".join(result.texts) or "the built-in text"
    say(f"Measured on {result.tokens:,} tokens of {text}, in windows of {result.context:,}.")
    for model in result.models:
        if math.isnan(model.kl):
            say(f"{model.source} computes NaN; uqff verify finds weights that are not finite.")
    if result.max_kl is not None:
        beyond = sum(not model.is_within(result.max_kl) for model in result.models)
        verdict = f"{beyond:,} not" if beyond else "all"
        say(f"{format_count(len(result.models), 'model')}: {verdict} within {result.max_kl:g}.")
    for card in result.cards:
        say(f"Put the figures into {card}.")


@click.command("evaluate", short_help="Measure how far models stray from their original.")
@click.argument("models", nargs=-1, required=True, type=resolve_source, metavar="MODEL...")
@click.option(
    "--original",
    required=True,
    type=resolve_source,
    metavar="CHECKPOINT",
    help="The model that they were made from.",
)
@add_text_options(default_tokens="all")
@click.option("--max-kl", type=float, metavar="X", help="Fail if a KL divergence is above X.")
@click.option("--plot", metavar="FILE", help="Draw KL against size into a .png, .svg or .pdf file.")
@click.option("--card", is_flag=True, help="Put the figures into the README.md beside the models.")
@add_threads_option
@add_reading_options
@add_json_option
def command(models: tuple[str, ...], original: str, as_json: bool, **keywords: Any) -> int:
    """Run models and their original on text, and compare what they predict.

    A MODEL is UQFF, GGUF or safetensors, and a folder of variants stands for all of them. The table
    gives the KL divergence with its standard error, how often the likeliest token is the same, and
    the perplexity. This needs the extra "run".

    The exit status is 1 if a model is beyond --max-kl, or computes NaN.
    """
    from uqff.jobs.evaluate import evaluate

    with show_token_progress("Evaluating") as progress:
        result = evaluate(models, original, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    return 0 if result.ok else 1
