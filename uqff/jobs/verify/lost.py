"""Telling how many bytes the missing shards hold, where an index or an export's report shows it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from uqff.core.view import Outline
from uqff.errors import Finding, Findings, UqffError
from uqff.formats.containers import read_containers
from uqff.formats.uqff1.writing import make_layer_entries, make_version_entries
from uqff.quant.afq import Afq
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.dtypes import F16
from uqff.quant.types import TYPES
from uqff.storage.folder import Folder

# The codec for each name that a report gives a stored type. A report does not give the dtype of an
# unquantized layer or of AFQ's scales, so the narrowest is assumed.
_NARROWEST_CODECS = {
    **{
        name: replace(codec, scale_dtype=F16) if isinstance(codec, Afq) else codec
        for name, codec in TYPES.items()
    },
    **{dtype.name: Dense(dtype, Family.GGML) for dtype in GGML_DENSE.values()},
    "unquant": Dense(F16),
}


def note_lost_bytes(findings: Findings, lost: Collection[str], witness: str, amount: str) -> None:
    """Add to the findings about lost shards how much these hold together.

    Args:
        findings: Holds the findings, which are replaced with longer ones.
        lost: The paths of the shards that cannot be read.
        witness: What tells the amount: "index" or "report".
        amount: The number of bytes, as it is to be shown.
    """
    holders = "it holds" if len(lost) == 1 else f"the {len(lost)} shards that cannot be read hold"
    note = f" (by the {witness} {holders} {amount} bytes of tensors)"

    def add_note(finding: Finding) -> Finding:
        if finding.rule == "shards-complete" and finding.file in lost:
            return replace(finding, message=finding.message + note)
        return finding

    findings.found = [add_note(finding) for finding in findings.found]


def note_reported_bytes(findings: Findings, folder: Folder, output: Mapping[str, Any]) -> None:
    """Work out from one output of a report how much its lost shards hold at least, and note it.

    mistral.rs may divide a layer's entries between shards, so this counts entries and not layers.
    """
    present = read_containers(folder, output["shards"], Findings(collect=True))
    lost_names = set(output["shards"]) - {container.name for container in present}
    held = {name for container in present for name in container.entries}

    sizes: dict[str, int] = {}
    for layer in list_layer_details(output):
        sizes.update(_list_entry_sizes(layer))
    if sizes.keys() <= held:
        return
    sizes |= {entry.name: entry.nbytes for entry in make_version_entries()}
    lost_nbytes = sum(nbytes for name, nbytes in sizes.items() if name not in held)
    lost = {folder.path(name) for name in lost_names}
    note_lost_bytes(findings, lost, "report", f"at least {lost_nbytes:,}")


def list_layer_details(output: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what one output of a report says of each layer, without what is no JSON object."""
    details = output.get("layer_details")
    if not isinstance(details, list):
        return []
    return [layer for layer in details if isinstance(layer, dict)]


def _list_entry_sizes(layer: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """List the name and the least size of each entry of a layer that a report describes.

    A report does not mention biases. A description that makes no sense gives no entries.
    """
    key, type_name, stored_shape = layer.get("module"), layer.get("stored"), layer.get("shape")
    codec = _NARROWEST_CODECS.get(type_name) if isinstance(type_name, str) else None
    if codec is None or not isinstance(key, str) or not isinstance(stored_shape, list):
        return
    has_sound_sizes = all(type(size) is int and 0 < size < 2**32 for size in stored_shape)
    if not has_sound_sizes or not 0 < len(stored_shape) <= 3:
        return
    *outer, stored_width = stored_shape
    shape = (*outer, _unpack_width(codec, stored_width))
    if codec.find_misfit(shape):
        return
    with contextlib.suppress(UqffError):
        for entry in make_layer_entries(key, Outline(shape, codec)):
            yield entry.name, entry.nbytes


def _unpack_width(codec: Codec, stored_width: int) -> int:
    """Return how many values a row has. For two families a report counts packed words instead."""
    if isinstance(codec, Afq):
        return round(stored_width * (32 / codec.bits))
    if codec.family == Family.MXFP4:
        return stored_width * 2
    return stored_width
