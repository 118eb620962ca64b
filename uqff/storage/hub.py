"""Reads hf:// addresses from the Hugging Face Hub.

A branch or tag is resolved to a commit once, so all files come from the same commit. A file that
is in the Hub's local cache is read from there. Any other is read over HTTP, and is not added to
that cache.

`huggingface_hub` supplies the syntax of addresses, the endpoint, the token, offline mode and the
cache. The requests are our own, because its calls that list files have no timeout, and its errors
show signed links.
"""

import contextlib
import dataclasses
import errno
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from uqff import limits
from uqff.errors import ArgumentError
from uqff.extras import require
from uqff.storage.folder import HUB_SITE, Folder
from uqff.storage.http_client import Client, read_body
from uqff.storage.remote import RemoteFolder
from uqff.storage.source import FileSource, Source
from uqff.storage.web import WebSource, quote_component

log = logging.getLogger("uqff")

T = TypeVar("T")

_COMMIT = r"[0-9a-f]{40}"

# A job tells its workers the commit by adding "#commit", so the model keeps the name that it had.
_PIN = re.compile(rf"#({_COMMIT})$")

# The Hub redirects the oldest models' names, such as gpt2, but its parser wants an owner.
_WITHOUT_OWNER = re.compile(r"hf://(\w[\w.-]*(?:@.*)?)")
_NO_OWNER = "no-owner/"

_PURPOSE = "reading from the Hugging Face Hub"
_ADVICE = {
    "GatedRepo": "the repository is gated: ask for access on its page, and run `hf auth login`",
    "RevisionNotFound": "the repository has no such revision",
    "RepoNotFound": "check the name on the Hub, and for a private model run `hf auth login`",
    "": "check the name and revision, and for a private or gated model run `hf auth login`",
}


def _parse_address(address: str) -> Any:
    """Return the `HfUri` of an hf:// URL or a link, or None unless that is in a repository."""
    hub = require("huggingface_hub", "remote", _PURPOSE)
    try:
        uri = hub.parse_hf_uri(address)
    except ValueError:
        return None
    return uri if uri.is_repo else None


def _format_repo_url(uri: Any) -> str:
    url: str = dataclasses.replace(uri, path_in_repo="").to_uri()
    return url.replace("hf://models/", "hf://", 1).replace(f"hf://{_NO_OWNER}", "hf://", 1)


def convert_page_url(url: str) -> str | None:
    """Return the hf:// form of a link copied from the Hub's site, or None for any other URL."""
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if site := HUB_SITE.match(url):
        path = url[site.end() :]
    elif endpoint and url.startswith(f"{endpoint}/"):
        path = url.removeprefix(f"{endpoint}/")
    else:
        return None
    uri = _parse_address(f"https://huggingface.co/{path}")
    if uri is None:
        return None
    repo_url = _format_repo_url(dataclasses.replace(uri, revision=uri.revision or "main"))
    return f"{repo_url}/{uri.path_in_repo}".removesuffix("/")


def locate(url: str, mapped: bool) -> tuple[Folder, str | None]:
    """Return the folder of an hf:// URL, and the file's name in it unless the URL is the folder."""
    pin = _PIN.search(url)
    address = _PIN.sub("", url).rstrip("/")
    if ownerless := _WITHOUT_OWNER.fullmatch(address):
        address = f"hf://{_NO_OWNER}{ownerless[1]}"
    uri = _parse_address(address) if "://" in address else None
    if uri is None:
        raise ArgumentError(
            "an address on the Hub is hf://org/name, then @revision and /path if needed"
        )
    folder = HubFolder(_format_repo_url(uri), uri.type, uri.id.removeprefix(_NO_OWNER), mapped)
    try:
        folder.resolve(pin[1] if pin else uri.revision or "main")
        return folder, folder.descend(uri.path_in_repo)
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

        Like the Hub's own client, this falls back on the cache if the Hub cannot be reached or
        refuses, as it does for a private model without a token.
        """
        repo_api = f"{self._settings.ENDPOINT}/api/{self._repo_type}s/{self._repo}"
        try:
            if self._settings.HF_HUB_OFFLINE:
                message = "it is not in the Hub's cache, and HF_HUB_OFFLINE is set"
                raise ConnectionError(errno.EIO, message, self.name)
            url = f"{repo_api}/revision/{quote_component(revision, safe='')}"
            (self._commit, siblings), _ = self._ask(url, _parse_revision)
        except OSError:
            self._resolve_from_cache(revision)
            if not self._repo_files:
                raise
            log.info(
                "The Hub does not serve %s now, so only its files in the cache are read, "
                "at commit %s.",
                self.name,
                self._commit[:8],
            )
        else:
            self._repo_files = self._list_tree(repo_api, siblings)

    def _list_tree(self, repo_api: str, siblings: set[str]) -> set[str]:
        """List the commit's files page by page. `siblings` is the list that came with it."""
        files: set[str] = set()
        seen_urls = []
        url: str | None = f"{repo_api}/tree/{self._commit}?recursive=true"
        while url is not None and url not in seen_urls:
            seen_urls.append(url)
            try:
                page, url = self._ask(url, _parse_tree_page)
            except OSError as error:
                # Some mirrors lack this call. The other list is cut short only if it is huge.
                lacks_call = len(seen_urls) == 1 and not isinstance(error, ConnectionError)
                if not lacks_call or not siblings:
                    raise
                page, url = siblings, None
            files |= page
        return files

    def _ask(self, url: str, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        """Call the Hub's API. Return its parsed answer, and the URL of the next page, if any."""

        def attempt() -> tuple[T, str | None]:
            with self._client.get(url, self.name) as response:
                content = read_body(response, limits.JSON_NBYTES.maximum)
            try:
                return parse(json.loads(content or b"")), response.links.get("next", {}).get("url")
            except (ValueError, LookupError, TypeError, RecursionError):
                message = "the answer is not the Hub's; check HF_ENDPOINT and proxies"
                raise OSError(errno.EIO, message, self.name) from None

        return self.fetcher.call_with_retries(self.name, attempt)

    def _resolve_from_cache(self, revision: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            # Asking for no file finds the snapshot however few of its files were downloaded.
            snapshot = Path(
                self._hub.snapshot_download(
                    self._repo,
                    repo_type=self._repo_type,
                    revision=revision,
                    allow_patterns=[],
                    local_files_only=True,
                )
            )
            self._commit = snapshot.name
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
        return self._list_under(self._prefix)

    def names_in(self, subfolder: str) -> list[str]:
        return self._list_under(f"{self._prefix}{subfolder}/")

    def _list_under(self, prefix: str) -> list[str]:
        within = (file for file in self._repo_files if file.startswith(prefix))
        return sorted({file.removeprefix(prefix).partition("/")[0] for file in within})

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
        return WebSource(self._client, url, self.path(name), identity).refuse_page()

    def _find_in_cache(self, file: str) -> str | None:
        found = self._hub.try_to_load_from_cache(
            self._repo, file, revision=self._commit, repo_type=self._repo_type
        )
        # In place of a path, the answer may be None or a marker for "known not to exist".
        return os.fspath(found) if isinstance(found, str | os.PathLike) else None

    def pinned(self, location: str) -> str:
        return f"{_PIN.sub('', convert_page_url(location) or location)}#{self._commit}"

    def close(self) -> None:
        super().close()
        self._client.close()


def _parse_revision(answer: Any) -> tuple[str, set[str]]:
    """Return the commit and the files in the Hub's description of a revision."""
    if not re.fullmatch(_COMMIT, answer["sha"]):
        raise ValueError("no commit")
    return answer["sha"], {str(entry["rfilename"]) for entry in answer.get("siblings") or ()}


def _parse_tree_page(answer: Any) -> set[str]:
    if not isinstance(answer, list):
        raise TypeError("no list")
    return {str(entry["path"]) for entry in answer if entry["type"] == "file"}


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
