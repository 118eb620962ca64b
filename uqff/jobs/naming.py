"""The name that a model's files get: the caller's, or else that of the source."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from uqff.errors import ArgumentError, quote
from uqff.storage.folder import Location, is_url

_USUAL_NAME = "model"
_MAX_NAME_NBYTES = 200  # file systems allow 255, and a type and a shard's number follow
_NOT_IN_FILE_NAME = re.compile('[<>:"/\\\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]')  # on some system

_HUB_REPOSITORY = re.compile(r"hf://(?:datasets/|spaces/)?(?:[^/@#]+/)?(?P<name>[^/@#]+)")
_HUB_CACHE = re.compile(r"models--(?:.+?--)?(?P<name>.+)")
_REPOSITORY = re.compile(
    r"""^hf://(?!datasets/|spaces/)(\w[\w.-]*)/(\w[\w.-]*)(?=[/@\#]|$)
    | /models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/""",
    re.ASCII | re.X,
)
_WEIGHT_FILE = re.compile(r".*\.(safetensors|uqff|gguf|json|bin|pt|pth|ckpt)", re.I | re.S)
_GGUF_FILE = re.compile(
    r"""(?P<name>.*?)
    ((^|[-._])(i?q[0-9]k?(_[0-9a-z]{1,3})*|b?f16|f32))?  # a type or a mix
    (-[0-9]{5}-of-[0-9]{5})?\.gguf""",
    re.I | re.S | re.X,
)


def check_name(name: str | None) -> str | None:
    """Return a name that a caller has chosen, or None if there is none.

    Raises:
        ArgumentError: It cannot be the start of a file's name on every system.
    """
    if name is None:
        return None
    if not name.strip() or name.startswith(".") or _NOT_IN_FILE_NAME.search(name):
        raise ArgumentError(
            f"the name {quote(name)} cannot start the name of a file; "
            "use letters, digits and signs such as - and _, and do not begin with a dot"
        )
    if len(name.encode()) > _MAX_NAME_NBYTES:
        raise ArgumentError(f"the name {quote(name)} has more than {_MAX_NAME_NBYTES} bytes")
    return name


def derive_name(source: Location) -> str:
    """Return what a source is called, in a form that can start the name of a file.

    That is the name of its repository or folder. A GGUF file is a whole model, so its own name
    comes first, without the type that it may end in.
    """
    if not isinstance(source, str | os.PathLike):
        return _USUAL_NAME
    for candidate in _list_candidates(os.fsdecode(source)):
        name = _NOT_IN_FILE_NAME.sub("-", candidate).lstrip(".").strip()
        if name and name != _USUAL_NAME and len(name.encode()) <= _MAX_NAME_NBYTES:
            return name
    return _USUAL_NAME


def derive_repository(source: Location) -> str | None:
    """Return the repository of a source that is on the Hub or in its cache, such as `org/name`."""
    if not isinstance(source, str | os.PathLike):
        return None
    location = os.fsdecode(source)
    found = _REPOSITORY.search(
        location if is_url(location) else Path(location).absolute().as_posix()
    )
    return None if found is None else "/".join(filter(None, found.groups()))


def _list_candidates(location: str) -> list[str]:
    """Return the names that a path or URL suggests, the best first."""
    if is_url(location):
        parts = [unquote(part) for part in urlsplit(location).path.split("/") if part]
    else:
        parts = list(Path(os.path.abspath(location)).parts[1:])

    file = parts.pop() if parts and _WEIGHT_FILE.fullmatch(parts[-1]) else ""
    candidates = [gguf["name"]] if (gguf := _GGUF_FILE.fullmatch(file)) else []
    if repository := _HUB_REPOSITORY.match(location):
        return [*candidates, repository["name"]]
    # The Hub's cache keeps a repository in models--ORG--NAME/snapshots/COMMIT.
    if len(parts) >= 3 and parts[-2] == "snapshots" and (cached := _HUB_CACHE.fullmatch(parts[-3])):
        return [*candidates, cached["name"]]
    return candidates + parts[-1:]
