"""Sources, which give the size and any byte range of one file, wherever that file is.

The readers of all formats work on a `Source`, so they need not know whether the bytes are in
memory, on a disk or behind a network. Every source serves many threads at once. Callers check
their ranges against `size`, so a read that comes up short means that the file has changed.
"""

import errno
import io
import mmap
import os
import stat
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from uqff.errors import ArgumentError, InvalidError
from uqff.storage import disk, process, system_calls
from uqff.storage.buffers import Bytes, allocate, as_bytes

_STREAM_READ_NBYTES = 4 << 20  # A stream's `read` makes a copy, so it is asked for little at once.


class Source(ABC):
    """One file's bytes. A subclass sets `name` and `size`, and implements `read_into`.

    The other ways to read return the same bytes. They tell the source what is being read, so
    that it can avoid a copy or a request.

    Attributes:
        name: The file's path or URL, for messages.
        size: The file's length in bytes.
        is_remote: Whether a read may go over a network.
    """

    name: str
    size: int
    is_remote = False

    @abstractmethod
    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill all of `out` with the bytes at an offset, or raise."""

    def read_within(self, span: "Span", offset: int, out: Bytes) -> None:
        """Read from an offset within a span. A remote source may fetch ahead, up to its end."""
        self.read_into(span.offset + offset, out)

    def read(self, offset: int, nbytes: int) -> Bytes:
        """Read a range into aligned, writable memory that belongs to the caller."""
        out = allocate(nbytes)
        self.read_into(offset, out)
        return out

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        """Read a header or a small field. A remote source may fetch what lies around it too."""
        return self.read(offset, nbytes).tobytes()

    def view(self, offset: int, nbytes: int) -> Bytes:
        """Read a range, as a read-only view if that saves a copy. It stays valid after `close`."""
        return self.read(offset, nbytes)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:  # noqa: B027
        """Announce the offsets and lengths that `read_bytes` is about to be asked for."""

    def find_file_offset(self, offset: int) -> int:
        """Return where a byte lies in the file. Only a source that repacks its file moves it."""
        return offset

    @property
    def identity(self) -> str | None:
        """A text that changes when the content does, or None if there is no way to tell."""
        return None

    @property
    def shared_identity(self) -> str | None:
        """As much of `identity` as is the same on every machine that sees this file."""
        return self.identity

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the content is known to have changed since the file was opened."""

    def close(self) -> None:  # noqa: B027
        """Release what the source holds. Closing twice is harmless."""

    def changed(self) -> InvalidError:
        """Return the error that says that this file changed while it was being read."""
        message = "the file changed while it was being read; try again"
        return InvalidError("source-stable", message, file=self.name)


class Span(NamedTuple):
    """A range of a source that has not been read yet, such as the payload of one tensor."""

    source: Source
    offset: int
    nbytes: int

    def read_bytes(self) -> bytes:
        """Read the whole span, which should be small."""
        return self.source.read_bytes(self.offset, self.nbytes)


class MemorySource(Source):
    """Bytes that are in memory already. They are neither copied nor written to."""

    def __init__(self, data: Bytes, name: str = "<bytes>") -> None:
        self.name = name
        self.size = data.size
        self._data = data.view()
        self._data.flags.writeable = False

    def read_into(self, offset: int, out: Bytes) -> None:
        out[:] = self.view(offset, out.size)

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        return self.view(offset, nbytes).tobytes()

    def view(self, offset: int, nbytes: int) -> Bytes:
        return self._data[offset : offset + nbytes]


class StreamSource(Source):
    """A seekable file object, from the position `start` on. The caller still has to close it."""

    def __init__(self, stream: BinaryIO, start: int = 0) -> None:
        self.name = name_stream(stream)
        stream.seek(0, io.SEEK_END)
        self.size = stream.tell() - start
        self._stream = stream
        self._start = start
        self._lock = threading.Lock()
        # A fork shares a descriptor's position with its parent, so their seeks would cross.
        self._reads_descriptor = hasattr(os, "fork") and _is_plain_file(stream)
        self._is_shared_with_parent = False
        self._state = _FileState(stream.fileno()) if _is_plain_file(stream) else None
        process.call_after_fork(self, StreamSource._note_fork)

    def _note_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_shared_with_parent = type(self._stream) is not io.BytesIO

    def read_into(self, offset: int, out: Bytes) -> None:
        if self._reads_descriptor:
            if disk.read_at(self._stream.fileno(), out, self._start + offset) < out.size:
                raise self.changed()
            return
        if self._is_shared_with_parent:
            raise ArgumentError(
                f"{self.name} is a file object that was opened before a fork, and may share its "
                "position with the parent process; open it in this process, or give a path or URL"
            )
        with self._lock:
            self._stream.seek(self._start + offset)
            done = 0
            while done < out.size:
                data = self._stream.read(min(out.size - done, _STREAM_READ_NBYTES))
                if not data:
                    raise self.changed()
                out[done : done + len(data)] = as_bytes(data)
                done += len(data)

    def check_unchanged(self) -> None:
        if self._state and self._state.has_changed(self._stream.fileno(), self.name):
            raise self.changed()


def _is_plain_file(stream: object) -> bool:
    """Tell whether a stream's bytes are those of its descriptor, which a gzip file's are not."""
    is_buffered = type(stream) in (io.BufferedReader, io.BufferedRandom)
    return type(getattr(stream, "raw", None) if is_buffered else stream) is io.FileIO


def name_stream(stream: object) -> str:
    """Return what messages call a file object. Raise a `TypeError` if it is in text mode."""
    if isinstance(stream, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb'")
    name = getattr(stream, "name", None)
    return name if isinstance(name, str) and name else "<stream>"


def is_seekable(stream: object) -> bool:
    """Return whether a file object can seek, even if it has no `seekable` method to ask."""
    if hasattr(stream, "seekable"):
        return bool(stream.seekable())
    return hasattr(stream, "seek")


def _describe_version(fd: int) -> str:
    status, change_time = os.fstat(fd), system_calls.read_change_time(fd)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {change_time}"


def _list_attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


class _FileState:
    """What the file system tells of an open file, at the moment when this is made."""

    def __init__(self, fd: int) -> None:
        self._status = os.fstat(fd)
        self.version = _describe_version(fd)

    def has_changed(self, fd: int, path: str) -> bool:
        """Tell whether the file's content seems to have changed since then."""
        now = os.fstat(fd)
        if now.st_size != self._status.st_size or now.st_mtime_ns != self._status.st_mtime_ns:
            return True
        # `cp -p` sets the time of modification back, but not that of the last change. That also
        # moves for harmless reasons: a new name, mode, owner or link.
        return (
            _describe_version(fd) != self.version
            and disk.is_at(fd, Path(path))
            and _list_attributes(now) == _list_attributes(self._status)
        )


class FileSource(Source):
    """A local file. It is held open, so replacing it on the disk does not disturb its readers.

    With `mapped`, `view` maps the file into memory. All other reads are plain system calls.

    A model may have more shards than the process has descriptors. So once those run short, a file
    is open only while it is being read, is not mapped, and must not be replaced.
    """

    def __init__(self, path: str, *, mapped: bool = True) -> None:
        self.name = path
        self._status = self._open(path)
        if not stat.S_ISREG(self._status.st_mode):
            self._close_fd()
            raise OSError(errno.EINVAL, "not a regular file", path)
        self.size = self._status.st_size
        self._state = _FileState(self._fd)
        self._is_held_open = process.is_spare_descriptor(self._fd)
        if not self._is_held_open:
            self._close_fd()
            self._full_path = os.path.realpath(path)  # The working folder may change.
        self._may_map = mapped and self._is_held_open and self.size > 0
        self._mapping: Bytes | None = None
        self._lock = threading.Lock()
        self._borrower_count = 0
        self._closed = False
        process.call_after_fork(self, FileSource._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _open(self, path: str) -> os.stat_result:
        # Without O_NONBLOCK, opening a named pipe would wait for ever for a writer.
        self._fd = os.open(path, os.O_RDONLY | disk.BINARY | getattr(os, "O_NONBLOCK", 0))
        self._close_fd = weakref.finalize(self, os.close, self._fd)
        return os.fstat(self._fd)

    def _reopen(self) -> None:
        self._open(self._full_path)
        if _describe_version(self._fd) != self._state.version:
            self._close_fd()
            raise self.changed()

    def __enter__(self) -> int:
        """Borrow the file descriptor for the length of a `with` block.

        `close` leaves a borrowed descriptor open until the block ends. Otherwise its number might
        come to mean another file in the middle of a read.
        """
        with self._lock:
            if self._closed:
                raise ArgumentError(f"{self.name} is closed")
            if not self._is_held_open and not self._close_fd.alive:
                self._reopen()
            self._borrower_count += 1
            return self._fd

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._borrower_count -= 1
            if (self._closed or not self._is_held_open) and not self._borrower_count:
                self._close_fd()

    def read_into(self, offset: int, out: Bytes) -> None:
        with self as fd:
            if disk.read_at(fd, out, offset) < out.size:
                raise self.changed()

    def view(self, offset: int, nbytes: int) -> Bytes:
        with self as fd:
            mapping = self._map(fd)
            if mapping is None:
                return self.read(offset, nbytes)
            # If the file has shrunk, touching the pages that it lost would be a bus fault.
            if os.fstat(fd).st_size < offset + nbytes:
                raise self.changed()
            return mapping[offset : offset + nbytes]

    def _map(self, fd: int) -> Bytes | None:
        """Return the whole file as mapped memory, or None if it is not to be mapped."""
        if self._may_map and self._mapping is None and process.can_spare_copy(fd):
            try:
                self._mapping = as_bytes(mmap.mmap(fd, self.size, access=mmap.ACCESS_READ))
            except (OSError, ValueError):  # Some file systems cannot map.
                self._may_map = False
        return self._mapping

    @property
    def identity(self) -> str:
        return self._state.version

    @property
    def shared_identity(self) -> str:
        # Many network file systems number their inodes anew for each mount.
        return f"{self.size} {self._status.st_mtime_ns}"

    def check_unchanged(self) -> None:
        with self as fd:
            if self._state.has_changed(fd, self.name):
                raise self.changed()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._mapping = None  # The file is unmapped when the last array over it goes.
            if not self._borrower_count:
                self._close_fd()
