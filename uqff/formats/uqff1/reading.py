"""From the entries of 1.x shards to views."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uqff import limits
from uqff.core.model import Version
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, UnsupportedError
from uqff.formats.containers import merge_entries
from uqff.formats.safetensors.reading import Container
from uqff.quant.dtypes import U8, U32, DType
from uqff.records.families import LAYOUTS, WEIGHT, Slot, check_bias, family_of, resolve
from uqff.records.versions import format_version

NEWEST = (1, 2, 0)
VERSION_ENTRIES = ("uqff.version.major", "uqff.version.minor", "uqff.version.patch")
SHARD_COUNT = "uqff.shard_count"  # our metadata key: nothing else shows that a last shard is lost
FORMAT = "format"


def has_layers(container: Container) -> bool:
    return any(
        name in VERSION_ENTRIES or name.endswith(".weight.format") for name in container.entries
    )


def _integers(name: str, slot: Slot, dtype: DType, rule: str) -> Any:
    """A scalar, or the vector that a shape is."""
    rank = int(name == "shape")
    if slot.dtype != dtype or len(slot.shape) != rank:
        expected = f"a {dtype.name} {'vector' if rank else 'scalar'}"
        raise InvalidError(
            rule, f"its entry {name} is {slot.dtype.name} {list(slot.shape)}, not {expected}"
        )
    limits.RANK.check(slot.shape[0] if rank else 0)
    return (
        np.frombuffer(slot.span.read_bytes(), f"<u{dtype.word_nbytes}").reshape(slot.shape).tolist()
    )


def _version(
    containers: Sequence[Container], findings: Findings, allow_newer: bool
) -> Version | None:
    found: dict[str, int] = {}
    for container in containers:
        for name in VERSION_ENTRIES:
            if name in container.entries:
                with findings.guard(container.source.name):
                    number = _integers(name, container.entries[name], U32, "version-entries")
                    if found.setdefault(name, number) != number:
                        raise InvalidError(
                            "version-entries",
                            f"{name} is {number}, and {found[name]} in another shard",
                        )
    file = containers[0].source.name
    if absent := [name for name in VERSION_ENTRIES if name not in found]:
        if not findings.errors:
            message = f"it lacks {', '.join(absent)}; if it is one shard of several, put them all in one folder"
            findings.fail(InvalidError("version-entries", message, file=file))
        return None
    major, minor, patch = (found[name] for name in VERSION_ENTRIES)
    known = f"it is UQFF {format_version((major, minor, patch))}, and named layers are known from 1.0.0 to {format_version(NEWEST)}"
    if major != NEWEST[0]:
        raise UnsupportedError("version-major", known, file=file)
    if minor > NEWEST[1]:
        if not allow_newer:
            raise UnsupportedError(
                "version-minor",
                f"{known}; --allow-newer (allow_newer=True) tries anyway",
                file=file,
            )
        findings.warn("version-minor", known, file=file)
    return major, minor, patch


def _layer(key: str, own: Mapping[str, Slot]) -> View:
    if FORMAT not in own:
        raise InvalidError("layer-entries", "it has no entry weight.format, so its type is unknown")
    family = family_of(_integers(FORMAT, own[FORMAT], U8, "layer-fields"))
    layout = LAYOUTS[family]
    expected = {FORMAT, *layout.fields, *layout.arrays}
    if own.keys() != expected:
        faults = {"lacks": expected - own.keys(), "has the unknown": own.keys() - expected}
        listed = " and ".join(
            f"{verb} entries {sorted(names)}" for verb, names in faults.items() if names
        )
        raise InvalidError("layer-entries", f"this {family.name} layer {listed}")
    fields = {
        name: _integers(name, own[name], dtype, "layer-fields")
        for name, dtype in layout.fields.items()
    }
    return resolve(family, fields, own, f"{key}.weight")


def read_layers(
    containers: Sequence[Container], findings: Findings, *, allow_newer: bool = False
) -> tuple[dict[str, View], frozenset[str], Version | None]:
    """Return the shards' tensors, the keys of those that are layers, and the version."""
    for container in containers:
        container.source.prefetch(
            slot.span[1:] for slot in container.entries.values() if slot.span.nbytes <= 16
        )
    version = _version(containers, findings, allow_newer)
    entries = merge_entries(containers, findings, VERSION_ENTRIES)
    layers: dict[str, dict[str, Slot]] = defaultdict(dict)
    views: dict[str, View] = {}
    for name, slot in entries.items():
        stem, _, last = name.rpartition(".")
        if last == WEIGHT and stem:
            layers[stem][WEIGHT] = slot
        elif stem.endswith(".weight"):
            layers[stem.removesuffix(".weight")][last] = slot
        elif name not in VERSION_ENTRIES:
            views[name] = slot.view(name)
    for key, own in layers.items():
        with findings.guard(next(iter(own.values())).span.source.name, f"{key}.weight"):
            weight = views[f"{key}.weight"] = _layer(key, own)
            if bias := views.get(f"{key}.bias"):
                check_bias(weight, bias.shape)
    return dict(sorted(views.items())), frozenset(layers), version
