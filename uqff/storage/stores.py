"""Reads from s3://, gs:// and every other scheme that fsspec knows.

Credentials are found in whatever way the scheme's own fsspec file system finds them. Each file
system has errors of its own, and all of them leave this module as an `OSError`.

Many file systems, such as tar's and ftp's, have one position or connection for all their files.
So calls take turns unless the file system is known to be thread-safe, and a forked process makes a
file system of its own.
"""

import contextlib
import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from uqff.extras import require
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.fetching import TransientError, redact
from uqff.storage.folder import Folder
from uqff.storage.remote import HEAD_NBYTES, RemoteFolder, RemoteSource
from uqff.storage.source import Source

T = TypeVar("T")

# Where file systems put a file's version, best first. fsspec has no common key for it, and its
# `ukey` hashes fields that change while the content does not.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "modify",
    "CRC",
    "created",
)
_MAX_CAUSE_LENGTH = 300

_THREAD_SAFE_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs", "az", "hdfs", "memory"})

# One lock serves all the other file systems of a process, since fsspec lets them share parts.
_TURNS: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)


def locate(url: str) -> tuple[Folder, str | None]:
    """Return the folder of a URL, and the file's name in it unless the URL is the folder."""
    fsspec = require("fsspec.core", "remote", "reading from a URL")
    shown_url = redact(url)
    try:
        folder = StoreFolder(shown_url, partial(fsspec.url_to_fs, url))
    except ImportError as error:  # Its message names the package that the scheme needs.
        raise ModuleNotFoundError(f"{shown_url}: {error}") from None
    except Exception as error:
        raise OSError(errno.EIO, _describe_error(error), shown_url) from None

    path = folder.root
    if not path or folder.fetch_info(path, shown_url)["type"] == "directory":
        return folder, None
    # The URL names a file, so the folder moves one level up.
    parent, slash, name = path.rpartition("/")
    folder.name = shown_url.removesuffix(f"/{name}")
    folder.root = parent or slash
    return folder, name


class StoreFolder(RemoteFolder):
    """The folder at the path `root` of an fsspec file system. `mount` makes and returns both."""

    def __init__(self, name: str, mount: Callable[[], tuple[Any, str]]) -> None:
        super().__init__(name)
        self._mount = mount
        with _TURNS[os.getpid()]:
            file_system, self.root = mount()
        self._file_systems = {os.getpid(): file_system}
        protocol = type(file_system).protocol  # A caching file system passes on its inner one's.
        protocols = [protocol] if isinstance(protocol, str) else protocol
        self._is_thread_safe = not _THREAD_SAFE_PROTOCOLS.isdisjoint(protocols)
        self._listing: list[str] | None = None  # None until `names` is first called.

    def _apply(self, action: Callable[[Any], T]) -> T:
        process = os.getpid()
        if process not in self._file_systems:
            with _TURNS[process]:
                self._file_systems.setdefault(process, self._mount()[0])
        with contextlib.nullcontext() if self._is_thread_safe else _TURNS[process]:
            return action(self._file_systems[process])

    def call(self, name: str, action: Callable[[Any], T]) -> T:
        """Call `action` with the file system, and retry on any error that is not plainly final."""

        def attempt() -> T:
            try:
                result = self._apply(action)
            except (FileNotFoundError, NotADirectoryError):
                raise FileNotFoundError(errno.ENOENT, "no such file or folder", name) from None
            except PermissionError:
                message = "access is denied; check your credentials"
                raise PermissionError(errno.EACCES, message, name) from None
            except (TransientError, MemoryError):
                raise
            except Exception as error:
                raise TransientError(_describe_error(error)) from None
            self.fetcher.has_answered = True
            return result

        return self.fetcher.call_with_retries(name, attempt)

    def fetch_info(self, path: str, name: str) -> Mapping[str, Any]:
        """Ask for the present size, type and version of `path`, which messages call `name`."""
        return dict(self.call(name, partial(_ask_anew, "info", path)))

    def names(self) -> list[str]:
        if self._listing is None:
            self._listing = self._list(self.root)
        return self._listing

    def names_in(self, subfolder: str) -> list[str]:
        return self._list(self._join(subfolder)) if subfolder in self.names() else []

    def _list(self, folder: str) -> list[str]:
        try:
            paths = self.call(self.name, partial(_ask_anew, "ls", folder, detail=False))
        except (PermissionError, FileNotFoundError):
            paths = []  # Files may be readable in a folder that cannot be listed.
        return sorted({path.rstrip("/").rpartition("/")[2] for path in paths})

    def _join(self, name: str) -> str:
        return f"{self.root.removesuffix('/')}/{name}" if self.root else name

    def _connect(self, name: str) -> Source:
        first_component = name.partition("/")[0]
        if self._listing and first_component not in self._listing:
            raise self.make_missing_error(name)
        path = self._join(name)
        try:
            info = self.fetch_info(path, self.path(name))
        except PermissionError:
            # To someone who may not list a folder, a store also denies the files that are absent.
            if self._listing == []:
                raise self.make_missing_error(name) from None
            raise
        if info["type"] == "directory":
            raise self.make_missing_error(name)
        return StoreSource(self, path, self.path(name), info)


class StoreSource(RemoteSource):
    """The file at `path` of a folder's file system, in the version that `info` describes."""

    def __init__(self, folder: StoreFolder, path: str, name: str, info: Mapping[str, Any]) -> None:
        super().__init__(name, folder.fetcher)
        if info.get("size") is None:
            message = "the store does not tell the file's size; download it first"
            raise OSError(errno.EIO, message, name)
        self.size = int(info["size"])
        self._folder = folder
        self._path = path
        self._version = _find_version(info)
        self.prefetch([(0, HEAD_NBYTES)])

    def fetch(self, offset: int, out: Bytes) -> None:
        try:
            content = self._folder.call(self.name, partial(self._download, offset, out.size))
        except ConnectionError:
            self.check_unchanged()  # If the file has shrunk, that is the better explanation.
            raise
        out[:] = as_bytes(content)
        del content  # The next request takes a while, and this copy need not wait for it.
        self.check_unchanged()  # The bytes come without a version, so it is asked for afterwards.

    def _download(self, offset: int, nbytes: int, file_system: Any) -> bytes:
        content: bytes = file_system.cat_file(self._path, start=offset, end=offset + nbytes)
        if len(content) != nbytes:
            message = f"the store sends {len(content):,} bytes for a range of {nbytes:,}"
            raise TransientError(message)
        return content

    @property
    def identity(self) -> str | None:
        return self._version and f"{self.name} {self.size} {self._version}"

    def check_unchanged(self) -> None:
        for _ in range(2):  # One wrong answer must not discard a job's work.
            info = self._folder.fetch_info(self._path, self.name)
            if info.get("size") == self.size and _find_version(info) == self._version:
                return
        raise self.changed()


def _ask_anew(method: str, path: str, file_system: Any, **options: Any) -> Any:
    # File systems are shared within a process, and remember what they have listed.
    file_system.invalidate_cache(path)
    return getattr(file_system, method)(path, **options)


def _find_version(info: Mapping[str, Any]) -> str | None:
    for key in _VERSION_KEYS:
        if info.get(key) is not None:
            return str(info[key])
    return None


def _describe_error(error: Exception) -> str:
    """Put a file system's error on one short line that shows no secret."""
    one_line = " ".join(f"{type(error).__name__}: {error}".split())
    return redact(one_line)[:_MAX_CAUSE_LENGTH]
