"""Runs the requests of one remote folder, side by side and with retries, for any protocol.

The code for a protocol raises `TransientError` for a fault that is worth another try, and
`OSError` for one that seems final. Only the latter leaves this package. No message may show a URL's
password or query string, so pass any text that may hold a URL through `redact`.
"""

import errno
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from uqff.errors import ArgumentError, UqffError
from uqff.storage import process
from uqff.storage.cache import ChunkCache

log = logging.getLogger("uqff")

T = TypeVar("T")

CONNECTIONS = 16
"""How many requests of one folder run at the same time."""

DELAYS: tuple[float, ...] = (0.1, 0.3, 1, 3, 10)
"""The seconds to wait before each retry."""

_RETRIES_BEFORE_ANSWER = 2  # A server that has never answered is more likely mistyped than busy.
_MAX_WAIT_SECONDS = 600  # The Hub counts requests in windows of five minutes.
_SILENT_WAIT_SECONDS = 5

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"\?[^\s'\"]*?(?=::|[\s'\"]|$)")  # fsspec chains URLs with "::".


def redact(text: str) -> str:
    """Take passwords and query strings, which may hold signatures, out of the URLs in a text."""
    return _URL_QUERY.sub("", _URL_CREDENTIALS.sub("", text))


class TransientError(Exception):
    """A fault that another try may not meet. `wait_seconds` is the pause that a server asks for."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class Fetcher:
    """The threads, the retries and the cache that the files of one remote folder share.

    Attributes:
        cache: The ranges that have been requested so far.
        has_answered: Set by a protocol once the server has answered, which earns more retries.
    """

    def __init__(self) -> None:
        self.has_answered = False
        self._max_threads = process.fit_thread_count(CONNECTIONS)
        self._closed = threading.Event()
        self._announced_until = 0.0
        self._start_afresh()
        process.call_after_fork(self, Fetcher._start_afresh)

    def _start_afresh(self) -> None:
        """Begin with no thread and no request. In a fork, the parent's would never end."""
        self.cache = ChunkCache(self.submit)
        self._lock = threading.RLock()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._thread_count = 0

    def check_open(self, name: str) -> None:
        """Raise an `ArgumentError` about the file `name` if the folder has been closed."""
        if self._closed.is_set():
            raise ArgumentError(f"{name} is closed")

    def call_with_retries(self, name: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it raises no `TransientError`, and return its result.

        A fault that outlasts the retries becomes a `ConnectionError` about the file `name`. That
        is an `OSError` and no `UqffError`, so a job keeps its staged work.

        Any server gives a wrong answer now and then. So an error that seems final, such as "not
        found" or "the file has changed", is raised only when it comes for the second time.
        """
        retries = 0
        has_failed_finally = False
        while True:
            self.check_open(name)
            try:
                return attempt()
            except TransientError as fault:
                cause = str(fault)
                asked_seconds = min(fault.wait_seconds, _MAX_WAIT_SECONDS)
            except (OSError, UqffError):
                if has_failed_finally:
                    raise
                has_failed_finally = True
                continue
            max_retries = len(DELAYS) if self.has_answered else _RETRIES_BEFORE_ANSWER
            if retries >= max_retries:
                message = f"{cause}; gave up after {retries + 1} tries"
                raise ConnectionError(errno.EIO, message, name)
            self._announce_pause(asked_seconds)
            self._closed.wait(max(DELAYS[retries], asked_seconds))  # Closing cuts the wait short.
            retries += 1

    def _announce_pause(self, asked_seconds: float) -> None:
        """Tell the user of a long pause, once for all the threads that make it."""
        with self._lock:
            if asked_seconds > _SILENT_WAIT_SECONDS and time.monotonic() >= self._announced_until:
                self._announced_until = time.monotonic() + asked_seconds
                log.info("The server asks for a pause of %d seconds; waiting.", asked_seconds)

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """Run `work` on a background thread.

        A `ThreadPoolExecutor` will not do: it keeps an interrupted program alive until a stalled
        request times out.
        """
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((future, work))
            if self._thread_count < self._max_threads and process.start_thread(self._drain_queue):
                self._thread_count += 1
            if not self._thread_count:
                self._queue.pop()
                raise OSError(errno.EAGAIN, "the system grants no thread for a request")
        return future

    def _drain_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread_count -= 1
                    return
                future, work = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        """Empty the cache, and make every request stop at its next `check_open`."""
        self._closed.set()
        self.cache.clear()
