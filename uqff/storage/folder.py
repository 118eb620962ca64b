"""Folders: where a file's siblings are found. A folder owns the sources that it opens."""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import BinaryIO, TypeAlias

from uqff.errors import InvalidError, quote
from uqff.storage.source import FileSource, Source

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")  # one letter would be a drive
_CONTROL = re.compile(
    "[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
)  # wide spaces and joiners are part of many scripts


class Folder(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.sources: dict[str, Source] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def names(self) -> list[str]:
        """What lies directly in the folder, sorted. Few web servers can list, so ask `has` for a known name."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether `name` is a file. It may lead into a subfolder, with forward slashes."""

    @abstractmethod
    def path(self, name: str) -> str:
        """How messages name one of the folder's files."""

    @abstractmethod
    def _open(self, name: str) -> Source: ...

    def open(self, name: str) -> Source:
        with self._lock:
            if name not in self.sources:
                self.sources[name] = self._open(name)
            return self.sources[name]

    def prefetch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Announce files whose headers are about to be read, so that a slow folder can fetch them side by side."""

    def pinned(self, location: str) -> str:
        """Spell the location that led here so that it leads another process to the very same files."""
        return location

    def close(self) -> None:
        for source in self.sources.values():
            source.close()


class LocalFolder(Folder):
    def __init__(self, name: str, *, mapped: bool = True) -> None:
        super().__init__(name or os.curdir)
        self._prefix, self._mapped = name, mapped

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.name))
        except PermissionError:  # files may be readable in a folder that cannot be listed
            return []

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def path(self, name: str) -> str:
        return os.path.join(self._prefix, name)

    def _open(self, name: str) -> Source:
        return FileSource(self.path(name), mapped=self._mapped)


class LoneFolder(Folder):
    """The surroundings of bytes or a file object: nothing but that one file, under the name `LONE`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name)
        self._source = source

    def names(self) -> list[str]:
        return [LONE]

    def has(self, name: str) -> bool:
        return name == LONE

    def path(self, name: str) -> str:
        return self.name if name == LONE else name

    def _open(self, name: str) -> Source:
        return self._source


LONE = "<file>"


def is_inside(name: str) -> bool:
    """Whether a file name stays in its folder on every platform. Links are not resolved: Hub caches are links."""
    windows = PureWindowsPath(name)
    return bool(PurePosixPath(name).parts) and not (
        _CONTROL.search(name) or windows.anchor or ".." in windows.parts
    )


def check_inside(name: object, file: str) -> str:
    """Return a file name that `file` gives, if it stays in the folder."""
    if not isinstance(name, str) or not is_inside(name):
        raise InvalidError(
            "name-in-folder",
            f"it names {quote(name)}, which is no file inside its folder",
            file=file,
        )
    return name


def is_url(location: str) -> bool:
    return _URL.match(location) is not None
