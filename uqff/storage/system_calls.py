"""The calls on an open file that differ between Windows and the other systems.

Both halves define the same functions, and `disk` builds on them:

- `read_some` and `write_some` transfer bytes at an offset, and return how many. They do not use
  the file's position, so threads need no lock.
- `resize` sets a file's length without writing to it.
- `lock` takes an exclusive lock, and raises if it would have to wait.
- `sync` returns once a file's content would survive a power cut.
- `read_change_time` tells when a file or its attributes last changed. Unlike the time of
  modification, programs that copy files do not set it back.
- `check_replaceable` raises if a file cannot be replaced or removed because it is open.
"""

import errno
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    import numpy as np

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.restype = wintypes.HANDLE

    # These have the names that they have in Windows' own headers.
    _ERROR_SHARING_VIOLATION = 32
    _ERROR_HANDLE_EOF = 38
    _FILE_BASIC_INFO = 0
    _FILE_END_OF_FILE_INFO = 6
    _DELETE = 0x10000
    _OPEN_EXISTING = 3
    _FILE_FLAG_OPEN_REPARSE_POINT = 0x200000
    _INVALID_HANDLE_VALUE = wintypes.HANDLE(-1).value

    class _Overlapped(ctypes.Structure):
        """Tells `ReadFile` and `WriteFile` the offset."""

        _fields_ = (
            ("status", ctypes.c_size_t),
            ("nbytes", ctypes.c_size_t),
            ("offset", ctypes.c_uint64),
            ("event", wintypes.HANDLE),
        )

    class _BasicInfo(ctypes.Structure):
        _fields_ = (
            ("creation_time", ctypes.c_int64),
            ("access_time", ctypes.c_int64),
            ("write_time", ctypes.c_int64),
            ("change_time", ctypes.c_int64),
            ("attributes", wintypes.DWORD),
        )

    def _get_handle(fd: int) -> wintypes.HANDLE:
        return wintypes.HANDLE(msvcrt.get_osfhandle(fd))

    def _transfer(function: str, fd: int, data: memoryview, offset: int) -> int:
        # ctypes gives no address of read-only memory, and numpy does.
        address = ctypes.c_void_p(np.frombuffer(data, np.uint8).ctypes.data)
        count, place = wintypes.DWORD(), _Overlapped(offset=offset)
        succeeded = getattr(_kernel32, function)(
            _get_handle(fd), address, len(data), ctypes.byref(count), ctypes.byref(place)
        )
        if not succeeded and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
            raise ctypes.WinError(ctypes.get_last_error())
        return count.value

    def read_some(fd: int, out: memoryview, offset: int) -> int:
        return _transfer("ReadFile", fd, out, offset)

    def write_some(fd: int, data: memoryview, offset: int) -> int:
        return _transfer("WriteFile", fd, data, offset)

    def resize(fd: int, nbytes: int) -> None:
        # `os.ftruncate` would write a zero for every byte that the file gains.
        end = ctypes.c_int64(nbytes)
        if not _kernel32.SetFileInformationByHandle(
            _get_handle(fd), _FILE_END_OF_FILE_INFO, ctypes.byref(end), ctypes.sizeof(end)
        ):
            raise ctypes.WinError(ctypes.get_last_error())

    def lock(fd: int) -> None:
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)

    def sync(fd: int) -> None:
        os.fsync(fd)

    def read_change_time(fd: int) -> int:
        # Here `st_ctime` is the time of creation. A file system without the other leaves it at 0.
        info = _BasicInfo()
        _kernel32.GetFileInformationByHandleEx(
            _get_handle(fd), _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info)
        )
        return int(info.change_time)

    def check_replaceable(path: Path) -> None:
        share_with_nobody = 0
        handle = _kernel32.CreateFileW(
            str(path),
            _DELETE,
            share_with_nobody,
            None,
            _OPEN_EXISTING,
            _FILE_FLAG_OPEN_REPARSE_POINT,
            None,
        )
        if handle != _INVALID_HANDLE_VALUE:
            _kernel32.CloseHandle(wintypes.HANDLE(handle))
        elif ctypes.get_last_error() == _ERROR_SHARING_VIOLATION:
            message = "it is open, and Windows replaces no open file; close it"
            raise PermissionError(errno.EACCES, message, str(path))

else:
    import fcntl

    def read_some(fd: int, out: memoryview, offset: int) -> int:
        return os.preadv(fd, [out], offset)

    def write_some(fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)

    def resize(fd: int, nbytes: int) -> None:
        os.ftruncate(fd, nbytes)

    def lock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def sync(fd: int) -> None:
        # On macOS `fsync` leaves the bytes in the drive's cache, and this command flushes that.
        full_sync: int | None = getattr(fcntl, "F_FULLFSYNC", None)
        if full_sync is not None:
            try:
                fcntl.fcntl(fd, full_sync)
                return
            except OSError as error:  # Network file systems lack it.
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
        os.fsync(fd)

    def read_change_time(fd: int) -> int:
        return os.fstat(fd).st_ctime_ns

    def check_replaceable(path: Path) -> None:
        pass
