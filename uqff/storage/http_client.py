"""Makes single HTTP requests, and sorts their failures into transient and final ones.

fsspec's HTTP client is not used, because it returns whatever body comes back for a range. An
error from here never shows the URL or the server's own words, since either may hold a secret.
"""

import contextlib
import errno
import http.client
import os
import re
from collections.abc import Iterator, Mapping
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
_HEAD_UNKNOWN_STATUSES = (405, 501)
_MAX_RENAMES = 5

# Where the trusted certificates may be named, in order. The Hub's client knows the first and last.
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR")

# One quota in a RateLimit header that has no requests remaining, such as `"api";r=0;t=55`.
_SPENT_QUOTA = re.compile(r"(?:^|,)(?=[^,]*;\s*r\s*=\s*0\b)[^,]*;\s*t\s*=\s*([0-9]{1,9})")


class Client:
    """The HTTP connections of one remote folder.

    Args:
        fetcher: The folder's fetcher.
        home: A URL. The token goes to its scheme and host, and nowhere else.
        token: A bearer token.
        advice: What to add to the message when a file is denied or not found, by the answer's
            X-Error-Code. The text under "" is for any other code.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        home: str,
        token: str | None = None,
        advice: Mapping[str, str] | None = None,
    ) -> None:
        self._requests = require("requests", "remote", "reading from a URL")
        self._urllib3 = require("urllib3", "remote", "HTTP")
        self.fetcher = fetcher
        self._home = home
        self._token = token
        self._advice = advice or {}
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
        headers = {}
        if byte_range is not None:
            start, stop = byte_range
            headers["Range"] = f"bytes={start}-{stop - 1}"
        with self._send("GET", url, name, headers=headers) as response:
            self._check_status(response, name)
            _check_uncompressed(response, name)
            yield response

    def resolve(self, url: str, name: str, method: str) -> str:
        """Return the link that a URL redirects to, or else the URL. It raises as `get` does.

        No range is asked for, because a signed link may be good for that one range only.
        """
        for _ in range(_MAX_RENAMES):
            with self._send(method, url, name, allow_redirects=False) as response:
                if not response.is_redirect:
                    if response.status_code not in _HEAD_UNKNOWN_STATUSES:
                        self._check_status(response, name)
                    break
                previous_url, url = url, response.next.url
            # For a repository that was renamed, the Hub first redirects to the new name.
            if not _have_same_origin(url, previous_url) or "/resolve/" not in urlsplit(url).path:
                break
        return url

    @contextlib.contextmanager
    def _send(self, method: str, url: str, name: str, **options: Any) -> Iterator[Any]:
        """Yield a response of any status, and translate the libraries' errors."""
        try:
            auth = self._add_token if self._token and _have_same_origin(url, self._home) else None
            verify = next(filter(None, map(os.environ.get, _CERTIFICATE_VARIABLES)), True)
            with self._find_session().request(
                method, url, auth=auth, verify=verify, stream=True, timeout=TIMEOUTS, **options
            ) as response:
                self.fetcher.has_answered = True
                yield response
        except (self._requests.RequestException, self._urllib3.exceptions.HTTPError) as error:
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
            raise TransientError(cause, self._find_asked_pause(response.headers))
        if status in _ERRNO_OF_STATUS:
            advice = self._advice.get(response.headers.get("X-Error-Code"), self._advice.get(""))
            raise OSError(_ERRNO_OF_STATUS[status], f"{cause}; {advice}" if advice else cause, name)
        raise OSError(errno.EIO, cause, name)

    def _find_asked_pause(self, headers: Mapping[str, str]) -> float:
        """Return the seconds that RateLimit asks for, or Retry-After as a number or a date."""
        # The seconds until a quota is renewed are rounded down.
        pauses = [int(text) + 1.0 for text in _SPENT_QUOTA.findall(headers.get("RateLimit", ""))]
        with contextlib.suppress(self._urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            pauses.append(self._urllib3.Retry().parse_retry_after(headers.get("Retry-After", "")))
        return max(pauses, default=0)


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
