"""The few system calls that move bytes to and from local files, with what differs between platforms."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from uqff.storage.buffers import Bytes, allocate

BINARY: int = getattr(os, "O_BINARY", 0)
_MOST_AT_ONCE = 1 << 30  # macOS refuses a single transfer of 2 GiB
_RUN_NBYTES = 4 << 20
_INSERT_RANGE = 0x20  # ext4 and XFS can put blocks before a file's first without moving any

if sys.platform == "win32":
    import msvcrt
    import threading

    _position = threading.Lock()

    def _pread(fd: int, out: memoryview, offset: int) -> int:
        with _position:
            os.lseek(fd, offset, os.SEEK_SET)
            chunk = os.read(fd, min(len(out), 1 << 24))
        out[: len(chunk)] = chunk
        return len(chunk)

    def _pwrite(fd: int, data: memoryview, offset: int) -> int:
        with _position:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)

    def _lock(fd: int) -> None:
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _pread(fd: int, out: memoryview, offset: int) -> int:
        return os.preadv(fd, [out], offset)

    def _pwrite(fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)

    def _lock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def read_at(fd: int, out: Bytes, offset: int) -> int:
    """Fill `out` and return the count of bytes read, which is short only at the end of the file."""
    done, target = 0, out.data
    while done < len(target) and (
        count := _pread(fd, target[done : done + _MOST_AT_ONCE], offset + done)
    ):
        done += count
    return done


def write_at(fd: int, data: Bytes | bytes, offset: int) -> None:
    done, content = 0, memoryview(data) if isinstance(data, bytes) else data.data
    while done < len(content):
        done += _pwrite(fd, content[done : done + _MOST_AT_ONCE], offset + done)


def create(path: Path) -> int:
    """Open a file for reading and writing, keeping its content. A new one gets 0666 less the umask."""
    return os.open(path, os.O_RDWR | os.O_CREAT | BINARY, 0o666)


def write_file(path: Path, data: bytes) -> None:
    """Write a whole small file and sync it."""
    fd = create(path)
    try:
        os.ftruncate(fd, 0)
        write_at(fd, data, 0)
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_folder(path: Path) -> None:
    """Make renames within a folder durable, where the platform and the file system can."""
    if sys.platform == "win32":
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


def try_lock(fd: int) -> bool:
    """Take an exclusive lock that ends with the process. A file system without locks counts as unlocked."""
    try:
        _lock(fd)
    except OSError as error:
        return error.errno not in (
            errno.EAGAIN,
            errno.EACCES,
        )  # they say so with all manner of codes
    return True


def write_runs(path: Path, base: int, runs: Iterable[tuple[int, Bytes]]) -> None:
    """Write bytes at offsets that count from `base`, keeping the rest of the file."""
    fd = create(path)
    try:
        for offset, data in runs:
            write_at(fd, data, base + offset)
            del data  # it may be a view of a large array, and the next run may make another
    finally:
        os.close(fd)


def read_runs(path: Path, base: int, nbytes: int) -> Iterator[tuple[int, Bytes]]:
    """A range of one of our own files, a little at a time, with offsets that count from `base`."""
    with path.open("rb", buffering=0) as file:
        for at in range(0, nbytes, _RUN_NBYTES):
            data = allocate(min(_RUN_NBYTES, nbytes - at))
            if read_at(file.fileno(), data, base + at) < data.size:
                raise OSError(errno.EIO, "it was cut short while it was being written", str(path))
            yield at, data


def _fallocate(path: Path, mode: int, nbytes: int) -> bool:
    """Linux's call, at the start of a file. `os.posix_fallocate` has no modes, and may fall back on writing zeros."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return False
    import ctypes

    fd = create(path)
    try:
        return not ctypes.CDLL(None).fallocate(fd, mode, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    finally:
        os.close(fd)


def reserve(path: Path, nbytes: int) -> None:
    """Claim a large file's blocks at once, where that can be done. Writing to them is then faster."""
    if nbytes > _RUN_NBYTES:
        _fallocate(path, 0, nbytes)


def insert_front(path: Path, nbytes: int) -> None:
    """Put zeros before the content of a staged file. Where the file system cannot do that, the file is copied."""
    if not _fallocate(path, _INSERT_RANGE, nbytes):
        moved = path.with_suffix(".moved")
        write_runs(moved, nbytes, read_runs(path, 0, path.stat().st_size))
        os.replace(moved, path)
