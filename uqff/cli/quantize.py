"""uqff quantize"""

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from uqff.cli import options
from uqff.cli.output import count, print_json, progress_bar, say, size, table
from uqff.cli.written import say_dropped, say_groups, written

if TYPE_CHECKING:
    from uqff.jobs.quantize import QuantizeResult

_SLOW_PATH = "warning: this is the slow numpy path; for the C kernels, reinstall with gcc or clang on the PATH"


def _show(result: "QuantizeResult", dry_run: bool, seconds: float) -> None:
    if dry_run:
        rows = [
            [layer.name, list(layer.shape), layer.type, f"{layer.nbytes:,}"]
            for layer in result.layers
        ]
        table(["Layer", "Shape", "Type", "Bytes"], rows, "<<<>")
        say()
        table(["File", "Bytes"], [[file.name, f"{file.nbytes:,}"] for file in result.files], "<>")
        say()
    fallbacks = [layer for layer in result.layers if layer.reason]
    say_groups(
        (
            (f"{{}} fell back from {x.requested} to {x.type} ({x.reason})", x.name)
            for x in fallbacks
        ),
        "layer",
    )
    unguided = dict.fromkeys(layer.name for layer in result.layers if layer.importance is False)
    say_groups((("{} had no entry in the importance matrix", name) for name in unguided), "layer")
    say_dropped(result.dropped)
    for variant in dict.fromkeys(layer.variant for layer in result.layers):
        types = Counter(layer.type for layer in result.layers if layer.variant == variant)
        listed = ", ".join(f"{number} {name}" for name, number in types.most_common())
        say(f"{variant}: {count(types.total(), 'layer')} ({listed})")
    kernels = "numpy" if result.kernels == "numpy" else f"the C kernels ({result.kernels})"
    took = "" if dry_run else f" in {seconds:.1f} s on {kernels}"
    say(
        f"{written(result.files, result.output, dry_run)}{took}; the source has {size(result.source_nbytes)}."
    )


@click.command("quantize", short_help="Quantize a checkpoint to UQFF or GGUF.")
@click.argument("source", type=options.source)
@click.option(
    "-t",
    "--type",
    "--isq",
    "types",
    required=True,
    multiple=True,
    metavar="TYPE[,TYPE]",
    help="See above.",
)
@options.output("A folder, or a file that ends in .gguf.")
@click.option("--to", type=click.Choice(["uqff", "gguf"]), help="The format.  [default: by OUT]")
@click.option(
    "--imatrix", metavar="FILE", help="An importance matrix from llama.cpp or mistral.rs."
)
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
@options.writing
@options.reading
@options.as_json
def command(
    source: str, types: tuple[str, ...], output: str, as_json: bool, **keywords: Any
) -> None:
    """Quantize a checkpoint to a UQFF 1.2 folder for mistral.rs, or to a GGUF file for llama.cpp.

    SOURCE is a file, a folder, a URL, or org/name on the Hugging Face Hub. An interrupted run resumes when the same
    command is run again.

    \b
    Types, in any case; q4k is a good start:
      q2k q3k q4k q5k q6k q8k    q4_0 q4_1 q5_0 q5_1 q8_0 q8_1
      afq2 afq3 afq4 afq6 afq8   hqq4 hqq8 fp8 f8q8 mxfp4
      2 3 4 5 6 8 stand for q2k q3k q4k q5k q6k q8_0
    """
    start = time.perf_counter()
    from uqff.jobs.quantize import quantize
    from uqff.quant import kernels

    if kernels.choose_variant() == "numpy" and not keywords["dry_run"]:
        say(_SLOW_PATH, err=True)
    with progress_bar("Quantizing") as progress:
        result = quantize(source, output, ",".join(types), progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _show(result, keywords["dry_run"], time.perf_counter() - start)
