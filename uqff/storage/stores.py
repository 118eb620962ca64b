"""s3://, gs:// and every other scheme that fsspec knows. Credentials are found as its file systems find them."""

import errno
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from uqff.extras import require
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.fetching import PassingError, redacted
from uqff.storage.folder import Folder
from uqff.storage.remote import HEAD_NBYTES, RemoteFolder, RemoteSource
from uqff.storage.source import Source

T = TypeVar("T")

# fsspec has no common key for a file's version, and its `ukey` hashes fields that change without the content.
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


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key) is not None), None)


def _described(error: Exception) -> str:
    return redacted(" ".join(f"{type(error).__name__}: {error}".split()))[:300]


class StoreFolder(RemoteFolder):
    def __init__(self, name: str, system: Any, root: str) -> None:
        super().__init__(name)
        self.system, self.root = system, root
        self._names: list[str] | None = None

    def call(self, name: str, action: Callable[[], T]) -> T:
        """Each file system has errors of its own, so all that are not plainly final get another try."""

        def attempt() -> T:
            try:
                result = action()
            except (FileNotFoundError, NotADirectoryError):
                raise FileNotFoundError(errno.ENOENT, "no such file or folder", name) from None
            except PermissionError:
                raise PermissionError(
                    errno.EACCES, "access is denied; check your credentials", name
                ) from None
            except (PassingError, MemoryError):
                raise
            except Exception as error:
                raise PassingError(_described(error)) from None
            self.fetcher.answered = True
            return result

        return self.fetcher.retrying(name, attempt)

    def info(self, path: str, name: str) -> Mapping[str, Any]:
        self.system.invalidate_cache(
            path
        )  # file systems are shared within a process, and remember listings
        return dict(self.call(name, functools.partial(self.system.info, path)))

    def names(self) -> list[str]:
        if self._names is None:
            self.system.invalidate_cache(self.root)
            try:
                paths = self.call(
                    self.name, functools.partial(self.system.ls, self.root, detail=False)
                )
            except (
                PermissionError,
                FileNotFoundError,
            ):  # files may be readable in a folder that cannot be listed
                paths = []
            self._names = sorted({path.rstrip("/").rpartition("/")[2] for path in paths})
        return self._names

    def _connect(self, name: str) -> Source:
        if self._names and name.partition("/")[0] not in self._names:
            raise self.missing(name)
        path = f"{self.root.removesuffix('/')}/{name}" if self.root else name
        try:
            info = self.info(path, self.path(name))
        except PermissionError:
            if self._names == []:  # who may not list is not told what is absent either
                raise self.missing(name) from None
            raise
        if info["type"] == "directory":
            raise self.missing(name)
        return StoreSource(self, path, self.path(name), info)


class StoreSource(RemoteSource):
    def __init__(self, folder: StoreFolder, path: str, name: str, info: Mapping[str, Any]) -> None:
        super().__init__(name, folder.fetcher)
        if info.get("size") is None:
            raise OSError(
                errno.EIO, "the store does not tell the file's size; download it first", name
            )
        self._folder, self._path, self.size, self._version = (
            folder,
            path,
            int(info["size"]),
            _version(info),
        )
        self.prefetch([(0, HEAD_NBYTES)])

    def fetch(self, offset: int, out: Bytes) -> None:
        def read() -> bytes:
            content: bytes = self._folder.system.cat_file(
                self._path, start=offset, end=offset + out.size
            )
            if len(content) != out.size:
                raise PassingError(
                    f"the store sends {len(content):,} bytes for a range of {out.size:,}"
                )
            return content

        try:
            out[:] = as_bytes(self._folder.call(self.name, read))
        except ConnectionError:
            self.check_unchanged()  # a file that has shrunk explains it better
            raise
        self.check_unchanged()  # the bytes come without a version, so it is asked for after them

    @property
    def identity(self) -> str | None:
        return self._version and f"{self.name} {self.size} {self._version}"

    def check_unchanged(self) -> None:
        info = self._folder.info(self._path, self.name)
        if (info.get("size"), _version(info)) != (self.size, self._version):
            raise self.changed()


def locate(url: str) -> tuple[Folder, str | None]:
    fsspec, shown = require("fsspec.core", "remote", "reading from a URL"), redacted(url)
    try:
        system, path = fsspec.url_to_fs(url)
    except ImportError as error:  # it names the package that the scheme needs
        raise ModuleNotFoundError(f"{shown}: {error}") from None
    except Exception as error:
        raise OSError(errno.EIO, _described(error), shown) from None
    folder = StoreFolder(shown, system, path)
    if not path or folder.info(path, shown)["type"] == "directory":
        return folder, None
    parent, slash, name = path.rpartition("/")
    folder.name, folder.root = shown.removesuffix(f"/{name}"), parent or slash
    return folder, name
