"""The plan of an output, which says where every byte will go before any weight is read.

Sizes follow from shapes and types alone. So a format's writer does not write: it lays *pieces* out
in an `OutputFile`, and the `execution` package fills that in, in any order and on any number of
threads. A piece is either fixed bytes, or one part of a view.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from uqff.core.view import View
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.source import Span


class PartOf(NamedTuple):
    """A reference to one part of a view, such as its scales, whose bytes are read later."""

    view: View
    part: str


Piece: TypeAlias = bytes | PartOf
"""A stretch of an output file."""

Hashed: TypeAlias = str | Span
"""What a digest is taken of: an entry of the output, by its name, or a payload of a source."""


def measure_piece(piece: Piece) -> int:
    """Return how many bytes a piece takes."""
    if isinstance(piece, bytes):
        return len(piece)
    return piece.view.parts[piece.part].nbytes


def stream_pieces(pieces: Iterable[Piece]) -> Iterator[Bytes]:
    """Yield the bytes of the pieces in order, for a destination that cannot seek."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield as_bytes(piece)
        else:
            yield from _stream_part(piece.view, piece.part)


def _stream_part(view: View, wanted: str) -> Iterator[Bytes]:
    """Yield the bytes of one part in order, and a unit at a time where that is possible."""
    if view.parts[wanted].lanes > 1:
        # Every unit has bytes in every lane, so the part is in order only once it is whole.
        yield view.read_parts()[wanted]
        return
    for start in view.list_units():
        yield from (data for name, _, data in view.read_unit(start) if name == wanted)


@dataclass(slots=True)
class OutputFile:
    """A file that is yet to be filled. Any bytes that nothing here covers are zero.

    Attributes:
        name: Its name within the output folder.
        nbytes: Its size.
        placements: For each view, the names of its parts with their offsets in the file.
        constants: The fixed bytes, each after its offset in the file.
        hashed: The offset and the length of each entry whose SHA-256 the header needs.
        header: A function from those digests to the bytes at offset 0, which are written last.
        complete_header: A function that puts into those bytes what planning has left blank.
        hashed_sources: The payloads of sources to hash too. Each has the placed view that reads
            it, and is hashed just after that view is written.
        review: A function from all the digests, of entries and of sources, to warnings.
    """

    name: str
    nbytes: int = 0
    placements: dict[View, list[tuple[str, int]]] = field(default_factory=dict)
    constants: list[tuple[int, bytes]] = field(default_factory=list)
    hashed: dict[str, tuple[int, int]] = field(default_factory=dict)
    header: Callable[[Mapping[str, str]], bytes] = lambda _: b""
    complete_header: Callable[[bytes], bytes] = lambda header: header
    hashed_sources: dict[Span, View] = field(default_factory=dict)
    review: Callable[[Mapping[Hashed, str]], list[str]] = lambda _: []

    @classmethod
    def of_bytes(cls, name: str, content: bytes) -> "OutputFile":
        """Plan a file whose whole content is known already, such as a config."""
        return cls(name, len(content), constants=[(0, content)])

    def is_at(self, path: Path) -> bool:
        """Return whether a small file, such as a config, exists with exactly these bytes."""
        is_one_constant = not self.placements and len(self.constants) == 1
        if not is_one_constant or not path.is_file() or path.stat().st_size != self.nbytes:
            return False
        offset, content = self.constants[0]
        return offset == 0 and content == path.read_bytes()

    def append(self, piece: Piece) -> None:
        """Place a piece at the end of the file."""
        if isinstance(piece, bytes):
            self.constants.append((self.nbytes, piece))
        else:
            self.placements.setdefault(piece.view, []).append((piece.part, self.nbytes))
        self.nbytes += measure_piece(piece)


@dataclass(frozen=True, slots=True)
class WrittenFile:
    """A file that a job has written, or that a dry run would write.

    Attributes:
        name: Its name within the output folder.
        nbytes: Its size.
    """

    name: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class Dropped:
    """A tensor of the source that the output does not hold.

    Attributes:
        name: Its name in the source.
        reason: Why it was left out.
    """

    name: str
    reason: str


@dataclass(frozen=True, slots=True)
class Outputs:
    """Everything that a job does to its output folder.

    Attributes:
        files: The files to write, in the order in which they appear in the folder.
        stale: The names of files that belong to an earlier output, and are removed with it.
        amended: The names of files that are replaced even without `force`.
        variants: For each variant, the weight files that it needs, which may be in the folder
            already. Only the targets that `quantize` writes for fill this in.
        replan: Lays the files out again, for a folder that has changed since they were planned.
        find_faults: Reads the source to find what will make the output wrong, and returns the
            messages. It is told whether the job is strict, and is not called in a dry run.
    """

    files: Sequence[OutputFile]
    stale: Sequence[str] = ()
    amended: frozenset[str] = frozenset()
    variants: Sequence[Sequence[OutputFile]] = ()
    replan: Callable[[], "Outputs"] | None = None
    find_faults: Callable[[bool], list[str]] = lambda _: []

    @property
    def written(self) -> tuple[WrittenFile, ...]:
        """The names and sizes of the files, as a job's result lists them."""
        return tuple(WrittenFile(file.name, file.nbytes) for file in self.files)
