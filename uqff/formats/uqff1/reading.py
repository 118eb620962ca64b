"""Reading the shards of UQFF 1.x.

A layer with the key `K` is a group of entries. `K.weight` is its main payload, `K.weight.format`
gives its family, and each of the family's fields and further arrays is a `K.weight.<name>`. This
module gathers each group into one view. Any other entry, such as `K.bias`, is a plain tensor.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uqff import limits
from uqff.core.model import Version
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, UnsupportedError, locate_errors
from uqff.formats.containers import merge_entries
from uqff.formats.safetensors.reading import Container
from uqff.quant.dtypes import U8, U32, DType
from uqff.records.families import LAYOUTS, WEIGHT, Slot, check_bias, find_family, make_weight
from uqff.records.versions import format_version

NEWEST = (1, 2, 0)
VERSION_ENTRIES = ("uqff.version.major", "uqff.version.minor", "uqff.version.patch")
FORMAT = "format"

SHARD_COUNT = "uqff.shard_count"
"""A metadata key of our own. Without it, nothing would show that the last shard is missing."""

SMALL_ENTRY_NBYTES = 16
"""Entries up to this size hold fields. They are read while opening, so they are fetched at once."""


def has_layers(container: Container) -> bool:
    """Tell whether the container is a UQFF 1.x shard: it has a version entry or a layer."""
    return any(
        name in VERSION_ENTRIES or name.endswith(".weight.format") for name in container.entries
    )


def _read_field(name: str, slot: Slot, dtype: DType, rule: str) -> Any:
    """Read an integer field. The field `shape` is a list of integers, and all others are one."""
    is_vector = name == "shape"
    if slot.dtype != dtype or len(slot.shape) != int(is_vector):
        found = f"{slot.dtype.name} {list(slot.shape)}"
        expected = f"a {dtype.name} {'vector' if is_vector else 'scalar'}"
        message = f"its entry {name} is {found}, not {expected}"
        raise InvalidError(rule, message, file=slot.span.source.name, offset=slot.span.offset)
    if is_vector:
        limits.RANK.check(slot.shape[0])
    values = np.frombuffer(slot.span.read_bytes(), f"<u{dtype.word_nbytes}")
    return values.reshape(slot.shape).tolist()


def _read_version(containers: Sequence[Container], findings: Findings) -> Version | None:
    """Read the version entries, which may be in any shard and must agree wherever they are."""
    numbers: dict[str, int] = {}
    for container in containers:
        for name in VERSION_ENTRIES:
            if name not in container.entries:
                continue
            with findings.guard(container.source.name):
                number = _read_field(name, container.entries[name], U32, "version-entries")
                if numbers.setdefault(name, number) != number:
                    message = f"{name} is {number}, and {numbers[name]} in another shard"
                    offset = container.entries[name].span.offset
                    raise InvalidError("version-entries", message, offset=offset)

    absent = [name for name in VERSION_ENTRIES if name not in numbers]
    if not absent:
        major, minor, patch = (numbers[name] for name in VERSION_ENTRIES)
        return major, minor, patch
    if not findings.errors:  # an earlier error may be the reason that they are absent
        message = (
            f"it lacks {', '.join(absent)}; "
            "if it is one shard of several, put them all in one folder"
        )
        findings.fail(InvalidError("version-entries", message, file=containers[0].source.name))
    return None


def _check_version(
    version: Version, containers: Sequence[Container], findings: Findings, allow_newer: bool
) -> None:
    def locate_entry(name: str) -> dict[str, Any]:
        span = next(shard.entries[name].span for shard in containers if name in shard.entries)
        return {"file": span.source.name, "offset": span.offset}

    major_entry, minor_entry, _ = VERSION_ENTRIES
    major, minor, _ = version
    newest_major, newest_minor, _ = NEWEST
    message = (
        f"it is UQFF {format_version(version)}, "
        f"and named layers are known from 1.0.0 to {format_version(NEWEST)}"
    )
    if major != newest_major:
        raise UnsupportedError("version-major", message, **locate_entry(major_entry))
    if minor <= newest_minor:
        return
    if not allow_newer:
        message += "; --allow-newer (allow_newer=True) tries anyway"
        raise UnsupportedError("version-minor", message, **locate_entry(minor_entry))
    findings.warn("version-minor", message, **locate_entry(minor_entry))


def _read_weight(key: str, slots: Mapping[str, Slot], file: str) -> View:
    """Make the weight of one layer from its entries, which are given by their last names.

    Errors are reported as faults of `file`, so they get an offset only from the entries in it.
    """
    offsets = {
        name: slot.span.offset for name, slot in slots.items() if slot.span.source.name == file
    }
    if FORMAT not in slots:
        raise InvalidError("layer-entries", "it has no entry weight.format, so its type is unknown")
    with locate_errors(offset=offsets.get(FORMAT)):
        family = find_family(_read_field(FORMAT, slots[FORMAT], U8, "layer-fields"))
    layout = LAYOUTS[family]
    expected = {FORMAT, *layout.fields, *layout.arrays}
    if slots.keys() != expected:
        faults = []
        if missing := expected - slots.keys():
            faults.append(f"lacks entries {sorted(missing)}")
        if unknown := slots.keys() - expected:
            faults.append(f"has the unknown entries {sorted(unknown)}")
        raise InvalidError("layer-entries", f"this {family.name} layer {' and '.join(faults)}")
    fields = {
        name: _read_field(name, slots[name], dtype, "layer-fields")
        for name, dtype in layout.fields.items()
    }
    return make_weight(family, fields, slots, f"{key}.weight", offsets)


def _group_entries(
    entries: Mapping[str, Slot],
) -> tuple[dict[str, dict[str, Slot]], dict[str, View]]:
    """Separate the entries of each layer, by the layer's key, from the plain tensors."""
    layers: dict[str, dict[str, Slot]] = defaultdict(dict)
    plain_tensors: dict[str, View] = {}
    for name, slot in entries.items():
        prefix, _, last_name = name.rpartition(".")
        if last_name == WEIGHT and prefix:
            layers[prefix][WEIGHT] = slot
        elif prefix.endswith(".weight"):
            layers[prefix.removesuffix(".weight")][last_name] = slot
        elif name not in VERSION_ENTRIES:
            plain_tensors[name] = slot.view(name)
    return layers, plain_tensors


def read_layers(
    containers: Sequence[Container], findings: Findings, *, allow_newer: bool = False
) -> tuple[dict[str, View], frozenset[str], Version | None]:
    """Read a set of shards. `allow_newer` makes a newer minor version a warning, not an error.

    Returns:
        All tensors by name, the keys of the layers among them, and the version.
    """
    for container in containers:
        spans = (slot.span for slot in container.entries.values())
        container.source.prefetch(
            (span.offset, span.nbytes) for span in spans if span.nbytes <= SMALL_ENTRY_NBYTES
        )
    version = _read_version(containers, findings)
    if version is not None:
        _check_version(version, containers, findings, allow_newer)

    layers, views = _group_entries(merge_entries(containers, findings, VERSION_ENTRIES))
    for key, slots in layers.items():
        file = next(iter(slots.values())).span.source.name
        with findings.guard(file, f"{key}.weight"):
            weight = _read_weight(key, slots, file)
            views[f"{key}.weight"] = weight
            if bias := views.get(f"{key}.bias"):
                check_bias(weight, bias.shape)
    return dict(sorted(views.items())), frozenset(layers), version
