"""Files and folders on a web server, read with requests for ranges.

Nothing that a server sends is taken on trust. Every answer must be the range that was asked for,
of the same version of the file that was opened. A file that changes while it is being read is
therefore an error, and never a mix of old and new bytes.
"""

import contextlib
import errno
import hashlib
import html
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from uqff import limits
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
_USUAL_MODEL_FILES = ("config.json", "model.safetensors")

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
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
        if not parent.has(name) or _is_page(parent.open(name)):
            folder = WebFolder(address, query, {})
            if folder.names() or any(folder.has(usual) for usual in _USUAL_MODEL_FILES):
                return folder, None
            folder.close()
        parent.open(name)  # If there is no such file, this raises with the server's answer.
        cleanup.pop_all()
        return parent, name


def _is_page(source: Source) -> bool:
    return isinstance(source, WebSource) and source.is_page


class WebFolder(RemoteFolder):
    """The files under one URL.

    Args:
        address: The folder's URL, without a query string.
        query: The query string. Every file is requested with it, since a signature may cover a
            whole folder.
        spellings: The names that the user gave, each as it stood in the URL. A signature covers
            the path exactly as it is spelled.
    """

    # S3 and stores like it answer 403 for a file that is not there.
    absence_errors = (FileNotFoundError, PermissionError)

    def __init__(self, address: str, query: str, spellings: dict[str, str]) -> None:
        super().__init__(redact(address))
        self._address = address.removesuffix("/")
        self._query_suffix = f"?{query}" if query else ""
        self._spellings = spellings
        self._client = Client(self.fetcher, address)
        self._listing: list[str] | None = None

    def names(self) -> list[str]:
        if self._listing is None:
            self._listing = _parse_index_page(self._fetch_page())
        return self._listing

    def _fetch_page(self) -> str:
        """Return the folder's own web page, or an empty text.

        Most servers have no such page, and may say so in any way. So there is no second try.
        """
        url = f"{self._address}/{self._query_suffix}"
        with (
            contextlib.suppress(OSError, TransientError),
            self._client.get(url, self.name) as response,
        ):
            if "html" in response.headers.get("Content-Type", ""):
                body = read_body(response, MAX_REQUEST_NBYTES) or b""
                return body.decode(errors="replace")
        return ""

    def _connect(self, name: str) -> Source:
        spelling = self._spellings.get(name) or quote_component(name)
        url = f"{self._address}/{spelling}{self._query_suffix}"
        source = WebSource(self._client, url, self.path(name))
        # Some servers answer every address with a web page, in place of a 404.
        if source.is_page and name not in self._spellings:
            raise self.make_missing_error(name)
        return source

    def close(self) -> None:
        super().close()
        self._client.close()


def quote_component(text: str, safe: str = "/") -> str:
    """Escape a text for use in a URL, even if it was typed in bytes that are not UTF-8."""
    return quote(text, safe, errors="surrogatepass")


def _parse_index_page(page: str) -> list[str]:
    """Return the sorted names that a server's index page lists. Any other page lists none."""
    if not _INDEX_TITLE.search(page):
        return []
    names = {unquote(html.unescape(link)) for link in _LINK.findall(page)}
    return sorted(name for name in names if "/" not in name and name.strip("."))


class _Sample(NamedTuple):
    """A few bytes that were once found at an offset of the file."""

    offset: int
    content: bytes


class WebSource(RemoteSource):
    """One file on a web server. Making the source sends the first request.

    Args:
        client: The connections of the file's folder.
        url: The file's URL.
        name: What messages call the file.
        known_identity: The file's identity, for a URL whose content can never change.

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
        self._direct_url = url
        self._version: str | None = None
        self._latest_sample: _Sample | None = None
        self._sample_lock = threading.Lock()
        self._has_changed = False

        received = self.fetcher.call_with_retries(name, self._request_head)
        self._head = received[:HEAD_NBYTES]
        self.is_page = _HTML_START.match(received[:256]) is not None
        self.fetcher.cache.add_head(self.fetch, as_bytes(received))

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

    def _request_head(self) -> bytes:
        """Learn the file's size and version, and return its first bytes, or perhaps all of it."""
        with self._client.get(self._url, self.name, (0, HEAD_NBYTES)) as response:
            self._direct_url = response.url
            self._version = _find_version(response)
            if response.status_code == RANGE_PAST_END:  # An empty file has no range at all.
                self.size = 0
                return b""
            if response.status_code == WHOLE_FILE:
                content = self._read_whole_file(response)
                self.size = len(content)
                self.serves_ranges = False
                return content
            sent_nbytes, self.size = _check_sent_range(response, 0, HEAD_NBYTES)
            head = read_body(response, sent_nbytes) or b""
            if len(head) != sent_nbytes:
                raise TransientError("the server sends short")
            return head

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
            with self._request_range(start, stop) as response:
                for data in self._read_range(response, start, stop):
                    out[done : done + len(data)] = as_bytes(data)
                    done += len(data)

        while done < out.size:
            self.fetcher.call_with_retries(self.name, request_rest)

    @contextlib.contextmanager
    def _request_range(self, start: int, stop: int) -> Iterator[Any]:
        """Request a range from the direct URL. After a failure, the next try uses the first URL."""
        try:
            with self._client.get(self._direct_url, self.name, (start, stop)) as response:
                self._direct_url = response.url
                yield response
        except (TransientError, OSError) as error:
            was_redirected = self._direct_url != self._url
            self._direct_url = self._url
            if was_redirected and isinstance(error, OSError):
                # Redirects lead to signed URLs that expire within the hour, so this is not final.
                raise TransientError(error.strerror or "the request failed") from None
            raise

    def _read_range(self, response: Any, start: int, stop: int) -> Iterator[bytes]:
        """Check a response, and yield the bytes from `start` on: at least one, up to `stop`."""
        if response.status_code == RANGE_PAST_END or _find_version(response) != self._version:
            raise self.changed()
        if response.status_code == WHOLE_FILE:
            content = self._read_whole_file(response)
            if len(content) != self.size or not content.startswith(self._head):
                raise self.changed()
            yield content[start:stop]
            return
        remaining, file_size = _check_sent_range(response, start, stop)
        if file_size != self.size:
            raise self.changed()
        while remaining:
            self.fetcher.check_open(self.name)
            data = response.raw.read(min(remaining, READ_NBYTES))
            if not data:
                raise TransientError("the server sends short")
            remaining -= len(data)
            yield data


def _find_version(response: Any) -> str | None:
    """Return what the server gives to tell one version of a file from the next, if anything."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or None


def _check_sent_range(response: Any, start: int, stop: int) -> tuple[int, int]:
    """Check that a response holds the range that was asked for, or the first bytes of it.

    Returns:
        How many bytes the response holds, and the size of the whole file.
    """
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if response.status_code == PARTIAL_CONTENT and match is not None:
        first, last, file_size = map(int, match.groups())
        sent_nbytes = last + 1 - first
        is_right_range = first == start and first <= last < min(stop, file_size)
        is_right_length = response.headers.get("Content-Length") in (None, str(sent_nbytes))
        if is_right_range and is_right_length:
            return sent_nbytes, file_size
    raise TransientError("the server sends another range than was asked for")
