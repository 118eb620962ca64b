"""`uqff inspect`, which shows what a model holds without reading its weights."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.byte_map import OffsetType, show_byte_map
from uqff.cli.options import (
    add_json_option,
    add_reading_options,
    resolve_source,
)
from uqff.cli.output import print_json, print_table, say
from uqff.cli.variants import print_variants
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.summary import Share, Summary

_FORMAT_NAMES = {
    "uqff": "UQFF",
    "gguf": "GGUF",
    "pytorch": "PyTorch checkpoint (zip)",
    "dcp": "PyTorch distributed checkpoint (safetensors)",
}
_MAX_VALUE_LENGTH = 70  # of a metadata value in the table


def _print_facts(summary: "Summary") -> None:
    """Print a line for each fact that is known of the whole model."""
    format_name = _FORMAT_NAMES.get(summary.format, summary.format)
    if summary.version is not None:
        format_name += " " + ".".join(map(str, summary.version))
    facts = {
        "Source": summary.source,
        "Format": format_name,
        "Variant": summary.variant,
        "Producer": summary.producer,
        "Architecture": summary.architecture,
        "Parameters": f"{summary.parameters:,}",
        "Bits per weight": f"{summary.bits_per_weight:.2f}" if summary.bits_per_weight else None,
        "Size": format_size(summary.nbytes),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<17}{value}")


def _print_shares(
    title: str, shares: Iterable["Share"], summary: "Summary", *, with_bits: bool
) -> None:
    """Print how the model's bytes divide among its files, its components or its types."""

    def format_row(name: str, tensors: int, parameters: int, nbytes: int, bits: str) -> list[str]:
        counts = [f"{tensors:,}", f"{parameters:,}"] if tensors else ["", ""]
        fraction = nbytes / max(summary.nbytes, 1)
        return [name, *counts, bits, f"{nbytes:,}", f"{fraction:.1%}"]

    rows = []
    for share in shares:
        has_bits = with_bits and share.parameters
        bits = f"{8 * share.nbytes / share.parameters:.2f}" if has_bits else ""
        rows.append(format_row(share.name, share.tensors, share.parameters, share.nbytes, bits))
    rows.append(format_row("total", len(summary.tensors), summary.parameters, summary.nbytes, ""))
    header = [title, "Tensors", "Parameters", "Bits" if with_bits else "", "Bytes", "Share"]
    say()
    print_table(header, rows, "<>>>>>")


def _truncate(text: str) -> str:
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - len("...")] + "..."


def _print_metadata(summary: "Summary") -> None:
    rows = [
        [key, _truncate(str(value))]
        for key, value in summary.metadata.items()
        if not key.startswith("uqff.")
    ]
    if rows:
        say()
        print_table(["Metadata", "Value"], rows, "<<")


def _print_tensors(summary: "Summary") -> None:
    rows = [
        [tensor.name, str(list(tensor.shape)), tensor.type, f"{tensor.nbytes:,}"]
        for tensor in summary.tensors
    ]
    say()
    print_table(["Tensor", "Shape", "Type", "Bytes"], rows, "<<<>")


def _print_summary(summary: "Summary", with_tensors: bool) -> None:
    _print_facts(summary)
    _print_shares("File", summary.files, summary, with_bits=False)
    _print_shares("Component", summary.components, summary, with_bits=True)
    _print_shares("Type", summary.types, summary, with_bits=True)
    _print_metadata(summary)
    if with_tensors:
        _print_tensors(summary)


@click.command("inspect", short_help="Show what a model holds, from its headers alone.")
@click.argument("source", type=resolve_source)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@click.option(
    "--bytes", "as_bytes", is_flag=True, help="Map every byte of the files, even of broken ones."
)
@click.option(
    "--at", type=OffsetType(), help="Explain the byte at this offset of a file. Implies --bytes."
)
@add_json_option
@add_reading_options
def command(
    source: str, tensors: bool, as_bytes: bool, at: int | None, as_json: bool, **reading: Any
) -> int:
    """Show a model's format, version and producer, and its bytes by file, component and type.

    SOURCE is a file, a folder, any one shard, a URL, or org/name on the Hugging Face Hub. Only
    headers are read. A folder of several models gets one line for each.

    --bytes lists each field with its offset, length, hex and value, and marks the faults that
    opening finds. The exit status is then 1 if there is an error among them.
    """
    if as_bytes or at is not None:
        return show_byte_map(source, reading, at, as_json)

    from uqff.jobs.inspect import FolderSummary, inspect

    summary = inspect(source, **reading)
    if as_json:
        print_json(summary)
    elif isinstance(summary, FolderSummary):
        print_variants(summary.variants)
        say("To see one of these in full, name it with --variant.")
    else:
        _print_summary(summary, with_tensors=tensors)
    return 0
