"""UQFF 0.x: safetensors shards whose numbered entries each hold one layer record."""

import re
from collections.abc import Sequence

from uqff.core.model import Version
from uqff.core.view import View
from uqff.errors import Findings, InvalidError
from uqff.formats.containers import merge_entries
from uqff.formats.safetensors.reading import Container
from uqff.quant.dtypes import U8
from uqff.records.parsing import Cursor, parse_layer

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


def has_numbered_entries(container: Container) -> bool:
    return bool(container.entries) and all(
        name.isascii() and name.isdigit() for name in container.entries
    )


def starts_with_record(container: Container) -> bool:
    """Tell records from other tensors that happen to have numbers for names."""
    dtype, shape, span = next(iter(container.entries.values()))
    head = span.source.read_bytes(span.offset, min(span.nbytes, 5))
    return (
        dtype == U8
        and len(shape) == 1
        and re.fullmatch(rb"(?s).[\x01-\x09]\0\0[\0-\x06]", head) is not None
    )


def read_records(
    containers: Sequence[Container], findings: Findings
) -> tuple[dict[str, View], Version | None]:
    """Return the layers as `<index>.weight` and `<index>.bias`, and the highest version among them."""
    entries = merge_entries(containers, findings)
    for container in containers:
        container.source.prefetch(
            (slot.span.offset, min(slot.span.nbytes, 64)) for slot in container.entries.values()
        )
    views: dict[str, View] = {}
    versions = []
    for name in sorted(entries, key=lambda name: (len(name), name)):
        dtype, shape, (source, offset, nbytes) = entries[name]
        with findings.guard(source.name, name):
            if not _INDEX.fullmatch(name) or dtype != U8 or len(shape) != 1:
                raise InvalidError(
                    "record-entry",
                    "an entry of a 0.x file must be a U8 vector named by a plain number",
                )
            cursor = Cursor(source, offset, offset + nbytes)
            version, weight, bias = parse_layer(cursor, findings, f"{name}.weight")
            if spare := cursor.stop - cursor.position:
                findings.warn(
                    "record-fills-entry",
                    f"{spare:,} bytes follow the record",
                    file=source.name,
                    tensor=name,
                )
            versions.append(version)
            views[f"{name}.weight"] = weight
            if bias is not None:
                views[f"{name}.bias"] = bias.view(f"{name}.bias")
    gap = next((number for number in range(len(entries)) if str(number) not in entries), None)
    if gap is not None and not findings.errors:
        message = f"record {gap} is missing, so a shard is absent or the writer skipped a layer; get all the shards"
        findings.fail(InvalidError("records-contiguous", message, file=containers[0].source.name))
    return views, max(versions, default=None)
