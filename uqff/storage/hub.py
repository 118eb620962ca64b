"""Reads hf:// addresses from the Hugging Face Hub.

A branch or tag is resolved to a commit once, so all files come from the same commit. A file that
is in the Hub's local cache is read from there. Any other is read over HTTP, and is not added to
that cache. The endpoint, the token and offline mode are those of `huggingface_hub`.
"""

import errno
import json
import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote

from uqff import limits
from uqff.errors import ArgumentError
from uqff.extras import require
from uqff.storage.folder import Folder
from uqff.storage.http_client import Client, read_body
from uqff.storage.remote import RemoteFolder
from uqff.storage.source import FileSource, Source
from uqff.storage.web import WebSource, quote_component

log = logging.getLogger("uqff")

_COMMIT = r"[0-9a-f]{40}"
_WORD = r"\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[^/#?]+"

# hf://[datasets/]org/name[@revision][/path][#commit]
# With the last part a job tells its workers the commit, while the model keeps the name that the
# user gave it.
_HUB_URL = re.compile(
    r"hf://(?:(?P<repo_type>dataset|space)s/(?=[^/]+/))?"
    rf"(?P<repo>{_WORD}(?:/{_WORD})?)"
    rf"(?:@(?P<revision>{_REVISION}))?"
    r"(?:/(?P<path>.*?))?"
    rf"(?:#(?P<commit>{_COMMIT}))?",
    re.ASCII,
)

# The address of a repository, folder or file as a browser shows it.
_PAGE_URL = re.compile(
    r"https://huggingface\.co/"
    rf"(?P<repo>(?:datasets/|spaces/)?{_WORD}/{_WORD})"
    rf"(?:/(?:resolve|blob|tree)/(?P<revision>{_REVISION})(?P<path>/[^?#]*)?|/)?"
    r"(?:\?.*)?",
    re.ASCII,
)

_PURPOSE = "reading from the Hugging Face Hub"
_ADVICE = (
    "; check the name and revision on the Hub, and for a private or gated model run `hf auth login`"
)


def convert_page_url(url: str) -> str | None:
    """Return the hf:// form of an address copied from the Hub's site, or None for any other."""
    match = _PAGE_URL.fullmatch(url)
    if match is None:
        return None
    revision = match["revision"] or "main"
    path = unquote(match["path"] or "")
    return f"hf://{match['repo']}@{revision}{path}"


def locate(url: str, mapped: bool) -> tuple[Folder, str | None]:
    """Return the folder of an hf:// URL, and the file's name in it unless the URL is the folder."""
    match = _HUB_URL.fullmatch(url)
    if match is None:
        raise ArgumentError(
            "an address on the Hub is hf://org/name, then @revision and /path if needed"
        )
    repo_url = url[: match.end("revision" if match["revision"] else "repo")]
    revision = match["commit"] or unquote(match["revision"] or "main")
    path = (match["path"] or "").strip("/")

    folder = HubFolder(repo_url, match["repo_type"] or "model", match["repo"], mapped)
    try:
        folder.resolve(revision)
        return folder, folder.descend(path)
    except BaseException:
        folder.close()
        raise


class HubFolder(RemoteFolder):
    """A folder within one commit of a repository. Call `resolve` before anything else."""

    def __init__(self, name: str, repo_type: str, repo: str, mapped: bool) -> None:
        super().__init__(name)
        self._hub = require("huggingface_hub", "remote", _PURPOSE)
        self._settings = require("huggingface_hub.constants", "remote", _PURPOSE)
        self._client = Client(self.fetcher, self._settings.ENDPOINT, self._find_token(), _ADVICE)
        self._repo_type = repo_type
        self._repo = repo
        self._mapped = mapped
        self._commit = ""
        self._repo_files: set[str] = set()  # The paths of all files, from the repository's root.
        self._prefix = ""  # This folder's own path from that root, with a final slash.

    def _find_token(self) -> str | None:
        if self._settings.HF_HUB_OFFLINE or self._settings.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            return None
        token: str | None = self._hub.get_token()
        return token

    def resolve(self, revision: str) -> None:
        """Find the commit that a revision stands for, and list its files.

        Like the Hub's own client, this falls back on the cache when there is no network.
        """
        try:
            if self._settings.HF_HUB_OFFLINE:
                message = "it is not in the Hub's cache, and HF_HUB_OFFLINE is set"
                raise ConnectionError(errno.EIO, message, self.name)
            self.fetcher.call_with_retries(self.name, lambda: self._resolve_online(revision))
        except ConnectionError:
            self._resolve_from_cache(revision)
            if not self._repo_files:
                raise
            log.info(
                "The Hub is not reached, so %s is read from its cache, at commit %s.",
                self.name,
                self._commit[:8],
            )

    def _resolve_online(self, revision: str) -> None:
        repo_api = f"{self._settings.ENDPOINT}/api/{self._repo_type}s/{self._repo}"
        url = f"{repo_api}/revision/{quote_component(revision, safe='')}"
        with self._client.get(url, self.name) as response:
            content = read_body(response, limits.JSON_NBYTES.maximum)
        listing = _parse_listing(content or b"")
        if listing is None:
            message = "the answer is not the Hub's; check HF_ENDPOINT and proxies"
            raise OSError(errno.EIO, message, self.name)
        self._commit, self._repo_files = listing

    def _resolve_from_cache(self, revision: str) -> None:
        folder_name = f"{self._repo_type}s--{self._repo.replace('/', '--')}"
        cache = Path(self._settings.HF_HUB_CACHE, folder_name)
        ref = cache / "refs" / revision
        self._commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
        if re.fullmatch(_COMMIT, self._commit):
            snapshot = cache / "snapshots" / self._commit
            files = (path for path in snapshot.rglob("*") if path.is_file())
            self._repo_files = {path.relative_to(snapshot).as_posix() for path in files}

    def descend(self, path: str) -> str | None:
        """Move from the root to the folder that `path` is or lies in. Return a file's name."""
        subfolder, name = path, None
        if path in self._repo_files:
            subfolder, _, name = path.rpartition("/")
        if subfolder:
            prefix = f"{subfolder}/"
            if not any(file.startswith(prefix) for file in self._repo_files):
                raise self.make_missing_error(subfolder)
            self.name = self.path(subfolder)
            self._prefix = prefix
        return name

    def names(self) -> list[str]:
        within = (file for file in self._repo_files if file.startswith(self._prefix))
        return sorted({file.removeprefix(self._prefix).partition("/")[0] for file in within})

    def has(self, name: str) -> bool:
        return self._prefix + name in self._repo_files

    def _connect(self, name: str) -> Source:
        if not self.has(name):
            raise self.make_missing_error(name)
        file = self._prefix + name
        identity = f"{self._repo} {self._commit} {file}"
        cached_path = self._find_in_cache(file)
        if cached_path is not None:
            return _CachedSource(cached_path, self.path(name), identity, self._mapped)
        section = "" if self._repo_type == "model" else f"{self._repo_type}s/"
        repo_url = f"{self._settings.ENDPOINT}/{section}{self._repo}"
        url = f"{repo_url}/resolve/{self._commit}/{quote_component(file)}"
        return WebSource(self._client, url, self.path(name), identity)

    def _find_in_cache(self, file: str) -> str | None:
        try:
            found = self._hub.try_to_load_from_cache(
                self._repo, file, revision=self._commit, repo_type=self._repo_type
            )
        except ValueError as error:  # Its rules for a repository's name are stricter than ours.
            raise ArgumentError(f"{self.name}: {error}") from None
        # In place of a path, the answer may be None or a marker for "known not to exist".
        return os.fspath(found) if isinstance(found, str | os.PathLike) else None

    def pinned(self, location: str) -> str:
        return f"{convert_page_url(location) or location}#{self._commit}"

    def close(self) -> None:
        super().close()
        self._client.close()


def _parse_listing(content: bytes) -> tuple[str, set[str]] | None:
    """Return the commit and the files that the Hub's API lists, or None for any other answer."""
    try:
        info = json.loads(content)
        commit = info["sha"]
        files = {str(entry["rfilename"]) for entry in info["siblings"]}
        return (commit, files) if re.fullmatch(_COMMIT, commit) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


class _CachedSource(FileSource):
    """A file in the Hub's local cache, under the name and identity that it has on the Hub.

    That way a job resumes, and its workers agree, whether or not each of them has the cache.
    """

    def __init__(self, path: str, name: str, identity: str, mapped: bool) -> None:
        super().__init__(path, mapped=mapped)
        self.name = name
        self._identity = identity

    @property
    def identity(self) -> str:
        return self._identity

    @property
    def shared_identity(self) -> str:
        return self._identity
