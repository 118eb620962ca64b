"""Finds the folder and the file that a caller means by a path, a URL, bytes or a file object.

This is the one module that knows every kind of folder. The remote kinds are imported only when
a URL is given, so that opening a local file stays quick.
"""

import errno
import os
from typing import Any

from uqff.errors import ArgumentError
from uqff.spelling import expand_home
from uqff.storage.buffers import as_bytes
from uqff.storage.folder import LONE, Folder, LocalFolder, Location, LoneFolder, is_url
from uqff.storage.source import MemorySource, Source, StreamSource, is_seekable, name_stream


def locate(location: Location, *, mapped: bool = True) -> tuple[Folder, str | None]:
    """Find the folder that a location is, or that it lies in.

    Args:
        location: A path, a URL, the bytes of a file, or a binary file object.
        mapped: Whether local files may be mapped into memory.

    Returns:
        The folder, which the caller must close, and the name of the file within it. The name is
        None if the location is the folder itself.

    Raises:
        OSError: Nothing is there, or it cannot be reached.
        ArgumentError: The URL is malformed.
        TypeError: The location is of none of these kinds.
    """
    if isinstance(location, str) and is_url(location):
        return _locate_url(location, mapped)
    if isinstance(location, str | os.PathLike):
        return _locate_path(expand_home(location), mapped)
    return LoneFolder(_open_lone_file(location)), LONE


def _locate_path(path: str, mapped: bool) -> tuple[Folder, str | None]:
    if os.path.isdir(path):
        return LocalFolder(path, mapped=mapped), None
    if os.path.exists(path):
        parent, name = os.path.split(path)
        return LocalFolder(parent, mapped=mapped), name
    cause = "a link whose target is gone" if os.path.islink(path) else "no such file or folder"
    raise FileNotFoundError(errno.ENOENT, cause, path)


def _locate_url(url: str, mapped: bool) -> tuple[Folder, str | None]:
    from uqff.storage import hub, stores, web

    url = hub.convert_page_url(url) or (url if "://" in url else f"https://{url}")
    scheme = url.partition("://")[0].lower()
    if scheme == "hf":
        return hub.locate(url, mapped)
    if scheme in ("http", "https"):
        return web.locate(url)
    if scheme == "file" and (path := _find_local_path(url)) is not None:
        return _locate_path(path, mapped)
    return stores.locate(url)


def _find_local_path(file_url: str) -> str | None:
    """Return the path that a file:// URL stands for, or None if it names another machine."""
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    try:
        parts = urlsplit(file_url)
    except ValueError:
        raise ArgumentError("the host of the file:// URL is malformed") from None
    return url2pathname(parts.path) if parts.netloc in ("", "localhost") else None


def _open_lone_file(given: Any) -> Source:
    """Make a source of bytes or a file object. A stream that cannot seek is read whole."""
    try:
        return MemorySource(as_bytes(memoryview(given)))
    except TypeError:
        if not hasattr(given, "read"):
            raise TypeError(
                f"expected a path, a URL, bytes or a binary file, not {type(given).__name__}"
            ) from None
    name = name_stream(given)
    if is_seekable(given):
        return StreamSource(given, given.tell())
    return MemorySource(as_bytes(given.read()), name)
