"""Moves bytes to and from local files, alike on all platforms.

Every read and write names its own offset, so many threads can share one file descriptor. Nothing
is synced to the disk unless a function says so.
"""

import ctypes
import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from uqff.errors import ArgumentError
from uqff.storage import system_calls
from uqff.storage.buffers import Bytes, allocate

BINARY: int = getattr(os, "O_BINARY", 0)
"""The flag for `os.open` that keeps Windows from translating line ends."""

_MAX_TRANSFER_NBYTES = 1 << 30  # macOS refuses a single transfer of 2 GiB.
_RUN_NBYTES = 4 << 20  # How much of a file is in memory at once while it is copied.

# Modes of Linux's `fallocate`. With the second, ext4 and XFS put new blocks before a file's
# first block without moving any data.
_ALLOCATE = 0
_INSERT_RANGE = 0x20


def check_path(path: str | os.PathLike[str]) -> None:
    """Raise an `ArgumentError` for a path that no system call would accept."""
    text = os.fsdecode(path)
    if "\0" in text:
        raise ArgumentError(f"the path {text!r} holds a NUL character, which no file name can")


def read_at(fd: int, out: Bytes, offset: int) -> int:
    """Fill `out` and return how many bytes were read, which is fewer only if the file ends."""
    target = out.data
    done = 0
    while done < len(target):
        rest = target[done : done + _MAX_TRANSFER_NBYTES]
        count = system_calls.read_some(fd, rest, offset + done)
        if count == 0:
            break
        done += count
    return done


def write_at(fd: int, data: Bytes | bytes, offset: int) -> None:
    """Write all of `data` at an offset."""
    content = memoryview(data) if isinstance(data, bytes) else data.data
    done = 0
    while done < len(content):
        rest = content[done : done + _MAX_TRANSFER_NBYTES]
        done += system_calls.write_some(fd, rest, offset + done)


def create(path: Path) -> int:
    """Open a file for reading and writing, and return its descriptor.

    An existing file keeps its content. A new one gets the usual mode: 0666 less the umask.
    """
    return os.open(path, os.O_RDWR | os.O_CREAT | BINARY, 0o666)


def is_at(fd: int, path: Path) -> bool:
    """Return whether a path still leads to an open file."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def make_lost_error(path: Path) -> OSError:
    """Make the error for staged work that is no longer what this process has written."""
    message = "it was removed or replaced while it was being written, so nothing is published"
    return FileNotFoundError(errno.ENOENT, message, str(path))


def check_holds(path: Path, nbytes: int) -> None:
    """Raise unless a staged file still holds the `nbytes` that have been written to it."""
    if not path.is_file() or path.stat().st_size < nbytes:
        raise make_lost_error(path)


def write_file(path: Path, data: bytes) -> None:
    """Write a whole small file and sync it."""
    fd = create(path)
    try:
        system_calls.resize(fd, 0)
        write_at(fd, data, 0)
        system_calls.sync(fd)
    finally:
        os.close(fd)


def sync_folder(path: Path) -> None:
    """Make the renames within a folder durable, where the platform and the file system can."""
    if sys.platform == "win32":
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        system_calls.sync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    """Take an exclusive lock that ends with the process. Return False if another holds it.

    On a file system without locks, this succeeds.
    """
    try:
        system_calls.lock(fd)
    except OSError as error:
        # File systems without locks say so with all manner of codes, so only these two count.
        is_held_by_another = error.errno in (errno.EAGAIN, errno.EACCES)
        return not is_held_by_another
    return True


def write_runs(path: Path, base: int, runs: Iterable[tuple[int, Bytes]]) -> None:
    """Write runs of bytes, each at its offset from `base`, and keep the rest of the file."""
    fd = create(path)
    try:
        for offset, data in runs:
            write_at(fd, data, base + offset)
            del data  # It may be a view of a large array, and the next run may make another.
    finally:
        os.close(fd)


def read_runs(path: Path, base: int, nbytes: int) -> Iterator[tuple[int, Bytes]]:
    """Read a range of a file that we are writing, as runs of bytes with offsets from `base`."""
    for offset in range(0, nbytes, _RUN_NBYTES):
        data = allocate(min(_RUN_NBYTES, nbytes - offset))
        # If the caller fails while the file is open, Windows could not remove it afterwards.
        with path.open("rb", buffering=0) as file:
            if read_at(file.fileno(), data, base + offset) < data.size:
                raise OSError(errno.EIO, "it was cut short while it was being written", str(path))
        yield offset, data


def _fallocate(fd: int, mode: int, nbytes: int) -> bool:
    """Call Linux's `fallocate` on the first bytes of a file, and return whether that worked.

    `os.posix_fallocate` will not do: it has no modes, and may fall back on writing zeros.
    """
    is_64_bit = sys.maxsize > 2**32
    if sys.platform != "linux" or not is_64_bit:
        return False
    status: int = ctypes.CDLL(None).fallocate(fd, mode, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    return status == 0


def reserve(fd: int, nbytes: int) -> None:
    """Claim a large file's blocks all at once where possible, which makes writing it faster."""
    if nbytes > _RUN_NBYTES:
        _fallocate(fd, _ALLOCATE, nbytes)


def insert_front(path: Path, nbytes: int) -> None:
    """Put zeros before the content of a staged file, copying it if there is no other way."""
    with io.FileIO(create(path), "r+") as file:
        is_inserted = _fallocate(file.fileno(), _INSERT_RANGE, nbytes)
    if not is_inserted:
        moved = path.with_suffix(".moved")
        write_runs(moved, nbytes, read_runs(path, 0, path.stat().st_size))
        os.replace(moved, path)
