"""The streams that records are parsed from.

A cursor notes where each field lies as the schemas pass over it. From those notes come the offsets
in errors, and the map that `inspect --bytes` prints.
"""

from typing import Any, BinaryIO, NamedTuple

import construct as cs

from uqff.errors import MalformedError, locate_errors
from uqff.storage.buffers import aligned_copy, as_bytes
from uqff.storage.source import MemorySource, Source, Span

_PIPE_READ_NBYTES = 1 << 22


class ParsedField(NamedTuple):
    """A field that has no fields within it."""

    path: str  # its name after those of the fields around it, as in "weight.shape.rank"
    offset: int
    nbytes: int
    value: Any  # a `Span` for a payload


class _OpenField(NamedTuple):
    name: str
    offset: int
    earlier_count: int  # how many fields had been parsed when it began


class Cursor:
    """A position within a range of a source, as a stream that construct can parse.

    Attributes:
        fields: The fields that have been parsed whole, in order.
    """

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self.source = source
        self.position = start
        self.stop = stop
        self.fields: list[ParsedField] = []
        self._open_fields: list[_OpenField] = []
        self._read_error: Exception | None = None

    @property
    def path(self) -> str:
        """The path of the field that is being parsed, or at which parsing has failed."""
        return ".".join([field.name for field in self._open_fields])

    def enter_field(self, name: str) -> None:
        self._open_fields.append(_OpenField(name, self.position, len(self.fields)))

    def leave_field(self, value: Any) -> None:
        _, offset, earlier_count = self._open_fields[-1]
        if len(self.fields) == earlier_count:
            self.fields.append(ParsedField(self.path, offset, self.position - offset, value))
        self._open_fields.pop()

    def _make_cut_short_error(self, needed: int, available: int) -> MalformedError:
        start = self._open_fields[-1].offset
        done = self.position - start  # the items of a list are read one by one
        message = (
            f"the record is cut short in its field {self.path}, which starts at byte {start:,}: "
            f"it needs {done + needed:,} bytes, and has {done + available:,}"
        )
        return MalformedError("record-complete", message, offset=start)

    def take_payload(self, nbytes: int) -> Span:
        """Move past the next bytes without reading them, and return where they are."""
        start = self.position
        if nbytes > self.stop - start:
            raise self._make_cut_short_error(nbytes, self.stop - start)
        self.position += nbytes
        return Span(self.source, start, nbytes)

    def read(self, nbytes: int) -> bytes:
        try:
            return self.take_payload(nbytes).read_bytes()
        except Exception as error:
            # construct replaces any error of a stream with its own, so `parse` needs the cause.
            self._read_error = error
            raise

    def parse(self, schema: Any) -> Any:
        """Parse the next bytes with a construct schema."""
        start = self.position
        try:
            return schema.parse_stream(self)
        except cs.ConstructError as error:
            cause = self._read_error or MalformedError("record-complete", str(error))
        except Exception as error:
            cause = error
        with locate_errors(offset=self._open_fields[-1].offset if self._open_fields else start):
            raise cause


class PipeCursor(Cursor):
    """A cursor on a stream that cannot seek. It has to read each payload into memory.

    Its positions count from where the stream stood at first.
    """

    def __init__(self, stream: BinaryIO, name: str) -> None:
        super().__init__(MemorySource(as_bytes(b""), name), 0, 0)
        self.stream = stream

    def take_payload(self, nbytes: int) -> Span:
        data = bytearray()  # it grows as bytes arrive, since the length is only a claim
        while len(data) < nbytes:
            chunk = self.stream.read(min(nbytes - len(data), _PIPE_READ_NBYTES))
            if not chunk:
                raise self._make_cut_short_error(nbytes, len(data))
            data += chunk
        self.position += nbytes
        return Span(MemorySource(aligned_copy(as_bytes(data)), self.source.name), 0, nbytes)
