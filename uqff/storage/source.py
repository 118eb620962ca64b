"""Sources: a size and byte ranges, whatever lies behind them. Every source serves many threads at once."""

import errno
import io
import mmap
import os
import stat
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from uqff.errors import ArgumentError, InvalidError
from uqff.storage import disk
from uqff.storage.buffers import Bytes, allocate, as_bytes


class Source(ABC):
    name: str  # a path or URL, for messages
    size: int
    is_remote = False

    @abstractmethod
    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill all of `out`, or raise."""

    def read_within(self, span: "Span", offset: int, out: Bytes) -> None:
        """Read from `offset` within a payload. A slow source may fetch ahead, up to that payload's end."""
        self.read_into(span.offset + offset, out)

    def read(self, offset: int, nbytes: int) -> Bytes:
        """Return aligned, writable memory of the caller's own."""
        out = allocate(nbytes)
        self.read_into(offset, out)
        return out

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        """Read a header or a small field. A slow source may fetch what lies around it as well."""
        return self.read(offset, nbytes).tobytes()

    def view(self, offset: int, nbytes: int) -> Bytes:
        """Like `read`, but a read-only view where that saves a copy. It stays valid after `close`."""
        return self.read(offset, nbytes)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:  # noqa: B027
        """Announce the offsets and lengths that `read_bytes` is about to be asked for."""

    @property
    def identity(self) -> str | None:
        """A text that changes when the content does, or None if there is no telling."""
        return None

    @property
    def shared_identity(self) -> str | None:
        """As much of `identity` as is the same on every machine that sees this file."""
        return self.identity

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the content is known to have changed since it was opened."""

    def close(self) -> None:  # noqa: B027
        """Release what is held. Closing twice is harmless."""

    def changed(self) -> InvalidError:
        return InvalidError(
            "source-stable", "the file changed while it was being read; try again", file=self.name
        )


class Span(NamedTuple):
    source: Source
    offset: int
    nbytes: int

    def read_bytes(self) -> bytes:
        return self.source.read_bytes(self.offset, self.nbytes)


class MemorySource(Source):
    def __init__(self, data: Bytes, name: str = "<bytes>") -> None:
        self.name, self.size = name, data.size
        self._data = data.view()
        self._data.flags.writeable = False

    def read_into(self, offset: int, out: Bytes) -> None:
        out[:] = self.view(offset, out.size)

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        return self.view(offset, nbytes).tobytes()

    def view(self, offset: int, nbytes: int) -> Bytes:
        return self._data[offset : offset + nbytes]


class StreamSource(Source):
    """A seekable file object from `start` on. It stays the caller's to close."""

    def __init__(self, stream: BinaryIO, start: int = 0) -> None:
        self.name = name_stream(stream)
        stream.seek(0, io.SEEK_END)
        self.size = stream.tell() - start
        self._stream, self._start, self._lock = stream, start, threading.Lock()

    def read_into(self, offset: int, out: Bytes) -> None:
        with self._lock:
            self._stream.seek(self._start + offset)
            done = 0
            while done < out.size:
                chunk = self._stream.read(min(out.size - done, 1 << 22))
                if not chunk:
                    raise self.changed()
                out[done : done + len(chunk)] = as_bytes(chunk)
                done += len(chunk)


def name_stream(stream: object) -> str:
    if isinstance(stream, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb'")
    name = getattr(stream, "name", None)
    return name if isinstance(name, str) and name else "<stream>"


class FileSource(Source):
    """A local file, held open so that replacing it on disk does not disturb its readers."""

    def __init__(self, path: str, *, mapped: bool = True) -> None:
        self.name = path
        # Without O_NONBLOCK, opening a named pipe would wait for ever for a writer.
        self._fd = os.open(path, os.O_RDONLY | disk.BINARY | getattr(os, "O_NONBLOCK", 0))
        self._release = weakref.finalize(self, os.close, self._fd)
        self._stat = os.fstat(self._fd)
        if not stat.S_ISREG(self._stat.st_mode):
            self._release()
            raise OSError(errno.EINVAL, "not a regular file", path)
        self.size = self._stat.st_size
        self._mapped = mapped and self.size > 0
        self._mapping: Bytes | None = None
        self._lock = threading.Lock()
        self._readers = 0
        self._closed = False

    def __enter__(self) -> int:
        """Borrow the descriptor. It is not closed while borrowed, or its number might come to mean another file."""
        with self._lock:
            if self._closed:
                raise ArgumentError(f"{self.name} is closed")
            self._readers += 1
            return self._fd

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._closed and not self._readers:
                self._release()

    def read_into(self, offset: int, out: Bytes) -> None:
        with self as fd:
            if disk.read_at(fd, out, offset) < out.size:
                raise self.changed()

    def view(self, offset: int, nbytes: int) -> Bytes:
        with self as fd:
            mapping = self._mapping
            if self._mapped and mapping is None:
                try:
                    mapping = self._mapping = as_bytes(
                        mmap.mmap(fd, self.size, access=mmap.ACCESS_READ)
                    )
                except (OSError, ValueError):  # some file systems cannot map
                    self._mapped = False
            if mapping is None:
                return self.read(offset, nbytes)
            if (
                os.fstat(fd).st_size < offset + nbytes
            ):  # touching the lost pages would be a bus fault
                raise self.changed()
            return mapping[offset : offset + nbytes]

    @property
    def identity(self) -> str:
        return f"{self._stat.st_ino} {self.size} {self._stat.st_mtime_ns} {self._stat.st_ctime_ns}"

    @property
    def shared_identity(self) -> str:
        return f"{self.size} {self._stat.st_mtime_ns}"  # many network file systems number inodes for each mount

    def check_unchanged(self) -> None:
        with self as fd:
            now = os.fstat(fd)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._stat.st_mtime_ns):
            raise self.changed()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._mapping = None  # unmapped when the last array over it goes
            if not self._readers:
                self._release()


def is_seekable(stream: object) -> bool:
    return bool(getattr(stream, "seekable", lambda: hasattr(stream, "seek"))())
