"""Planning one safetensors file whose entries are all known in advance.

A plain file has the same bytes as the reference writer would give it. A *stamped* file has more in
its metadata: our name and version, and a SHA-256 digest of each payload. Its header also has spare
room for later edits.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from uqff import limits
from uqff._version import __version__
from uqff.core.plan import OutputFile, PartOf, Piece, measure_piece
from uqff.core.view import View
from uqff.errors import ArgumentError, locate_errors
from uqff.formats.safetensors.reading import FRAME_NBYTES, METADATA
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA
from uqff.quant.dtypes import DTYPES, DType
from uqff.storage.buffers import padded

# The metadata keys of a stamped file.
PRODUCER = "uqff.producer"
DIGESTS = "uqff.digests"

SPARE_NBYTES = 4096
"""The room that a stamped header keeps free, so that `edit` need not move the payloads."""

_PLAIN_ALIGNMENT = 8
_STAMPED_ALIGNMENT = 64
_BLANK_DIGEST = "0" * 64  # takes as much room as a real one
_DTYPE_ORDER = {dtype: position for position, dtype in enumerate(DTYPES.values())}


class Entry(NamedTuple):
    """A tensor that is to be written. Its payload is its pieces, one after the other."""

    name: str
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]

    @classmethod
    def of_view(cls, name: str, view: View) -> "Entry":
        """Make the entry for a dense view."""
        return cls(name, view.dtype, view.shape, [PartOf(view, DATA)])

    @property
    def nbytes(self) -> int:
        return sum(map(measure_piece, self.pieces))


def sort_like_safetensors(entries: Iterable[Entry]) -> list[Entry]:
    """Sort as the reference writer does. The widest dtype is first, which aligns every payload."""
    return sorted(entries, key=lambda entry: (-_DTYPE_ORDER[entry.dtype], entry.name))


def format_compact_json(value: Any) -> str:
    """Write JSON as the reference writer does, without spaces or needless escapes."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def describe_entry(dtype: DType, shape: Shape, offset: int, nbytes: int) -> dict[str, Any]:
    """Return what a header says of one entry. `offset` counts from the end of the header."""
    return {
        "dtype": dtype.name.upper(),
        "shape": list(shape),
        "data_offsets": [offset, offset + nbytes],
    }


def encode_header(descriptions: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    """Return a header's JSON: the metadata, sorted by key, and then the entries' descriptions."""
    front = {} if metadata is None else {METADATA: dict(sorted(metadata.items()))}
    return format_compact_json({**front, **descriptions}).encode()


def frame_header(header: bytes, payload_offset: int) -> bytes:
    """Return all the bytes before the payloads: the length, and the JSON padded with spaces."""
    length = payload_offset - FRAME_NBYTES
    limits.HEADER_NBYTES.check(length)
    frame = length.to_bytes(FRAME_NBYTES, "little")
    return frame + header.ljust(length)


def choose_payload_offset(header_nbytes: int, *, stamped: bool) -> int:
    """Return where the payloads start behind a header whose JSON has this length."""
    if stamped:
        return padded(FRAME_NBYTES + header_nbytes + SPARE_NBYTES, _STAMPED_ALIGNMENT)
    return padded(FRAME_NBYTES + header_nbytes, _PLAIN_ALIGNMENT)


def drop_own_keys(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the metadata that carries over from a source to a new file.

    That is every string except those under `uqff.*`, which describe one file and are made anew.
    """
    return {
        key: value
        for key, value in metadata.items()
        if isinstance(value, str) and not key.startswith("uqff.")
    }


def stamp_metadata(
    metadata: Mapping[str, str] | None, digests: Mapping[str, str]
) -> dict[str, str]:
    """Return the metadata with our producer key and the payloads' digests added."""
    return {
        **(metadata or {}),
        PRODUCER: f"uqff {__version__}",
        DIGESTS: format_compact_json(dict(digests)),
    }


def _describe_entries(file_name: str, entries: Sequence[Entry]) -> dict[str, Any]:
    limits.TENSOR_COUNT.check(len(entries), file=file_name)
    descriptions: dict[str, Any] = {}
    offset = 0
    for entry in entries:
        if entry.name in descriptions or entry.name == METADATA:
            raise ArgumentError(f"{file_name} cannot hold a second entry named {entry.name!r}")
        with locate_errors(file_name, entry.name):
            limits.NAME_LENGTH.check(len(entry.name))
            limits.check_shape(entry.shape)
        nbytes = entry.nbytes
        descriptions[entry.name] = describe_entry(entry.dtype, entry.shape, offset, nbytes)
        offset += nbytes
    return descriptions


def lay_out(
    name: str,
    entries: Sequence[Entry],
    metadata: Mapping[str, str] | None = None,
    *,
    stamped: bool = False,
) -> OutputFile:
    """Plan the file `name`, with its payloads in the order of `entries`.

    Raises:
        ArgumentError: Two entries have the same name, or one is named `__metadata__`.
        LimitError: A reader would refuse the header for its size, or for a name or shape in it.
    """
    descriptions = _describe_entries(name, entries)

    def encode(digests: Mapping[str, str]) -> bytes:
        all_metadata = stamp_metadata(metadata, digests) if stamped else metadata
        return encode_header(descriptions, all_metadata)

    # The digests are known only once the payloads are written, but their length is known now.
    draft = encode(dict.fromkeys(descriptions, _BLANK_DIGEST))
    payload_offset = choose_payload_offset(len(draft), stamped=stamped)
    limits.HEADER_NBYTES.check(payload_offset - FRAME_NBYTES, file=name)

    def build_header(digests: Mapping[str, str]) -> bytes:
        return frame_header(encode(digests), payload_offset)

    file = OutputFile(name, payload_offset, header=build_header)
    for entry in entries:
        start = file.nbytes
        for piece in entry.pieces:
            file.append(piece)
        if stamped:
            file.hashed[entry.name] = (start, file.nbytes - start)
    return file
