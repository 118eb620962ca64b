"""The layout of one safetensors file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from uqff import limits
from uqff._version import __version__
from uqff.core.plan import OutputFile, PartOf, Piece, measure_piece
from uqff.core.view import View
from uqff.errors import ArgumentError, locate_errors
from uqff.formats.safetensors.reading import FRAME_NBYTES, METADATA, Frame
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA
from uqff.quant.dtypes import DTYPES, DType
from uqff.storage.buffers import padded

PRODUCER, DIGESTS = "uqff.producer", "uqff.digests"
SPARE_NBYTES = 4096  # of header, so that `edit` need not move the payload

_RANKS = {dtype: rank for rank, dtype in enumerate(DTYPES.values())}


class Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    pieces: Sequence[Piece]

    @classmethod
    def of_view(cls, name: str, view: View) -> "Entry":
        """The entry of a dense view."""
        return cls(name, view.dtype, view.shape, [PartOf(view, DATA)])

    @property
    def nbytes(self) -> int:
        return sum(map(measure_piece, self.pieces))


def sort_like_safetensors(entries: Iterable[Entry]) -> list[Entry]:
    """The reference writer's order. With the widest dtype first, every payload is aligned."""
    return sorted(entries, key=lambda entry: (-_RANKS[entry.dtype], entry.name))


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def describe(dtype: DType, shape: Shape, offset: int, nbytes: int) -> dict[str, Any]:
    return {
        "dtype": dtype.name.upper(),
        "shape": list(shape),
        "data_offsets": [offset, offset + nbytes],
    }


def encode_header(index: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    front = {} if metadata is None else {METADATA: dict(sorted(metadata.items()))}
    return compact({**front, **index}).encode()


def frame_header(header: bytes, payload_offset: int) -> bytes:
    """Everything before the payloads: the length, and the JSON padded with spaces."""
    length = payload_offset - FRAME_NBYTES
    limits.HEADER_NBYTES.check(length)
    prefix: bytes = Frame.build({"header_length": length})
    return prefix + header.ljust(length)


def drop_own_keys(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The keys that carry over from a source. `uqff.*` keys describe one file, and are computed on every write."""
    return {
        key: value
        for key, value in metadata.items()
        if isinstance(value, str) and not key.startswith("uqff.")
    }


def stamp(metadata: Mapping[str, str] | None, digests: Mapping[str, str]) -> dict[str, str]:
    return {**(metadata or {}), PRODUCER: f"uqff {__version__}", DIGESTS: compact(dict(digests))}


def lay_out(
    name: str,
    entries: Sequence[Entry],
    metadata: Mapping[str, str] | None = None,
    *,
    stamped: bool = False,
) -> OutputFile:
    """Place entries in the order given. A `stamped` file also has our producer and digest keys, and spare room."""
    limits.TENSOR_COUNT.check(len(entries), file=name)
    index: dict[str, Any] = {}
    offset = 0
    for entry in entries:
        if entry.name in index or entry.name == METADATA:
            raise ArgumentError(f"{name} cannot hold a second entry named {entry.name!r}")
        with locate_errors(name, entry.name):
            limits.NAME_LENGTH.check(len(entry.name))
            limits.check_shape(entry.shape)
        index[entry.name] = describe(entry.dtype, entry.shape, offset, entry.nbytes)
        offset = index[entry.name]["data_offsets"][1]

    def text(digests: Mapping[str, str]) -> bytes:
        return encode_header(index, stamp(metadata, digests) if stamped else metadata)

    spare, multiple = (SPARE_NBYTES, 64) if stamped else (0, 8)
    start = padded(FRAME_NBYTES + len(text(dict.fromkeys(index, "0" * 64))) + spare, multiple)
    limits.HEADER_NBYTES.check(start - FRAME_NBYTES, file=name)
    file = OutputFile(name, start, header=lambda digests: frame_header(text(digests), start))
    for entry in entries:
        at = file.nbytes
        for piece in entry.pieces:
            file.append(piece)
        if stamped:
            file.hashed[entry.name] = (at, file.nbytes - at)
    return file
