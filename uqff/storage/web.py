"""Files and folders on a web server, read with requests for ranges.

Nothing that a server sends is taken on trust. Every answer must be the range that was asked for,
of the same version of the file that was opened. A file that changes while it is being read is
therefore an error, and never a mix of old and new bytes. But one answer alone never shows that a
file is absent or has changed, since it may be a proxy's or a maintenance page.
"""

import contextlib
import errno
import hashlib
import html
import re
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from uqff import limits
from uqff.storage import process
from uqff.storage.buffers import Bytes, allocate, as_bytes
from uqff.storage.fetching import TransientError, redact
from uqff.storage.folder import Folder
from uqff.storage.http_client import (
    PARTIAL_CONTENT,
    RANGE_PAST_END,
    READ_NBYTES,
    WHOLE_FILE,
    Client,
    read_body,
)
from uqff.storage.remote import HEAD_NBYTES, MAX_REQUEST_NBYTES, RemoteFolder, RemoteSource
from uqff.storage.source import Source

_SAMPLE_NBYTES = 1024
_SENDS_OTHER = "the server sends something else in place of the file"
_USUAL_MODEL_FILES = ("config.json", "model.safetensors", "adapter_config.json")

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")
_HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
# Apache and nginx give their index pages the first title, and Python's http.server the second.
_INDEX_TITLE = re.compile(r"<title>\s*(Index of|Directory listing for) ", re.IGNORECASE)
_LINK = re.compile(r'href="(?:\./)?([^"/?#]+)/?"', re.IGNORECASE)


def locate(url: str) -> tuple[Folder, str | None]:
    """Return the folder of a URL, and the file's name in it unless the URL is the folder.

    A URL without a final slash may be either. It is taken for a file, unless the server has no
    file there or only a web page, and there are signs of a folder.
    """
    without_fragment = url.partition("#")[0]
    address, _, query = without_fragment.partition("?")
    is_bare_host = address.count("/") < 3
    if address.endswith("/") or is_bare_host:
        return WebFolder(address, query, {}), None

    parent_address, _, spelling = address.rpartition("/")
    name = unquote(spelling)
    with contextlib.ExitStack() as cleanup:
        parent = WebFolder(parent_address, query, {name: spelling})
        cleanup.callback(parent.close)
        if not _is_file(parent, name):
            folder = WebFolder(address, query, {})
            if folder.names() or any(folder.has(usual) for usual in _USUAL_MODEL_FILES):
                return folder, None
            folder.close()
        parent.open(name)  # If there is no such file, this raises with the server's answer.
        cleanup.pop_all()
        return parent, name


def _is_file(folder: Folder, name: str) -> bool:
    try:
        source = folder.open(name)
    except (FileNotFoundError, PermissionError):
        return False
    return isinstance(source, WebSource) and not source.is_page


class WebFolder(RemoteFolder):
    """The files under one URL.

    Args:
        address: The folder's URL, without a query string.
        query: The query string. Every file is requested with it, since a signature may cover a
            whole folder.
        spellings: The names that the user gave, each as it stood in the URL. A signature covers
            the path exactly as it is spelled.
    """

    def __init__(self, address: str, query: str, spellings: dict[str, str]) -> None:
        super().__init__(redact(address))
        self._address = address.removesuffix("/")
        self._query_suffix = f"?{query}" if query else ""
        self._spellings = spellings
        self._client = Client(self.fetcher, address)
        self._listing: list[str] | None = None
        self._answers_404: bool | None = None

    def names(self) -> list[str]:
        if self._listing is None:
            self._listing = _parse_index_page(self._fetch_page())
        return self._listing

    def _fetch_page(self) -> str:
        """Return the folder's own web page, or an empty text.

        Most servers have no such page, and may say so in any way. So there are only two tries.
        """
        url = f"{self._address}/{self._query_suffix}"
        for _ in range(2):
            with (
                contextlib.suppress(OSError, TransientError),
                self._client.get(url, self.name) as response,
            ):
                if _is_labelled_html(response):
                    page = (read_body(response, MAX_REQUEST_NBYTES) or b"").decode(errors="replace")
                    if _INDEX_TITLE.search(page):
                        return page
        return ""

    def _make_source(self, name: str) -> "WebSource":
        spelling = self._spellings.get(name) or quote_component(name)
        url = f"{self._address}/{spelling}{self._query_suffix}"
        return WebSource(self._client, url, self.path(name))

    def _connect(self, name: str) -> Source:
        if name in self._spellings:
            return self._make_source(name)
        try:
            return self._make_source(name).refuse_page()
        except (PermissionError, PageError):
            # For a file that is not there, S3 answers 403, and some servers send a web page.
            if name in (self._listing or ()) or self._says_not_found():
                raise
            raise self.make_missing_error(name) from None

    def _says_not_found(self) -> bool:
        """Tell whether the server answers 404 for a file that cannot be there."""
        if self._answers_404 is None:
            try:
                self._make_source(f"absent-{secrets.token_hex(8)}.json")
                self._answers_404 = False
            except (FileNotFoundError, PermissionError) as error:
                self._answers_404 = isinstance(error, FileNotFoundError)
        return self._answers_404

    def close(self) -> None:
        super().close()
        self._client.close()


def quote_component(text: str, safe: str = "/") -> str:
    """Escape a text for use in a URL, even if it was typed in bytes that are not UTF-8."""
    return quote(text, safe, errors="surrogatepass")


def _parse_index_page(page: str) -> list[str]:
    """Return the sorted names that a server's index page lists."""
    names = {unquote(html.unescape(link)) for link in _LINK.findall(page)}
    return sorted(name for name in names if "/" not in name and name.strip("."))


class PageError(OSError):
    """The server keeps sending a web page in place of a file."""


class _Sample(NamedTuple):
    """A few bytes that were once found at an offset of the file."""

    offset: int
    content: bytes


@dataclass(slots=True)
class _Link:
    """Where a file's ranges are asked for: its own URL, or the one that it redirects to."""

    url: str
    has_failed: bool = False


class WebSource(RemoteSource):
    """One file on a web server. Making the source sends the first request.

    Args:
        client: The connections of the file's folder.
        url: The file's URL.
        name: What messages call the file.
        known_identity: The identity of a file on the Hub. Its content can never change, and its
            URL usually redirects to a signed link.

    Attributes:
        is_page: Whether the content is a web page.
    """

    def __init__(
        self, client: Client, url: str, name: str, known_identity: str | None = None
    ) -> None:
        super().__init__(name, client.fetcher)
        self._client = client
        self._url = url
        self._known_identity = known_identity
        # Going straight to where redirects lead halves the requests, and spares the Hub's quota.
        self._link: _Link | None = None if known_identity else _Link(url)
        self._version: str | None = None
        self._latest_sample: _Sample | None = None
        self._has_changed = False
        self._make_locks()
        process.call_after_fork(self, WebSource._make_locks)

        received, is_doubtful = self.fetcher.call_with_retries(name, self._request_head)
        if is_doubtful:
            received, _ = self.fetcher.call_with_retries(name, self._request_head)
        self._head = received[:HEAD_NBYTES]
        self.is_page = _HTML_START.match(received[:256]) is not None
        self.fetcher.cache.add_head(self.fetch, as_bytes(received))

    def _make_locks(self) -> None:
        self._link_lock = threading.Lock()
        self._sample_lock = threading.Lock()

    def refuse_page(self) -> Self:
        """Return this source, or raise a `PageError` if its content is a web page."""
        if self.is_page:
            message = "the server sends a web page in place of the file"
            raise PageError(errno.EIO, message, self.name)
        return self

    @property
    def identity(self) -> str | None:
        if self._known_identity:
            return self._known_identity
        if self._version is None:
            return None
        # `name` has no query string, as signatures change. Where the query is what picks the
        # file, the digest of the first bytes tells one file from another.
        head_digest = hashlib.sha256(self._head).hexdigest()
        return f"{self.name} {self.size} {self._version} {head_digest}"

    def fetch(self, offset: int, out: Bytes) -> None:
        self._download(offset, out)
        if self.identity is None and self.serves_ranges:
            # The server gives no version. So each fetch leaves a sample of its last bytes, and
            # checks that the sample of the fetch before it is still there.
            tail = out[-_SAMPLE_NBYTES:].tobytes()
            sample = _Sample(offset + out.size - len(tail), tail)
            with self._sample_lock:
                earlier, self._latest_sample = self._latest_sample, sample
            self._check_sample(earlier)

    def check_unchanged(self) -> None:
        if self.identity is None:  # With a version, every answer has been checked already.
            self._check_sample(_Sample(0, self._head))
            self._check_sample(self._latest_sample)

    def _check_sample(self, sample: _Sample | None) -> None:
        """Fetch a sample again, and raise if it or any earlier one has changed."""
        if sample is not None:
            found = allocate(len(sample.content))
            self._download(sample.offset, found)
            if found.tobytes() != sample.content:
                self._has_changed = True
        if self._has_changed:  # This is for good, as the cache may hold ranges of both versions.
            raise self.changed()

    def _request_head(self) -> tuple[bytes, bool]:
        """Learn the file's size and version.

        Returns:
            Its first bytes, or perhaps all of it, and whether that may be an error's text instead.
        """
        link = self._find_link()
        with self._request(link, (0, HEAD_NBYTES)) as response:
            self._version = _find_version(response)
            self.serves_ranges = response.status_code != WHOLE_FILE
            if response.status_code == RANGE_PAST_END:  # An empty file has no range at all.
                self.size = 0
                return b"", True
            if response.status_code == WHOLE_FILE:
                head = self._read_whole_file(response)
                size: int | None = len(head)
            else:
                sent_nbytes, size = _check_sent_range(response, 0, HEAD_NBYTES)
                head = read_body(response, sent_nbytes) or b""
                if len(head) != sent_nbytes:
                    raise TransientError("the server sends short")
        self.size = self._request_size(link) if size is None else size
        is_doubtful = _is_stand_in(response) or _HTML_START.match(head[:256]) is not None
        if is_doubtful and link.url != self._url:  # The redirect may have been the wrong answer.
            link.has_failed = True
        return head, is_doubtful

    def _request_size(self, link: _Link) -> int:
        """Ask for the whole file, to learn the size that a Content-Range gives as `*`."""
        with self._request(link, None) as response:
            if response.status_code != WHOLE_FILE or _find_version(response) != self._version:
                raise TransientError("the server does not tell the file's size")
            length = response.headers.get("Content-Length", "")
            return int(length) if length.isdecimal() else len(self._read_whole_file(response))

    def _read_whole_file(self, response: Any) -> bytes:
        content = read_body(response, limits.UNRANGED_DOWNLOAD_NBYTES)
        if content is None:
            message = "the server does not send ranges of the file; download it first"
            raise OSError(errno.EIO, message, self.name)
        return content

    def _download(self, offset: int, out: Bytes) -> None:
        """Fill `out`. After a failure or a short answer, ask only for what is still missing."""
        done = 0
        stop = offset + out.size

        def request_rest() -> None:
            nonlocal done
            start = offset + done
            with self._request(self._find_link(), (start, stop)) as response:
                for data in self._read_range(response, start, stop):
                    out[done : done + len(data)] = as_bytes(data)
                    done += len(data)

        while done < out.size:
            self.fetcher.call_with_retries(self.name, request_rest)

    def _find_link(self) -> _Link:
        """Return the link to read from. If it has failed, one thread renews it for all."""
        with self._link_lock:
            if self._link is None or self._link.has_failed:
                # A GET would start the download of a file that does not redirect.
                method = "HEAD" if self._link is None else "GET"
                self._link = _Link(self._client.resolve(self._url, self.name, method))
            return self._link

    @contextlib.contextmanager
    def _request(self, link: _Link, byte_range: tuple[int, int] | None) -> Iterator[Any]:
        try:
            with self._client.get(link.url, self.name, byte_range) as response:
                is_redirected = link.url == self._url and response.history
                if is_redirected and response.status_code == PARTIAL_CONTENT:
                    self._link = _Link(response.url)
                yield response
        except (TransientError, OSError) as error:
            if link.url == self._url:
                raise
            link.has_failed = True
            if isinstance(error, TransientError):
                raise
            # Redirects lead to signed links that expire within the hour, so this is not final.
            raise TransientError(error.strerror or "the request failed") from None

    def _read_range(self, response: Any, start: int, stop: int) -> Iterator[bytes]:
        """Check a response, and yield the bytes from `start` on: at least one, up to `stop`."""
        if response.status_code == WHOLE_FILE:
            content = self._read_whole_file(response)
            is_same = len(content) == self.size and content.startswith(self._head)
            if not is_same and (_is_stand_in(response) or _HTML_START.match(content[:256])):
                raise TransientError(_SENDS_OTHER)
            self._check_same_file(response, is_same)
            yield content[start:stop]
            return
        self._check_same_file(response, response.status_code != RANGE_PAST_END)
        remaining, file_size = _check_sent_range(response, start, stop)
        self._check_same_file(response, file_size in (None, self.size))
        while remaining:
            self.fetcher.check_open(self.name)
            data = response.raw.read(min(remaining, READ_NBYTES))
            if not data:
                raise TransientError("the server sends short")
            remaining -= len(data)
            yield data

    def _check_same_file(self, response: Any, has_same_size: bool) -> None:
        if self._known_identity:  # Each of the Hub's stores has ETags of its own.
            if not has_same_size:
                raise TransientError(_SENDS_OTHER)
        elif not has_same_size or _find_version(response) != self._version:
            raise self.changed()


def _is_labelled_html(response: Any) -> bool:
    return "html" in response.headers.get("Content-Type", "")


def _is_stand_in(response: Any) -> bool:
    """Tell whether an answer to a request for a range looks like a notice, and not like a file."""
    is_whole = response.status_code == WHOLE_FILE
    return is_whole and (_is_labelled_html(response) or _find_version(response) is None)


def _find_version(response: Any) -> str | None:
    """Return what the server gives to tell one version of a file from the next, if anything."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or None


def _check_sent_range(response: Any, start: int, stop: int) -> tuple[int, int | None]:
    """Check that a response holds the range that was asked for, or the first bytes of it.

    Returns:
        How many bytes the response holds, and the size of the whole file if it tells that.
    """
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if response.status_code == PARTIAL_CONTENT and match is not None:
        first, last = int(match[1]), int(match[2])
        file_size = None if match[3] == "*" else int(match[3])
        sent_nbytes = last + 1 - first
        end = stop if file_size is None else min(stop, file_size)
        is_right_range = first == start and first <= last < end
        is_right_length = response.headers.get("Content-Length") in (None, str(sent_nbytes))
        if is_right_range and is_right_length:
            return sent_nbytes, file_size
    raise TransientError("the server sends another range than was asked for")
