"""uqff convert"""

from typing import Any

import click

from uqff.cli import options
from uqff.cli.output import print_json, progress_bar, say
from uqff.cli.written import say_dropped, say_groups, written

_DTYPE_ALIASES = {"fp16": "f16", "fp32": "f32", "fp64": "f64"}


def _dtype(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    from uqff.quant.dtypes import find_dtype

    try:
        return find_dtype(_DTYPE_ALIASES.get(value.lower(), value))
    except TypeError:
        raise click.BadParameter(
            f"{value!r} is no dtype; the usual ones are bf16, f16 and f32"
        ) from None


@click.command("convert", short_help="Move a model between UQFF, safetensors and GGUF.")
@click.argument("source", type=options.source)
@options.output("A folder, or a .gguf or .safetensors file.")
@click.option(
    "--to",
    type=click.Choice(["uqff", "uqff-0", "safetensors", "gguf"]),
    help="The format.  [default: by OUT]",
)
@click.option(
    "--dtype", metavar="DTYPE", callback=_dtype, help="Store dense floats as bf16, f16 or f32."
)
@click.option(
    "--fallback", metavar="TYPE", help="Re-encode to this type what the format cannot hold or run."
)
@click.option(
    "--original",
    type=options.source,
    metavar="CHECKPOINT",
    help="Take missing tensors from this model.",
)
@options.writing
@options.reading
@options.as_json
def command(source: str, output: str, as_json: bool, **keywords: Any) -> None:
    """Move a model to another format, copying quantized blocks as they are wherever the format can hold them.

    \b
    --to uqff         UQFF 1.2, for mistral.rs; this upgrades 0.x files
    --to uqff-0       the record format, for mistral.rs up to 0.8.3
    --to safetensors  for transformers; also joins, reshards and casts
    --to gguf         one file for llama.cpp, tokenizer included
    """
    from uqff.jobs.convert import convert

    with progress_bar("Converting") as progress:
        result = convert(source, output, progress=progress, **keywords)
    if as_json:
        print_json(result)
        return
    changes = (
        (f"Stored {{}} as {x.type}, not {x.source_type} ({x.reason})", x.name)
        for x in result.recoded
    )
    say_groups(changes, "tensor")
    say_groups((("Took {} from the original", name) for name in result.restored), "tensor")
    say_dropped(result.dropped)
    say(f"{written(result.files, result.output, keywords['dry_run'])}.")
