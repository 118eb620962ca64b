"""Folders, in which the files of a model are found by name.

Every file is opened through a folder, since a model's shards and config lie beside each other. A
folder opens each file once, and closes them all when it is closed. A name that comes from inside
a file, such as a shard's name in an index, must pass `check_inside` before it is used.
"""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import BinaryIO, TypeAlias

from uqff.errors import InvalidError, quote
from uqff.spelling import expand_home
from uqff.storage import process
from uqff.storage.source import FileSource, Source

Location: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
"""What a caller may give for an input: a path, a URL, the bytes of a file, or a file object."""

LONE = "<file>"
"""The name of the one file in a `LoneFolder`."""

# A scheme has at least two characters, as one letter would be a Windows drive. fsspec allows
# more schemes in front, as in "simplecache::s3://".
_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")

HUB_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
"""How a link to the Hugging Face Hub begins. People often leave out the scheme."""

# Control characters and lone surrogates. `str.isprintable` would also refuse wide spaces and
# joiners, which are part of many scripts.
_FORBIDDEN_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Folder(ABC):
    """A place that holds files, on this machine or behind a network.

    Attributes:
        name: The folder's path or URL, for messages.
        sources: The files that have been opened so far, by name.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.sources: dict[str, Source] = {}
        self._lock = threading.Lock()
        process.call_after_fork(self, type(self)._recover_from_fork)

    def _recover_from_fork(self) -> None:
        """Let go of whatever belongs to the parent's threads."""
        self._lock = threading.Lock()

    @abstractmethod
    def names(self) -> list[str]:
        """List what lies directly in the folder, sorted.

        The list is empty if the folder cannot be listed, as on most web servers. So look for a
        known name with `has`.
        """

    def names_in(self, subfolder: str) -> list[str]:
        """Like `names`, for a subfolder. The list is also empty if there is no such subfolder."""
        return []

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether `name` is a file. It may lead into a subfolder, with forward slashes."""

    @abstractmethod
    def path(self, name: str) -> str:
        """Return the path or URL by which messages name one of the folder's files."""

    @abstractmethod
    def _open(self, name: str) -> Source:
        """Open a file that has not been opened yet."""

    def open(self, name: str) -> Source:
        """Return the source of a file, opening it on first use. The folder closes it."""
        with self._lock:
            if name not in self.sources:
                self.sources[name] = self._open(name)
            return self.sources[name]

    def prefetch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Announce whose headers will be read next, so a remote folder can fetch them together."""

    def pinned(self, location: str) -> str:
        """Respell the location that led here, so that it leads another process to the same files.

        On the Hub this adds the commit, since a branch may move on in the meantime.
        """
        return location

    def close(self) -> None:
        """Close every file that was opened."""
        for source in self.sources.values():
            source.close()


class LocalFolder(Folder):
    """A folder on this machine. With `mapped`, its files may be mapped into memory."""

    def __init__(self, name: str, *, mapped: bool = True) -> None:
        super().__init__(name or os.curdir)
        self._prefix = name  # It stays empty for a bare file name, which messages show as given.
        self._mapped = mapped

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.name))
        except PermissionError:  # Files may be readable in a folder that cannot be listed.
            return []

    def names_in(self, subfolder: str) -> list[str]:
        path = self.path(subfolder)
        return LocalFolder(path).names() if os.path.isdir(path) else []

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def path(self, name: str) -> str:
        return os.path.join(self._prefix, name)

    def _open(self, name: str) -> Source:
        return FileSource(self.path(name), mapped=self._mapped)

    def pinned(self, location: str) -> str:
        return expand_home(location)  # Another process may have another home folder.


class LoneFolder(Folder):
    """Stands in for the folder of bytes or a file object. It holds that one file, as `LONE`."""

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


def is_inside(name: str) -> bool:
    """Return whether a file name stays within its folder on every platform.

    Links are not resolved, because the Hub's cache consists of links that lead elsewhere.
    """
    if not PurePosixPath(name).parts or _FORBIDDEN_CHARACTER.search(name):
        return False
    path = PureWindowsPath(name)  # It knows drives, and both kinds of slash.
    return not path.anchor and ".." not in path.parts


def check_inside(name: object, file: str) -> str:
    """Return a name that was read from `file`, or raise if it is no file within the folder."""
    if not isinstance(name, str) or not is_inside(name):
        message = f"it names {quote(name)}, which is no file inside its folder"
        raise InvalidError("name-in-folder", message, file=file)
    return name


def is_url(location: str) -> bool:
    """Return whether a location is a URL rather than a path."""
    if _URL.match(location):
        return True
    site = HUB_SITE.match(location)
    return site is not None and not os.path.isdir(site[0])  # `wget -r` makes such a folder.
