"""`uqff quantize`, which quantizes a checkpoint and tells which type each layer got."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.options import (
    FormatChoice,
    add_json_option,
    add_output_option,
    add_reading_options,
    add_writing_options,
    resolve_source,
)
from uqff.cli.output import print_json, print_table, say, show_progress
from uqff.cli.running import show_token_progress
from uqff.cli.variants import print_variants
from uqff.cli.written import (
    abbreviate_names,
    describe_written,
    print_commands,
    print_dropped,
    print_groups,
    print_repairs,
)
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.quantize_recipe import QuantizedLayer, QuantizeResult

_SLOW_PATH_WARNING = (
    "warning: this is the slow numpy path; "
    "for the C kernels, reinstall with gcc or clang on the PATH"
)


def _print_layers(layers: Sequence["QuantizedLayer"]) -> None:
    rows = [[layer.name, list(layer.shape), layer.type, f"{layer.nbytes:,}"] for layer in layers]
    print_table(["Layer", "Shape", "Type", "Bytes"], rows, "<<<>")


def _print_layers_of_variants(result: "QuantizeResult") -> None:
    """Print a column of types for each variant, and one row for all the layers that are alike."""
    types_by_layer = defaultdict(list)
    for layer in result.layers:
        types_by_layer[layer.name].append(layer.type)
    names_by_types = defaultdict(list)
    for name, types in types_by_layer.items():
        names_by_types[tuple(types)].append(name)
    rows = [
        [pattern, *types]
        for types, names in names_by_types.items()
        for pattern in abbreviate_names(names)
    ]
    header = ["Layer", *(variant.name for variant in result.variants)]
    print_table(header, sorted(rows), "<" * len(header))


def _print_plan(result: "QuantizeResult") -> None:
    """Print the layers and the files that a dry run would write."""
    say()
    if len(result.variants) == 1:
        _print_layers(result.layers)
    else:
        _print_layers_of_variants(result)
    say()
    files = [[file.name, f"{file.nbytes:,}"] for file in result.files]
    print_table(["File", "Bytes"], files, "<>")
    say()


def _print_deviations(result: "QuantizeResult") -> None:
    """Print the layers and tensors that were not treated as the call asked."""
    fallbacks = [
        (f"{{}} fell back from {layer.requested} to {layer.type} ({layer.reason})", layer.name)
        for layer in result.layers
        if layer.reason
    ]
    # A layer is listed once for each variant.
    print_groups(dict.fromkeys(fallbacks), "layer")
    # Its importance is None if no matrix was given.
    unguided = dict.fromkeys(layer.name for layer in result.layers if layer.importance is False)
    print_groups([("{} had no entry in the importance matrix", name) for name in unguided], "layer")
    print_dropped(result.dropped)
    print_repairs(result.repairs)


def _explain_main_fallback(variant: str, layers: Sequence["QuantizedLayer"]) -> Iterator[str]:
    """Yield a sentence if most of a variant's weights fell back, and one on what to use instead."""
    from uqff.jobs.mixes import suggest_mix

    weight_counts: Counter[tuple[str, str]] = Counter()
    for layer in layers:
        if layer.reason and layer.type != layer.requested:
            weight_counts[layer.requested, layer.type] += math.prod(layer.shape)
    share = weight_counts.total() / max(1, sum(math.prod(layer.shape) for layer in layers))
    if share <= 0.5:
        return
    [((requested, type), _)] = weight_counts.most_common(1)
    yield f"In {variant}, most weights ({share:.0%}) fall back, mainly from {requested} to {type}."
    if suggestion := suggest_mix(variant):
        mix, its_type = suggestion
        advantage = (
            "more bits to those that matter most" if its_type == type else f"them {its_type}"
        )
        yield f"Use --mix {mix}, which gives {advantage}."


def _print_main_fallbacks(result: "QuantizeResult") -> None:
    for variant in result.variants:
        layers = [layer for layer in result.layers if layer.variant == variant.name]
        if sentences := list(_explain_main_fallback(variant.name, layers)):
            say(" ".join(sentences))


def _print_budgets(result: "QuantizeResult") -> None:
    for budget in result.budgets:
        line = f"{budget.variant} uses {budget.nbytes / budget.limit:.1%} of its budget"
        if budget.predicted_kl is not None:
            line += f", with a predicted KL divergence of {budget.predicted_kl:.3g}"
        say(f"{line}.")


def _print_result(result: "QuantizeResult", dry_run: bool, seconds: float) -> None:
    print_variants(result.variants)
    _print_budgets(result)
    _print_main_fallbacks(result)
    if dry_run:
        _print_plan(result)
    _print_deviations(result)
    written = describe_written(result.files, result.output, dry_run)
    if not dry_run:
        kernels = "numpy" if result.kernels == "numpy" else f"the C kernels ({result.kernels})"
        written += f" in {seconds:.1f} s on {kernels}"
    say(f"{written}; the source has {format_size(result.source_nbytes)}.")
    if not dry_run:
        if result.calibration is not None:
            say(f"The calibration is in {result.calibration}; --imatrix takes it for other jobs.")
        print_commands(result.commands)


@contextlib.contextmanager
def _show_calibration_progress() -> Iterator[Callable[[int, int], None]]:
    """Give a callback whose bar ends with the last token, and so makes room for the job's own."""
    with contextlib.ExitStack() as stack:
        show = stack.enter_context(show_token_progress("Calibrating"))

        def update(done: int, total: int) -> None:
            show(done, total)
            if done == total:
                stack.close()

        yield update


@click.command("quantize", short_help="Quantize a checkpoint to UQFF or GGUF.")
@click.argument("source", type=resolve_source)
@click.option(
    "-t", "--type", "--isq", "types", multiple=True, metavar="TYPE[,TYPE]", help="See above."
)
@click.option("--mix", multiple=True, metavar="MIX[,MIX]", help="In place of -t; see above.")
@click.option(
    "--size",
    multiple=True,
    metavar="SIZE[,SIZE]",
    help="In place of -t: the best types whose files fit, such as 8GB or 7.5GiB.",
)
@click.option(
    "--bits",
    multiple=True,
    metavar="BITS[,BITS]",
    help="The same for bits a weight, such as 4.5.",
)
@add_output_option("A folder, or a file that ends in .gguf.")
@click.option(
    "--to", type=FormatChoice(["uqff", "gguf", "mlx"]), help="The format.  [default: by OUT]"
)
@click.option(
    "--imatrix",
    metavar="FILE",
    help="An importance matrix from uqff calibrate, llama.cpp or mistral.rs.",
)
@click.option(
    "--calibrate",
    is_flag=True,
    help="Make the importance matrix first, as --size and --bits do without --imatrix.",
)
@click.option("--text", multiple=True, metavar="FILE", help="A text to calibrate on.")
@click.option("--tokens", type=click.IntRange(1), metavar="N", help="How much of it to use.")
@click.option("--device", metavar="DEVICE", help="The torch device to calibrate on, such as cuda.")
@click.option(
    "--pin",
    multiple=True,
    metavar="REGEX=TYPE",
    help="A type, or bf16, f16 or f32, for matching layers.",
)
@click.option(
    "--topology",
    metavar="FILE",
    help="A mistral.rs topology file, with types for blocks or layers.",
)
@add_writing_options
@add_reading_options
@add_json_option
def command(
    source: str, types: tuple[str, ...], output: str, as_json: bool, **keywords: Any
) -> None:
    """Quantize a checkpoint to a UQFF 1.2 folder for mistral.rs, or to a GGUF file for llama.cpp.

    SOURCE is a file, a folder, a URL, or org/name on the Hugging Face Hub. An interrupted run
    resumes when the same command is run again.

    --size and --bits choose each layer's type by what it costs the model. To measure that they
    run the model on text first, which needs the extra "run", unless --imatrix is given.

    \b
    Types, in any case; q4k is a good start:
      q2k q3k q4k q5k q6k q8k    q4_0 q4_1 q5_0 q5_1 q8_0 q8_1
      afq2 afq3 afq4 afq6 afq8   hqq4 hqq8 fp8 f8q8 mxfp4
      2 3 4 5 6 8 stand for q2k q3k q4k q5k q6k q8_0
      iq4_nl iq4_xs, in GGUF only

    \b
    Mixes of types, as llama.cpp makes them; Q4_K_M is a good start:
      Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K
      Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL IQ4_XS F16 BF16
    """
    if not types and not any(keywords[option] for option in ("mix", "size", "bits")):
        raise click.UsageError("Missing option: -t / --type, --mix, --size or --bits.")
    start = time.perf_counter()
    from uqff.jobs.quantize import quantize
    from uqff.quant import kernels

    if kernels.choose_variant() == "numpy" and not keywords["dry_run"]:
        say(_SLOW_PATH_WARNING, err=True)
    with show_progress("Quantizing") as progress, _show_calibration_progress() as calibrating:
        keywords |= {"progress": progress, "calibration_progress": calibrating}
        result = quantize(source, output, types, **keywords)
    if as_json:
        print_json(result)
    else:
        _print_result(result, keywords["dry_run"], time.perf_counter() - start)
