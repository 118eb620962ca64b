"""Faults of a safetensors file. The shards of UQFF are such files too."""

from uqff.formats.safetensors.reading import FRAME_NBYTES
from uqff.formats.safetensors.writing import DIGESTS, format_compact_json
from uqff.testing.faults.fault import (
    CONTAINERS,
    Change,
    Edit,
    FaultTable,
    NoPlaceError,
    Victim,
)

TABLE = FaultTable()


def _find_last_entry(victim: Victim) -> str:
    """Return the name of the last entry that is not empty."""
    names = [name for name, slot in victim.container.entries.items() if slot.span.nbytes]
    if not names:
        raise NoPlaceError("a tensor")
    return names[-1]


@TABLE.add("huge-header", "limit-header", CONTAINERS)
def _claim_huge_header(victim: Victim) -> Change:
    """The header's length is given as a terabyte."""
    return victim.edit(Edit(0, FRAME_NBYTES, (10**12).to_bytes(FRAME_NBYTES, "little")))


@TABLE.add("broken-json", "json-valid", CONTAINERS)
def _break_json(victim: Victim) -> Change:
    """The header's JSON has a comma before its closing brace."""
    text = format_compact_json(victim.parse_header())
    return victim.edit(victim.replace_header(text[:-1] + ",}"))


@TABLE.add("duplicate-key", "json-unique-keys", CONTAINERS)
def _repeat_entry(victim: Victim) -> Change:
    """The header lists one entry twice."""
    header, name = victim.parse_header(), _find_last_entry(victim)
    whole, again = format_compact_json(header), format_compact_json({name: header[name]})
    return victim.edit(victim.replace_header(f"{whole[:-1]},{again[1:]}"))


@TABLE.add("unknown-dtype", "type-known", CONTAINERS)
def _rename_dtype(victim: Victim) -> Change:
    """An entry has the dtype F17."""
    header = victim.parse_header()
    header[_find_last_entry(victim)]["dtype"] = "F17"
    return victim.edit(victim.replace_header(header))


@TABLE.add("wrong-shape", "entry-size", CONTAINERS)
def _double_shape(victim: Victim) -> Change:
    """An entry's shape calls for twice the bytes that it has."""
    header = victim.parse_header()
    header[_find_last_entry(victim)]["shape"].insert(0, 2)
    return victim.edit(victim.replace_header(header))


@TABLE.add("overlapping-entries", "payloads-tile", CONTAINERS)
def _overlap_entries(victim: Victim) -> Change:
    """The last entry starts one byte before the end of another."""
    header = victim.parse_header()
    entry = header[_find_last_entry(victim)]
    if not entry["data_offsets"][0]:
        raise NoPlaceError("two tensors")
    entry["data_offsets"] = [offset - 1 for offset in entry["data_offsets"]]
    return victim.edit(victim.replace_header(header))


@TABLE.add("trailing-bytes", "payloads-tile", CONTAINERS)
def _append_bytes(victim: Victim) -> Change:
    """Eight bytes follow the last entry."""
    return victim.edit(Edit(victim.source.size, 0, bytes(8)))


@TABLE.add("flipped-bit", "digests-match", ["sharded", "uqff"])
def _flip_bit(victim: Victim) -> Change:
    """One bit of a weight is flipped, which only its digest shows."""
    tensors = victim.list_tensors()
    if DIGESTS not in (victim.container.metadata or {}) or not tensors:
        raise NoPlaceError("a tensor with a digest, which only this library writes")
    payload = max((view.main for view in tensors), key=lambda span: span.nbytes)
    offset = payload.offset + payload.nbytes // 4 * 2  # the low byte, should it be a float
    [byte] = victim.source.read_bytes(offset, 1)
    return victim.edit(Edit(offset, 1, bytes([byte ^ 1])))
