"""Faults in the layers and versions of UQFF, both 0.x and 1.x."""

from uqff.formats.uqff1.reading import NEWEST, VERSION_ENTRIES
from uqff.records.cursors import Cursor, ParsedField
from uqff.records.schemas import LayerRecord
from uqff.testing.faults.fault import EXPORTS, Change, FaultTable, NoPlaceError, Victim

TABLE = FaultTable()

_MAJOR, _MINOR, _ = VERSION_ENTRIES
_UNKNOWN_NUMBER = 99


def _find_entry(victim: Victim, suffix: str) -> str:
    for name in victim.container.entries:
        if name.endswith(suffix):
            return name
    raise NoPlaceError(f"an entry named *{suffix}")


def _set_entry(victim: Victim, suffix: str, number: int) -> Change:
    """Set the first integer of a 1.x entry."""
    dtype, _, span = victim.container.entries[_find_entry(victim, suffix)]
    return victim.overwrite(span.offset, number.to_bytes(dtype.word_nbytes, "little"))


def _find_field(victim: Victim, suffix: str | tuple[str, ...]) -> ParsedField:
    """Return the first field of the file's first 0.x record whose path has this ending."""
    for name, (_, _, span) in victim.container.entries.items():
        if name.isdigit():
            cursor = Cursor(span.source, span.offset, span.offset + span.nbytes)
            cursor.parse(LayerRecord)
            return next(field for field in cursor.fields if field.path.endswith(suffix))
    raise NoPlaceError("a record")


def _set_field(victim: Victim, suffix: str | tuple[str, ...], number: int) -> Change:
    """Set an integer field of a 0.x record."""
    field = _find_field(victim, suffix)
    return victim.overwrite(field.offset, number.to_bytes(field.nbytes, "little"))


@TABLE.add("newer-major", "version-major", EXPORTS)
def _raise_major(victim: Victim) -> Change:
    """The major version is 99."""
    if victim.model.has_records:
        return _set_field(victim, "version.major", _UNKNOWN_NUMBER)
    return _set_entry(victim, _MAJOR, _UNKNOWN_NUMBER)


@TABLE.add("newer-minor", "version-minor", ["uqff"])
def _raise_minor(victim: Victim) -> Change:
    """The minor version is one above the newest."""
    return _set_entry(victim, _MINOR, NEWEST[1] + 1)


@TABLE.add("missing-version", "version-entries", ["uqff"])
def _drop_version(victim: Victim) -> Change:
    """The entry of the major version is missing."""
    return victim.drop_entry(_find_entry(victim, _MAJOR))


@TABLE.add("unknown-layer-kind", "type-known", EXPORTS)
def _change_kind(victim: Victim) -> Change:
    """A layer is of the kind 99."""
    if victim.model.has_records:
        return _set_field(victim, "kind", _UNKNOWN_NUMBER)
    return _set_entry(victim, ".weight.format", _UNKNOWN_NUMBER)


@TABLE.add("missing-layer-entry", "layer-entries", ["uqff"])
def _drop_kind(victim: Victim) -> Change:
    """A layer lacks the entry that gives its kind."""
    return victim.drop_entry(_find_entry(victim, ".weight.format"))


@TABLE.add("truncated-record", "record-complete", ["uqff-0"])
def _overstate_length(victim: Victim) -> Change:
    """A record gives its payload a length that reaches past the record's end."""
    return _set_field(victim, ("data_length", "byte_length", "num_blocks"), 2**32 - 1)


@TABLE.add("missing-record", "records-contiguous", ["uqff-0"])
def _drop_record(victim: Victim) -> Change:
    """Record 1 is missing, which leaves a gap in the numbers."""
    if "1" not in victim.container.entries or len(victim.model.layers) < 3:
        raise NoPlaceError("record 1 of at least three")
    return victim.drop_entry("1")
