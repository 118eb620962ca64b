"""Makes single HTTP requests, and sorts their failures into transient and final ones.

fsspec's HTTP client is not used, because it returns whatever body comes back for a range. An
error from here never shows the URL or the server's own words, since either may hold a secret.
"""

import contextlib
import errno
import http.client
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from uqff._version import __version__
from uqff.extras import require
from uqff.storage.fetching import CONNECTIONS, Fetcher, TransientError, redact

TIMEOUTS = (10.0, 60.0)
"""The seconds that connecting may take, and the seconds that a server may then stay silent."""

READ_NBYTES = 256 << 10
"""How much of a body is read at once."""

# The statuses that a request for a range can have without having failed.
WHOLE_FILE = 200
PARTIAL_CONTENT = 206
RANGE_PAST_END = 416

_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_ERRNO_OF_STATUS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


class Client:
    """The HTTP connections of one remote folder.

    Args:
        fetcher: The folder's fetcher.
        home: A URL. The token goes to its scheme and host, and nowhere else.
        token: A bearer token.
        advice: A text to add to the message when a file is denied or not found.
    """

    def __init__(
        self, fetcher: Fetcher, home: str, token: str | None = None, advice: str = ""
    ) -> None:
        self._requests = require("requests", "remote", "reading from a URL")
        urllib3 = require("urllib3", "remote", "HTTP")
        self._library_errors = (self._requests.RequestException, urllib3.exceptions.HTTPError)
        self.fetcher = fetcher
        self._home = home
        self._token = token
        self._advice = advice
        # Each process has its own, since a fork must not read from its parent's connections.
        self._sessions: dict[int, Any] = {}

    @contextlib.contextmanager
    def get(self, url: str, name: str, byte_range: tuple[int, int] | None = None) -> Iterator[Any]:
        """Make one request, and yield the response with its body still to be read.

        Failures while the `with` block reads the body are translated too.

        Args:
            url: What to request.
            name: What errors call the file.
            byte_range: The start and stop of the bytes to ask for, if not the whole file.

        Raises:
            TransientError: Another try may succeed.
            OSError: Another try would fail in the same way.
        """
        try:
            with self._send(url, byte_range) as response:
                self.fetcher.has_answered = True
                self._check_status(response, name)
                _check_uncompressed(response, name)
                yield response
        except self._library_errors as error:
            cause = f"the connection failed ({redact(_describe_root_cause(error))})"
            if isinstance(error, ValueError | self._requests.TooManyRedirects):
                raise OSError(errno.EINVAL, cause, name) from None
            raise TransientError(cause) from None
        except ValueError:
            self.fetcher.check_open(name)  # Reading from a closed folder is a `ValueError` too.
            # The original message would show the address or the token that cannot be sent.
            message = "the address, a redirect or the token is malformed"
            raise OSError(errno.EINVAL, message, name) from None

    def close(self) -> None:
        """Close this process's connections."""
        session = self._sessions.pop(os.getpid(), None)
        if session is not None:
            session.close()

    def _send(self, url: str, byte_range: tuple[int, int] | None) -> Any:
        headers = {}
        if byte_range is not None:
            start, stop = byte_range
            headers["Range"] = f"bytes={start}-{stop - 1}"
        auth = self._add_token if self._token and _have_same_origin(url, self._home) else None
        session = self._find_session()
        return session.get(url, headers=headers, auth=auth, stream=True, timeout=TIMEOUTS)

    def _add_token(self, request: Any) -> Any:
        # requests drops this header when a redirect leads to another origin.
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _find_session(self) -> Any:
        """Return this process's session, making it on first use."""
        process = os.getpid()
        if process not in self._sessions:
            session = self._requests.Session()
            session.headers["User-Agent"] = f"uqff/{__version__}"
            session.headers["Accept-Encoding"] = "identity"
            for scheme in ("http://", "https://"):
                adapter = self._requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS + 1)
                session.mount(scheme, adapter)
            self._sessions.setdefault(process, session)  # Another thread may have been quicker.
        return self._sessions[process]

    def _check_status(self, response: Any, name: str) -> None:
        status = response.status_code
        if status in (WHOLE_FILE, PARTIAL_CONTENT, RANGE_PAST_END):
            return
        # This is the standard phrase. The server's own may repeat the request.
        cause = f"the server answers {status} {http.client.responses.get(status, '')}".strip()
        if status in _TRANSIENT_STATUSES:
            retry_after = response.headers.get("Retry-After", "")
            is_in_seconds = re.fullmatch(r"[0-9]{1,9}", retry_after)  # It may also be a date.
            raise TransientError(cause, float(retry_after) if is_in_seconds else 0)
        if status in _ERRNO_OF_STATUS:
            raise OSError(_ERRNO_OF_STATUS[status], cause + self._advice, name)
        raise OSError(errno.EIO, cause, name)


def read_body(response: Any, max_nbytes: int) -> bytes | None:
    """Read a response's whole body, or return None if it is longer than `max_nbytes`."""
    length_header = response.headers.get("Content-Length", "")
    promised_nbytes = int(length_header) if length_header.isdecimal() else 0
    if promised_nbytes > max_nbytes:
        return None
    content = bytearray()
    while data := response.raw.read(READ_NBYTES):
        content += data
        if len(content) > max_nbytes:
            return None
    if len(content) < promised_nbytes:  # urllib3 checks this itself only from version 2 on.
        raise TransientError("the server sends short")
    return bytes(content)


def _have_same_origin(url: str, other_url: str) -> bool:
    first, second = urlsplit(url), urlsplit(other_url)
    return (first.scheme, first.netloc) == (second.scheme, second.netloc)


def _check_uncompressed(response: Any, name: str) -> None:
    encoding = response.headers.get("Content-Encoding", "")
    if encoding.lower() not in ("identity", ""):
        raise OSError(errno.EIO, "the server compresses the file; download it first", name)


def _describe_root_cause(error: BaseException) -> str:
    """Name the first error of a chain. The messages of the later ones spell out the URL."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return type(error).__name__
