"""The claims of a safetensors file, and of the UQFF layers and records within one.

Nothing is judged here. Whatever can be made out is listed, and the rest is left without a claim.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from uqff import limits
from uqff.errors import UqffError
from uqff.formats.safetensors.members import Member, list_members
from uqff.formats.safetensors.reading import FRAME_NBYTES, METADATA, is_u64_list
from uqff.jobs.bytemap.claims import MAX_TEXT_NBYTES, Claim, Claims, Contents, name_item
from uqff.quant.dense import DATA
from uqff.quant.types import DENSE_TYPES
from uqff.records.cursors import Cursor
from uqff.records.schemas import LayerRecord
from uqff.storage.source import Source, Span

KnownParts = Mapping[tuple[int, int], Contents]
"""The parts of a UQFF model's tensors, by the offset and the length that each has in one file."""

_HEADER_READ_NBYTES = 1 << 20
_NEVER_IN_JSON = re.compile(rb"[\x00-\x08]")
_CLOSING_BRACES = re.compile(rb"(?:[ \t\r\n]*\})*")


def _read_header(source: Source, length: int) -> bytes:
    """Read a header. If its length is false, stop soon after the bytes cease to be text."""
    stop = min(source.size, FRAME_NBYTES + min(length, limits.HEADER_NBYTES.maximum))
    chunks = []
    for start in range(FRAME_NBYTES, stop, _HEADER_READ_NBYTES):
        chunks.append(source.read_bytes(start, min(_HEADER_READ_NBYTES, stop - start)))
        if _NEVER_IN_JSON.search(chunks[-1]):
            break
    return b"".join(chunks)


def _parse_value(header: bytes, member: Member) -> Any:
    text = header[member.value_start : member.stop].decode(errors="replace")
    return json.loads(text, parse_constant=str)


def _name_members(header: bytes, members: list[Member]) -> Iterator[tuple[str, Member]]:
    """Yield the members that get a span, with their paths. The metadata has one for each key."""
    for member in members:
        path = name_item("header", member.name)
        keys = []
        if member.name == METADATA:
            keys = list(list_members(header[: member.stop], member.value_start))
        if not keys:
            yield path, member
        for number, key in enumerate(keys):
            yield name_item(path, key.name), key if number else key._replace(start=member.start)


def _claim_header(header: bytes, members: list[Member], length: int) -> Iterator[Claim]:
    """Give each member its text, with the punctuation that follows. The first gets the brace."""
    named = list(_name_members(header, members))
    closing = _CLOSING_BRACES.match(header, members[-1].stop if members else 0)
    end = closing.end() if closing else 0
    bounds = [0, *(member.start for _, member in named[1:]), end]
    for (path, member), start, stop in zip(named, bounds, bounds[1:], strict=False):
        is_small = member.stop - member.value_start <= MAX_TEXT_NBYTES
        value = _parse_value(header, member) if is_small else None
        yield Claim(FRAME_NBYTES + start, stop - start, path, value)
    rest = header[end:].strip()
    path = "header.padding" if not rest else "header" if rest == b"{}" else "header.unparsed"
    yield Claim(FRAME_NBYTES + end, length - end, path)


def _locate_payload(fields: Any, payload_offset: int) -> tuple[int, int] | None:
    offsets = fields.get("data_offsets") if isinstance(fields, dict) else None
    if not is_u64_list(offsets) or len(offsets) != 2:
        return None
    return payload_offset + offsets[0], offsets[1] - offsets[0]


def _describe_dense(name: str, fields: Mapping[str, Any]) -> Contents | None:
    codec, shape = DENSE_TYPES.get(str(fields.get("dtype")).lower()), fields.get("shape")
    if codec is None or not is_u64_list(shape) or len(shape) > limits.RANK.maximum:
        return None
    return Contents(name, codec, tuple(shape), DATA)


def _claim_record(path: str, entry: Span, known: KnownParts) -> Iterator[Claim]:
    """List the fields of a layer record, as its schema passes over them."""
    source, position, stop = entry.source, entry.offset, entry.offset + entry.nbytes
    cursor = Cursor(source, position, max(position, min(stop, source.size)))
    with contextlib.suppress(UqffError):
        cursor.parse(LayerRecord)
    for name, offset, nbytes, value in cursor.fields:
        field_path = f"{path}.{name.removeprefix('body.')}"
        if isinstance(value, Span):
            yield Claim(offset, nbytes, field_path, contents=known.get((offset, nbytes)))
        else:
            yield Claim(offset, nbytes, field_path, str(value) if isinstance(value, str) else value)
        position = offset + nbytes
    # After a fault, the cursor still stands in the field that it could not finish.
    rest = cursor.path.removeprefix("body.") or "trailing"
    yield Claim(position, stop - position, f"{path}.{rest}")


def list_container_claims(source: Source, known: KnownParts, may_hold_records: bool) -> Claims:
    """List the claims of a file. `may_hold_records` says that numbered entries are records."""
    length = int.from_bytes(source.read_bytes(0, min(source.size, FRAME_NBYTES)), "little")
    header = _read_header(source, length)
    if header.strip() and not header.lstrip().startswith(b"{"):
        return Claims("unknown", [], is_header_whole=False)

    members = list(list_members(header))
    claims = [Claim(0, FRAME_NBYTES, "header_length", length)]
    claims += _claim_header(header, members, length)
    is_header_whole = claims[-1].path != "header.unparsed"
    for member in members:
        fields = None if member.name == METADATA else _parse_value(header, member)
        if (place := _locate_payload(fields, FRAME_NBYTES + length)) is None:
            continue
        path = name_item("data", member.name)
        if may_hold_records and member.name.isdigit():
            claims += _claim_record(path, Span(source, *place), known)
        else:
            contents = known.get(place) or _describe_dense(member.name, fields or {})
            claims.append(Claim(*place, path, contents=contents))
    return Claims("safetensors", claims, is_header_whole=is_header_whole)
