"""uqff inspect"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from uqff.cli import options
from uqff.cli.output import print_json, say, size, table

if TYPE_CHECKING:
    from uqff.jobs.summary import Share, Summary

_FORMATS = {"uqff": "UQFF", "gguf": "GGUF", "dcp": "PyTorch distributed checkpoint (safetensors)"}


def _shares(title: str, shares: Iterable["Share"], summary: "Summary") -> None:
    def row(name: str, tensors: int, parameters: int, nbytes: int) -> list[str]:
        held = [f"{tensors:,}", f"{parameters:,}"] if tensors else ["", ""]
        bits = f"{8 * nbytes / parameters:.2f}" if parameters and title != "File" else ""
        return [name, *held, bits, f"{nbytes:,}", f"{nbytes / max(summary.nbytes, 1):.1%}"]

    rows = [row(share.name, share.tensors, share.parameters, share.nbytes) for share in shares]
    total = row("total", len(summary.tensors), summary.parameters, summary.nbytes)
    say()
    header = [title, "Tensors", "Parameters", "" if title == "File" else "Bits", "Bytes", "Share"]
    table(header, [*rows, [*total[:3], "", *total[4:]]], "<>>>>>")


def _show(summary: "Summary", with_tensors: bool) -> None:
    version = "" if summary.version is None else " " + ".".join(map(str, summary.version))
    facts = {
        "Source": summary.source,
        "Format": _FORMATS.get(summary.format, summary.format) + version,
        "Variant": summary.variant,
        "Producer": summary.producer,
        "Architecture": summary.architecture,
        "Parameters": f"{summary.parameters:,}",
        "Bits per weight": summary.bits_per_weight and f"{summary.bits_per_weight:.2f}",
        "Size": size(summary.nbytes),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<17}{value}")
    for title, shares in (
        ("File", summary.files),
        ("Component", summary.components),
        ("Type", summary.types),
    ):
        _shares(title, shares, summary)
    if metadata := {
        key: str(value) for key, value in summary.metadata.items() if not key.startswith("uqff.")
    }:
        say()
        rows = [
            [key, value if len(value) <= 70 else f"{value[:67]}..."]
            for key, value in metadata.items()
        ]
        table(["Metadata", "Value"], rows, "<<")
    if with_tensors:
        say()
        rows = [
            [row.name, str(list(row.shape)), row.type, f"{row.nbytes:,}"] for row in summary.tensors
        ]
        table(["Tensor", "Shape", "Type", "Bytes"], rows, "<<<>")


@click.command("inspect", short_help="Show what a model holds, from its headers alone.")
@click.argument("source", type=options.source)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@options.as_json
@options.reading
def command(source: str, tensors: bool, as_json: bool, **reading: Any) -> None:
    """Show a model's format, version and producer, and its bytes by file, component and type.

    SOURCE is a file, a folder, any one shard, a URL, or org/name on the Hugging Face Hub. Only headers are read.
    """
    from uqff.jobs.summary import summarize
    from uqff.opening.models import Reading, open_model

    with open_model(source, Reading(**reading)) as model:
        summary = summarize(model)
    if as_json:
        print_json(summary)
    else:
        _show(summary, tensors)
