"""The files of a PyTorch distributed checkpoint (DCP).

Each rank saves the *pieces* of tensors that it holds into a safetensors file of its own. A
metadata key gives the *corner* of each piece: the index of its first element in the whole tensor.
This module reads and writes that key, and `joining` puts the pieces together.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uqff import limits
from uqff.errors import MalformedError, locate_errors, quote
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.reading import FRAME_NBYTES, Container, is_u64_list
from uqff.formats.safetensors.tiling import Box, make_box
from uqff.records.families import Slot
from uqff.storage.folder import Folder
from uqff.storage.source import Span

SHARDING = "DCP_SHARDING_INFO"
RANK_FILE = re.compile(r"shard-(?P<rank>[0-9]{5,})-(?!of-)(?P<group>.*)\.safetensors", re.S)
"""The names that torch gives these files. They count the ranks from 1."""

_ONCE_IN_EACH_ENTRY = b'"data_offsets"'
_SHORTEST_ENTRY_NBYTES = len('"":{"dtype":"U8","shape":[],"data_offsets":[0,1]}')


def name_rank_file(rank: int) -> str:
    """Return the name that torch gives the file of a rank. `rank` counts from 0."""
    return f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"


def make_sharding_metadata(corners: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Return the metadata of a rank's file, given the corner of each of its pieces."""
    sharding = {name: {"saved_offsets": list(corners[name])} for name in sorted(corners)}
    return {"format": "pt", "DCP_VERSION": "1.0", SHARDING: json.dumps(sharding)}


def has_sharding(container: Container) -> bool:
    """Tell whether the file says where its pieces lie."""
    return SHARDING in (container.metadata or {})


def check_piece_count(folder: Folder, names: Sequence[str]) -> None:
    """Refuse too many pieces before any header is parsed, as they would not fit into memory.

    This counts in the headers' text, and only if they are long enough to hold that many.
    """
    headers = []
    for name in filter(folder.has, names):
        source = folder.open(name)
        nbytes = int.from_bytes(source.read_bytes(0, min(source.size, FRAME_NBYTES)), "little")
        if nbytes <= min(limits.HEADER_NBYTES.maximum, source.size - FRAME_NBYTES):
            headers.append((name, Span(source, FRAME_NBYTES, nbytes)))
    most_entries = sum(header.nbytes for _, header in headers) // _SHORTEST_ENTRY_NBYTES
    if most_entries <= limits.DCP_PIECES.maximum:
        return
    count = 0
    for name, header in headers:
        text = header.read_bytes()
        if RANK_FILE.fullmatch(name) or SHARDING.encode() in text:
            count += text.count(_ONCE_IN_EACH_ENTRY)
    limits.DCP_PIECES.check(count, file=folder.name)


class RankPiece(NamedTuple):
    """A piece of a tensor: where its bytes are, and which box of the whole tensor they fill."""

    slot: Slot
    box: Box

    @property
    def file(self) -> str:
        return self.slot.span.source.name


def _read_corner(sharding: Mapping[str, Any], name: str, axis_count: int, file: str) -> list[int]:
    description = sharding.get(name)
    corner = description.get("saved_offsets") if isinstance(description, dict) else None
    if not is_u64_list(corner) or len(corner) != axis_count:
        message = (
            f"{SHARDING} must give it {axis_count} unsigned saved_offsets, "
            f"and has {quote(description, 60)}"
        )
        raise MalformedError("dcp-sharding", message, file=file, tensor=name)
    return corner


def read_pieces(container: Container) -> Iterator[tuple[str, RankPiece]]:
    """Yield each piece in a file, with the name of its tensor.

    In a file without the sharding key every piece lies at the origin, which is how torch reads it.
    """
    file = container.source.name
    text = (container.metadata or {}).get(SHARDING)
    with locate_errors(file):
        sharding = None if text is None else parse_object(text, SHARDING)
    for name, slot in container.entries.items():
        if sharding is None:
            corner = [0] * len(slot.shape)
        else:
            corner = _read_corner(sharding, name, len(slot.shape), file)
        yield name, RankPiece(slot, make_box(corner, slot.shape))
