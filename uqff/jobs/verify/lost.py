"""How many bytes a missing shard holds, where an index or a report tells."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from uqff.core.view import Outline
from uqff.errors import Findings, UqffError
from uqff.formats.containers import read_containers
from uqff.formats.uqff1.writing import make_layer_entries, make_version_entries
from uqff.quant.afq import Afq
from uqff.quant.codec import Family
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.dtypes import F16
from uqff.quant.types import TYPES
from uqff.storage.folder import Folder

# A report does not give the dtype of an Unquant layer or of AFQ's scales, so the narrowest is assumed.
_CODECS = {
    **{
        name: replace(codec, scale_dtype=F16) if isinstance(codec, Afq) else codec
        for name, codec in TYPES.items()
    },
    **{dtype.name: Dense(dtype, Family.GGML) for dtype in GGML_DENSE.values()},
    "unquant": Dense(F16),
}


def note_lost(findings: Findings, lost: Collection[str], witness: str, amount: str) -> None:
    """Add to the findings about the files `lost` what they hold together."""
    who = "it holds" if len(lost) == 1 else f"the {len(lost)} shards that cannot be read hold"
    note = f" (by the {witness} {who} {amount} bytes of tensors)"
    findings.found = [
        replace(f, message=f.message + note)
        if f.rule == "shards-complete" and f.file in lost
        else f
        for f in findings.found
    ]


def _entries(detail: Any) -> Iterator[tuple[str, int]]:
    """The name and the least size of each entry of a layer in a report. A report does not mention biases."""
    key, stored, shape = (
        detail.get(k) if isinstance(detail, dict) else None for k in ("module", "stored", "shape")
    )
    if not (
        isinstance(key, str)
        and isinstance(stored, str)
        and stored in _CODECS
        and isinstance(shape, list)
    ):
        return
    if not 0 < len(shape) <= 3 or not all(type(size) is int and 0 < size < 2**32 for size in shape):
        return
    codec = _CODECS[stored]
    packing = (
        32 / codec.bits if isinstance(codec, Afq) else 2 if codec.family == Family.MXFP4 else 1
    )
    logical = (*shape[:-1], round(shape[-1] * packing))
    if not codec.find_misfit(logical):
        with contextlib.suppress(UqffError):
            yield from (
                (entry.name, entry.nbytes)
                for entry in make_layer_entries(key, Outline(logical, codec))
            )


def note_reported_bytes(findings: Findings, folder: Folder, output: Mapping[str, Any]) -> None:
    """The engine may divide a layer's entries between shards, so entries are counted and not layers."""
    present = read_containers(folder, output["shards"], Findings(collect=True))
    lost = {
        folder.path(name)
        for name in set(output["shards"]) - {container.name for container in present}
    }
    details = output.get("layer_details")
    wanted = dict(
        entry
        for detail in (details if isinstance(details, list) else ())
        for entry in _entries(detail)
    )
    held = {name for container in present for name in container.entries}
    if wanted.keys() - held:
        wanted |= {entry.name: entry.nbytes for entry in make_version_entries()}
        note_lost(
            findings,
            lost,
            "report",
            f"at least {sum(wanted[name] for name in wanted.keys() - held):,}",
        )
