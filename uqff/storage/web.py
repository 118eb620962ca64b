"""HTTP. fsspec's client returns whatever body comes back for a range, so requests are made and checked here."""

import contextlib
import errno
import hashlib
import html
import http.client
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from uqff._version import __version__
from uqff.extras import require
from uqff.storage.buffers import Bytes, allocate, as_bytes
from uqff.storage.fetching import CONNECTIONS, Fetcher, PassingError, redacted
from uqff.storage.folder import Folder
from uqff.storage.remote import HEAD_NBYTES, PIECE_NBYTES, RemoteFolder, RemoteSource
from uqff.storage.source import Source

WHOLE_NBYTES = 64 << 20  # the largest file taken from a server that ignores ranges
TIMEOUTS = (10.0, 60.0)  # seconds to connect, and of silence
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_ERRNO = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
_STEP = 256 << 10
_SAMPLE_NBYTES = 1024
_INDEX_PAGE = re.compile(
    r"<title>\s*(Index of|Directory listing for) ", re.I
)  # Apache and nginx; Python
_LINK = re.compile(r'href="(?:\./)?([^"/?#]+)/?"', re.I)


def _status(code: int) -> str:
    """Never the server's own words, which may repeat the request."""
    return f"the server answers {code} {http.client.responses.get(code, '')}".strip()


def _root_cause(error: BaseException) -> str:
    """The libraries' own messages spell out the URL."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


class Client:
    """Sends `token` to `home` and nowhere else. `advice` is added to a refusal."""

    def __init__(
        self, fetcher: Fetcher, home: str, token: str | None = None, advice: str = ""
    ) -> None:
        self._requests = require("requests", "remote", "reading from a URL")
        self._faults = (
            self._requests.RequestException,
            require("urllib3", "remote", "HTTP").exceptions.HTTPError,
        )
        self.fetcher, self._home, self._token, self._advice = fetcher, home, token, advice
        self._sessions: dict[int, Any] = {}

    def _session(self) -> Any:
        if (
            os.getpid() not in self._sessions
        ):  # a forked process must not read from its parent's connections
            session = self._requests.Session()
            session.headers.update(
                {"User-Agent": f"uqff/{__version__}", "Accept-Encoding": "identity"}
            )
            for scheme in ("http://", "https://"):
                session.mount(
                    scheme, self._requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS + 1)
                )
            self._sessions.setdefault(os.getpid(), session)
        return self._sessions[os.getpid()]

    def _sign(self, request: Any) -> Any:
        request.headers["Authorization"] = (
            f"Bearer {self._token}"  # requests drops it on a redirect to another origin
        )
        return request

    @contextlib.contextmanager
    def get(self, url: str, name: str, span: tuple[int, int] | None = None) -> Iterator[Any]:
        """One try, with the body still to be read. Errors name `name`, never the URL."""
        headers = {} if span is None else {"Range": f"bytes={span[0]}-{span[1] - 1}"}
        try:
            auth = (
                self._sign
                if self._token and urlsplit(url)[:2] == urlsplit(self._home)[:2]
                else None
            )
            with self._session().get(
                url, headers=headers, auth=auth, stream=True, timeout=TIMEOUTS
            ) as response:
                self.fetcher.answered, code = True, response.status_code
                if code not in (200, 206, 416):
                    self._refuse(response, name)
                if response.headers.get("Content-Encoding", "identity").lower() not in (
                    "identity",
                    "",
                ):
                    raise OSError(
                        errno.EIO, "the server compresses the file; download it first", name
                    )
                yield response
        except self._faults as error:
            cause = f"the connection failed ({redacted(_root_cause(error))})"
            if isinstance(error, ValueError | self._requests.TooManyRedirects):
                raise OSError(errno.EINVAL, cause, name) from None
            raise PassingError(cause) from None
        except (
            ValueError
        ):  # of an address or a token that cannot be sent, which the message would show
            self.fetcher.check_open(name)
            raise OSError(
                errno.EINVAL, "the address, a redirect or the token is malformed", name
            ) from None

    def _refuse(self, response: Any, name: str) -> None:
        code, wait = response.status_code, response.headers.get("Retry-After", "")
        if code in _PASSING:
            raise PassingError(
                _status(code), float(wait) if re.fullmatch(r"[0-9]{1,9}", wait) else 0
            )
        raise OSError(
            _ERRNO.get(code, errno.EIO),
            _status(code) + (self._advice if code in _ERRNO else ""),
            name,
        )

    def body(self, response: Any, most: int) -> bytes | None:
        """None if it is longer than `most`."""
        length = response.headers.get("Content-Length", "")
        if length.isdecimal() and int(length) > most:
            return None
        content = bytearray()
        while len(content) <= most and (chunk := response.raw.read(_STEP)):
            content += chunk
        if length.isdecimal() and len(content) < int(
            length
        ):  # urllib3 checks this only from version 2
            raise PassingError("the server sends short")
        return bytes(content) if len(content) <= most else None

    def close(self) -> None:
        if (session := self._sessions.pop(os.getpid(), None)) is not None:
            session.close()


def _version(response: Any) -> str | None:
    version: str | None = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return version


def _sent_range(response: Any, start: int, stop: int) -> tuple[int, int]:
    """The length of a partial answer, which may be less than was asked for, and the size of the file."""
    match = (
        _RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status_code == 206
        else None
    )
    if match is not None:
        first, last, size = map(int, match.groups())
        length = last + 1 - first
        if start == first <= last < min(stop, size) and response.headers.get("Content-Length") in (
            None,
            str(length),
        ):
            return length, size
    raise PassingError("the server sends another range than was asked for")


class WebSource(RemoteSource):
    """`pinned` is an identity known beforehand, for an address whose content cannot change."""

    def __init__(self, client: Client, url: str, name: str, pinned: str | None = None) -> None:
        super().__init__(name, client.fetcher)
        self._client, self._url, self._pinned = client, url, pinned
        self._target = url  # where redirects lead. Going there directly halves the requests, and spares the Hub's quota
        self._sample: tuple[int, bytes] | None = (
            None  # an offset and what was found there, by the latest fetch
        )
        self._sampling, self._stale = threading.Lock(), False
        head = self.fetcher.retrying(name, self._first)
        self._head = head[:HEAD_NBYTES]
        self.fetcher.keep(self.fetch, as_bytes(head))

    def _first(self) -> bytes:
        with self._client.get(self._url, self.name, (0, HEAD_NBYTES)) as response:
            self._target, self._version = response.url, _version(response)
            if response.status_code == 416:  # an empty file has no range
                self.size, head = 0, b""
            elif response.status_code == 206:
                length, self.size = _sent_range(response, 0, HEAD_NBYTES)
                head = self._client.body(response, length) or b""
                if len(head) != length:
                    raise PassingError("the server sends short")
            else:
                head = self._whole(response)
                self.size, self.ranged = len(head), False
            self.is_page = re.match(rb"(?i)\s*<(!doctype html|html)", head[:256]) is not None
            return head

    def _whole(self, response: Any) -> bytes:
        if (content := self._client.body(response, WHOLE_NBYTES)) is None:
            raise OSError(
                errno.EIO,
                "the server does not send ranges of the file; download it first",
                self.name,
            )
        return content

    def fetch(self, offset: int, out: Bytes) -> None:
        self._fetch(offset, out)
        if self.identity is None and self.ranged:
            # Without a version, each fetch vouches for the one before: a little of that must still be the same.
            tail = out[-_SAMPLE_NBYTES:].tobytes()
            with self._sampling:
                earlier, self._sample = self._sample, (offset + out.size - len(tail), tail)
            self._check_holds(earlier)

    def _check_holds(self, sample: tuple[int, bytes] | None) -> None:
        if sample is not None:
            self._fetch(sample[0], found := allocate(len(sample[1])))
            if found.tobytes() != sample[1]:
                self._stale = True
        if self._stale:  # for good, since the cache may hold ranges of both files
            raise self.changed()

    def _fetch(self, offset: int, out: Bytes) -> None:
        done = 0

        def attempt() -> None:
            nonlocal done
            try:
                with self._client.get(
                    self._target, self.name, (offset + done, offset + out.size)
                ) as response:
                    self._target = response.url
                    for chunk in self._checked(response, offset + done, offset + out.size):
                        out[done : done + len(chunk)] = as_bytes(chunk)
                        done += len(chunk)
            except (PassingError, OSError) as error:
                redirected, self._target = self._target != self._url, self._url
                if redirected and isinstance(
                    error, OSError
                ):  # a signed address expires within the hour
                    raise PassingError(error.strerror or "the request failed") from None
                raise

        while done < out.size:
            self.fetcher.retrying(self.name, attempt)

    def _checked(self, response: Any, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from `start` on, at least one and at most up to `stop`."""
        if response.status_code == 416 or _version(response) != self._version:
            raise self.changed()
        if response.status_code == 200:
            content = self._whole(response)
            if len(content) != self.size or not content.startswith(self._head):
                raise self.changed()
            yield content[start:stop]
            return
        left, size = _sent_range(response, start, stop)
        if size != self.size:
            raise self.changed()
        while left:
            self.fetcher.check_open(self.name)
            if not (chunk := response.raw.read(min(left, _STEP))):
                raise PassingError("the server sends short")
            left -= len(chunk)
            yield chunk

    @property
    def identity(self) -> str | None:
        # The query string is left out, as signatures change. Where it picks the file, the file's start tells.
        start = hashlib.sha256(self._head).hexdigest()
        return self._pinned or (
            self._version and f"{self.name} {self.size} {self._version} {start}"
        )

    def check_unchanged(self) -> None:
        if self.identity is None:  # otherwise every answer has been checked
            self._check_holds((0, self._head))
            self._check_holds(self._sample)


class WebFolder(RemoteFolder):
    """Siblings are asked for with the same query string, as a signature may cover a whole folder."""

    absent = (
        FileNotFoundError,
        PermissionError,
    )  # S3 and its kin answer 403 for a file that is not there

    def __init__(self, base: str, query: str, given: dict[str, str]) -> None:
        super().__init__(redacted(base))
        self._base, self._query, self._given = base.removesuffix("/"), query and f"?{query}", given
        self._client = Client(self.fetcher, base)
        self._names: list[str] | None = None

    def names(self) -> list[str]:
        """From the server's own index page. Most have none, and may say so in any way, so this is tried once."""
        if self._names is None:
            page, url = "", f"{self._base}/{self._query}"
            with (
                contextlib.suppress(OSError, PassingError),
                self._client.get(url, self.name) as response,
            ):
                if "html" in response.headers.get("Content-Type", ""):
                    page = (self._client.body(response, PIECE_NBYTES) or b"").decode(
                        errors="replace"
                    )
            links = (
                {unquote(html.unescape(link)) for link in _LINK.findall(page)}
                if _INDEX_PAGE.search(page)
                else ()
            )
            self._names = sorted(link for link in links if "/" not in link and link.strip("."))
        return self._names

    def _connect(self, name: str) -> Source:
        url = f"{self._base}/{self._given.get(name) or quote(name)}{self._query}"
        source = WebSource(self._client, url, self.path(name))
        if (
            source.is_page and name not in self._given
        ):  # some servers answer every address with a page
            raise self.missing(name)
        return source

    def close(self) -> None:
        super().close()
        self._client.close()


def locate(url: str) -> tuple[Folder, str | None]:
    address, _, query = url.partition("#")[0].partition("?")
    if address.endswith("/") or address.count("/") < 3:
        return WebFolder(address, query, {}), None
    base, _, spelled = address.rpartition("/")
    name = unquote(spelled)
    with contextlib.ExitStack() as undo:
        around = WebFolder(
            base, query, {name: spelled}
        )  # a signature covers the path as it is spelled
        undo.callback(around.close)
        if not around.has(name) or getattr(around.open(name), "is_page", False):
            inside = WebFolder(address, query, {})
            if inside.names() or any(map(inside.has, ("config.json", "model.safetensors"))):
                return inside, None
            inside.close()
        around.open(name)
        undo.pop_all()
        return around, name
