"""What a format's writer returns: a file's every offset, known before any weight is read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from uqff.core.view import View
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.source import Span


class PartOf(NamedTuple):
    """The bytes of one part of a view."""

    view: View
    part: str


Piece: TypeAlias = bytes | PartOf
Hashed: TypeAlias = str | Span  # an entry of the output, or a payload of a source


def measure_piece(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.view.parts[piece.part].nbytes


def stream_pieces(pieces: Iterable[Piece]) -> Iterator[Bytes]:
    """The bytes of pieces in order, for a target that cannot seek."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield as_bytes(piece)
        elif piece.view.parts[piece.part].lanes > 1:
            yield piece.view.read_parts()[piece.part]
        else:
            for start in piece.view.list_units():
                yield from (
                    data for name, _, data in piece.view.read_unit(start) if name == piece.part
                )


@dataclass(slots=True)
class OutputFile:
    """A file to be filled. Bytes that nothing covers are zero."""

    name: str  # within the output folder
    nbytes: int = 0
    placements: dict[View, list[tuple[str, int]]] = field(
        default_factory=dict
    )  # each part's offsets in the file
    constants: list[tuple[int, bytes]] = field(default_factory=list)
    hashed: dict[str, tuple[int, int]] = field(
        default_factory=dict
    )  # offsets and lengths whose SHA-256 `header` takes
    header: Callable[[Mapping[str, str]], bytes] = lambda _: b""  # written last, at offset 0
    hashed_sources: dict[Span, View] = field(
        default_factory=dict
    )  # each after the placed view that reads it
    review: Callable[[Mapping[Hashed, str]], list[str]] = (
        lambda _: []
    )  # gives warnings, from all those digests

    @classmethod
    def of_bytes(cls, name: str, content: bytes) -> "OutputFile":
        return cls(name, len(content), constants=[(0, content)])

    def append(self, piece: Piece) -> None:
        """Place a piece at the end of the file."""
        if isinstance(piece, bytes):
            self.constants.append((self.nbytes, piece))
        else:
            self.placements.setdefault(piece.view, []).append((piece.part, self.nbytes))
        self.nbytes += measure_piece(piece)


@dataclass(frozen=True, slots=True)
class WrittenFile:
    name: str  # within the output folder
    nbytes: int


@dataclass(frozen=True, slots=True)
class Dropped:
    """A tensor of the source that the output does not hold."""

    name: str
    reason: str


@dataclass(frozen=True, slots=True)
class Outputs:
    """The files to write, in the order in which they appear, and what that does to the folder's present files."""

    files: Sequence[OutputFile]
    stale: Sequence[str] = ()  # parts of an earlier output, which go with it
    amended: frozenset[str] = frozenset()  # replaced even without `force`

    @property
    def written(self) -> tuple[WrittenFile, ...]:
        return tuple(WrittenFile(file.name, file.nbytes) for file in self.files)
