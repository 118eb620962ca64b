"""`uqff convert`, which moves a model to another format without quantizing it again."""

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
from uqff.cli.output import print_json, say, show_progress
from uqff.cli.written import (
    describe_written,
    print_commands,
    print_dropped,
    print_groups,
    print_repairs,
)

if TYPE_CHECKING:
    from uqff.jobs.convert import ConvertResult


def _parse_dtype(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    from uqff.quant.dtypes import find_dtype

    try:
        return find_dtype(value)
    except (TypeError, ValueError, SyntaxError):  # numpy raises all three for text it cannot parse
        message = f"{value!r} is no dtype; the usual ones are bf16, f16 and f32"
        raise click.BadParameter(message) from None


def _print_result(result: "ConvertResult", dry_run: bool) -> None:
    recoded = [
        (f"Stored {{}} as {tensor.type}, not {tensor.source_type} ({tensor.reason})", tensor.name)
        for tensor in result.recoded
    ]
    print_groups(recoded, "tensor")
    print_groups([("Took {} from the original", name) for name in result.restored], "tensor")
    print_dropped(result.dropped)
    print_repairs(result.repairs)
    say(f"{describe_written(result.files, result.output, dry_run)}.")
    if not dry_run:
        print_commands(result.commands)


@click.command("convert", short_help="Move a model between UQFF, safetensors and GGUF.")
@click.argument("source", type=resolve_source)
@add_output_option("A folder, or a .gguf or .safetensors file.")
@click.option(
    "--to",
    type=FormatChoice(["uqff", "uqff-0", "safetensors", "gguf", "mlx"]),
    help="The format.  [default: by OUT]",
)
@click.option(
    "--dtype",
    metavar="DTYPE",
    callback=_parse_dtype,
    help="Store dense floats as bf16, f16 or f32.",
)
@click.option(
    "--fallback", metavar="TYPE", help="Re-encode to this type what the format cannot hold or run."
)
@click.option(
    "--original",
    type=resolve_source,
    metavar="CHECKPOINT",
    help="Take missing tensors from this model.",
)
@add_writing_options
@add_reading_options
@add_json_option
def command(source: str, output: str, as_json: bool, **keywords: Any) -> None:
    """Move a model to another format, copying quantized blocks as they are wherever the format can
    hold them.

    \b
    --to uqff         UQFF 1.2, for mistral.rs; this upgrades 0.x files
    --to uqff-0       the record format, for mistral.rs up to 0.8.3
    --to safetensors  for transformers; also joins, reshards and casts
    --to gguf         one file for llama.cpp, tokenizer included
    --to mlx          a folder for mlx_lm
    """
    from uqff.jobs.convert import convert

    with show_progress("Converting") as progress:
        result = convert(source, output, progress=progress, **keywords)
    if as_json:
        print_json(result)
    else:
        _print_result(result, keywords["dry_run"])
