"""The Hugging Face Hub: one commit of a repository, from the Hub's local cache where that has a file."""

import errno
import json
import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from uqff import limits
from uqff.errors import ArgumentError
from uqff.extras import require
from uqff.storage.folder import Folder
from uqff.storage.remote import RemoteFolder
from uqff.storage.source import FileSource, Source
from uqff.storage.web import Client, WebSource

log = logging.getLogger("uqff")

_COMMIT = r"[0-9a-f]{40}"
_WORD = r"\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[^/#?]+"
# What follows # is how a job tells its workers the commit, while the model keeps the name that it was given.
_URL = re.compile(
    rf"hf://(?:(?P<kind>dataset|space)s/(?=[^/]+/))?(?P<repo>{_WORD}(?:/{_WORD})?)(?:@(?P<revision>{_REVISION}))?"
    rf"(?:/(?P<path>.*?))?(?:#(?P<commit>{_COMMIT}))?",
    re.A,
)
_PAGE = re.compile(
    rf"https://huggingface\.co/(?P<repo>(?:datasets/|spaces/)?{_WORD}/{_WORD})"
    rf"(?:/(?:resolve|blob|tree)/(?P<revision>{_REVISION})(?P<path>/[^?#]*)?|/)?(?:\?.*)?",
    re.A,
)
_ADVICE = (
    "; check the name and revision on the Hub, and for a private or gated model run `hf auth login`"
)


def convert_page_url(url: str) -> str | None:
    """The hf:// form of an address that was copied from the Hub's site."""
    match = _PAGE.fullmatch(url)
    return (
        match
        and f"hf://{match['repo']}@{match['revision'] or 'main'}{unquote(match['path'] or '')}"
    )


class _Cached(FileSource):
    """Has the identity of the file on the Hub, so that a job resumes, and workers agree, with or without a cache."""

    def __init__(self, path: str, name: str, pinned: str, mapped: bool) -> None:
        super().__init__(path, mapped=mapped)
        self.name, self._pinned = name, pinned

    @property
    def identity(self) -> str:
        return self._pinned

    @property
    def shared_identity(self) -> str:
        return self._pinned


class HubFolder(RemoteFolder):
    def __init__(self, name: str, kind: str, repo: str, mapped: bool) -> None:
        super().__init__(name)
        self._hub = require("huggingface_hub", "remote", "reading from the Hugging Face Hub")
        self._settings: Any = require(
            "huggingface_hub.constants", "remote", "reading from the Hugging Face Hub"
        )
        self._kind, self._repo, self._mapped = kind, repo, mapped
        offline = self._settings.HF_HUB_OFFLINE
        token = (
            None
            if offline or self._settings.HF_HUB_DISABLE_IMPLICIT_TOKEN
            else self._hub.get_token()
        )
        self._client = Client(self.fetcher, self._settings.ENDPOINT, token, _ADVICE)
        self.commit, self.prefix = "", ""
        self.files: set[str] = set()

    def resolve(self, revision: str) -> None:
        """Fix the commit and learn its files. Like the Hub's own client, fall back on the cache without a network."""
        url = f"{self._settings.ENDPOINT}/api/{self._kind}s/{self._repo}/revision/{quote(revision, safe='')}"
        try:
            if self._settings.HF_HUB_OFFLINE:
                raise ConnectionError(
                    errno.EIO, "it is not in the Hub's cache, and HF_HUB_OFFLINE is set", self.name
                )
            self.fetcher.retrying(self.name, lambda: self._list(url))
        except ConnectionError:
            if not self._list_cache(revision):
                raise
            log.info(
                "The Hub is not reached, so %s is read from its cache, at commit %s.",
                self.name,
                self.commit[:8],
            )

    def _list(self, url: str) -> None:
        with self._client.get(url, self.name) as response:
            content = self._client.body(response, limits.JSON_NBYTES.maximum)
        try:
            info = json.loads(content or b"")
            self.commit, self.files = (
                info["sha"],
                {str(entry["rfilename"]) for entry in info["siblings"]},
            )
            if not re.fullmatch(_COMMIT, self.commit):
                raise ArgumentError
        except (ValueError, LookupError, TypeError, RecursionError):
            raise OSError(
                errno.EIO, "the answer is not the Hub's; check HF_ENDPOINT and proxies", self.name
            ) from None

    def _list_cache(self, revision: str) -> bool:
        cache = Path(self._settings.HF_HUB_CACHE, f"{self._kind}s--{self._repo.replace('/', '--')}")
        ref = cache / "refs" / revision
        self.commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
        if re.fullmatch(_COMMIT, self.commit):
            snapshot = cache / "snapshots" / self.commit
            self.files = {
                path.relative_to(snapshot).as_posix()
                for path in snapshot.rglob("*")
                if path.is_file()
            }
        return bool(self.files)

    def names(self) -> list[str]:
        inside = (
            file.removeprefix(self.prefix) for file in self.files if file.startswith(self.prefix)
        )
        return sorted({file.partition("/")[0] for file in inside})

    def has(self, name: str) -> bool:
        return self.prefix + name in self.files

    def _connect(self, name: str) -> Source:
        if not self.has(name):
            raise self.missing(name)
        file = self.prefix + name
        pinned = f"{self._repo} {self.commit} {file}"
        cached = self._hub.try_to_load_from_cache(
            self._repo, file, revision=self.commit, repo_type=self._kind
        )
        if isinstance(cached, str | os.PathLike):
            return _Cached(os.fspath(cached), self.path(name), pinned, self._mapped)
        kind = "" if self._kind == "model" else f"{self._kind}s/"
        url = f"{self._settings.ENDPOINT}/{kind}{self._repo}/resolve/{self.commit}/{quote(file)}"
        return WebSource(self._client, url, self.path(name), pinned)

    def pinned(self, location: str) -> str:
        return f"{convert_page_url(location) or location}#{self.commit}"

    def close(self) -> None:
        super().close()
        self._client.close()


def locate(url: str, mapped: bool) -> tuple[Folder, str | None]:
    if (match := _URL.fullmatch(url)) is None:
        raise ArgumentError(
            "an address on the Hub is hf://org/name, then @revision and /path if needed"
        )
    root = url[: match.end("revision" if match["revision"] else "repo")]
    folder = HubFolder(root, match["kind"] or "model", match["repo"], mapped)
    try:
        folder.resolve(match["commit"] or unquote(match["revision"] or "main"))
        path, name = (match["path"] or "").strip("/"), None
        if path in folder.files:
            path, _, name = path.rpartition("/")
        if path:
            if not any(file.startswith(f"{path}/") for file in folder.files):
                raise folder.missing(path)
            folder.name, folder.prefix = folder.path(path), f"{path}/"
        return folder, name
    except BaseException:
        folder.close()
        raise
