"""Reading the shards of UQFF 0.x.

A shard is a safetensors container. Its entries are byte vectors named "0", "1" and so on, and each
holds one layer record (see `uqff.records`). The files do not say which layer a number stands for,
so the tensors keep their numbers here.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from uqff.core.model import Version
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, locate_errors
from uqff.formats.containers import merge_entries
from uqff.formats.safetensors.reading import Container
from uqff.quant.dtypes import U8
from uqff.records.families import Slot

if TYPE_CHECKING:
    from uqff.records.parsing import ParsedLayer

_RECORD_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
# A record starts with any patch number, a minor from 1 to 9, the major 0, and a known layer kind.
_RECORD_START = re.compile(rb".[\x01-\x09]\0\0[\0-\x06]", re.DOTALL)
_RECORD_START_NBYTES = 5
_PREFETCH_NBYTES = 64  # enough for the fields at the front of a record


def has_numbered_entries(container: Container) -> bool:
    """Tell whether the container has entries, and all of their names are numbers."""
    names = container.entries
    return bool(names) and all(name.isascii() and name.isdigit() for name in names)


def starts_with_record(container: Container) -> bool:
    """Tell whether the first entry is a record, and not just a tensor with a number for a name."""
    dtype, shape, span = next(iter(container.entries.values()))
    head = span.source.read_bytes(span.offset, min(span.nbytes, _RECORD_START_NBYTES))
    return dtype == U8 and len(shape) == 1 and _RECORD_START.fullmatch(head) is not None


def _read_record(name: str, slot: Slot, findings: Findings) -> "ParsedLayer":
    from uqff.records.cursors import Cursor  # construct takes long to import
    from uqff.records.parsing import parse_layer

    if not _RECORD_NUMBER.fullmatch(name) or slot.dtype != U8 or len(slot.shape) != 1:
        message = "an entry of a 0.x file must be a U8 vector named by a plain number"
        raise InvalidError("record-entry", message)
    source, offset, nbytes = slot.span
    cursor = Cursor(source, offset, offset + nbytes)
    layer = parse_layer(cursor, findings, f"{name}.weight")
    unread_nbytes = cursor.stop - cursor.position
    if unread_nbytes:
        message = f"{unread_nbytes:,} bytes follow the record"
        findings.warn(
            "record-fills-entry", message, file=source.name, tensor=name, offset=cursor.position
        )
    return layer


def _check_no_number_missing(entries: Mapping[str, Slot], file: str, findings: Findings) -> None:
    for number in range(len(entries)):
        if str(number) not in entries:
            message = (
                f"record {number} is missing, so a shard is absent or the writer skipped a layer; "
                "get all the shards"
            )
            findings.fail(InvalidError("records-contiguous", message, file=file))
            return


def read_records(
    containers: Sequence[Container], findings: Findings
) -> tuple[dict[str, View], Version | None]:
    """Read the records of a set of shards, without their payloads.

    Returns:
        The tensors, named `<number>.weight` and `<number>.bias`, and the highest version that any
        record has.
    """
    entries = merge_entries(containers, findings)
    for container in containers:
        spans = (slot.span for slot in container.entries.values())
        container.source.prefetch(
            (span.offset, min(span.nbytes, _PREFETCH_NBYTES)) for span in spans
        )

    views: dict[str, View] = {}
    versions = []
    in_numeric_order = sorted(entries, key=lambda name: (len(name), name))
    for name in in_numeric_order:
        slot = entries[name]
        with findings.guard(slot.span.source.name, name), locate_errors(offset=slot.span.offset):
            layer = _read_record(name, slot, findings)
            versions.append(layer.version)
            views[f"{name}.weight"] = layer.weight
            if layer.bias is not None:
                views[f"{name}.bias"] = layer.bias.view(f"{name}.bias")

    if not findings.errors:  # after an earlier error, a gap would only be its echo
        _check_no_number_missing(entries, containers[0].source.name, findings)
    return views, max(versions, default=None)
