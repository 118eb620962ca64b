"""What the files of one remote folder share: threads that fetch side by side, retries, and a bounded cache."""

import bisect
import errno
import mmap
import re
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias, TypeVar

from uqff.errors import ArgumentError
from uqff.storage.buffers import Bytes, allocate, as_bytes

T = TypeVar("T")

Fetch: TypeAlias = Callable[[int, Bytes], None]
"""Fills a buffer from an offset of one file."""

CONNECTIONS = 16
CACHE_NBYTES = 128 << 20
DELAYS: tuple[float, ...] = (0.1, 0.3, 1, 3, 10)  # seconds before each retry
_FIRST_RETRIES = 2  # a server that has never answered is more likely mistyped than busy
_LONGEST_WAIT = 60


def redacted(text: str) -> str:
    """Take passwords and query strings, which may hold signatures, out of the URLs in a text."""
    return re.sub(r"\?[^\s'\"]*?(?=::|[\s'\"]|$)", "", re.sub(r"(?<=://)[^/\s]*@", "", text))


class PassingError(Exception):
    """A fault that another try may not meet. `wait` is how many seconds the server asks for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class Chunk(NamedTuple):
    start: int
    stop: int
    data: "Future[Bytes]"


class Fetcher:
    def __init__(self) -> None:
        self.closed = threading.Event()
        self.answered = False
        self._lock = threading.RLock()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = 0
        self._chunks: OrderedDict[tuple[Fetch, int], Chunk] = (
            OrderedDict()
        )  # the least recently used first
        self._starts: dict[Fetch, list[int]] = defaultdict(list)
        self._nbytes = 0

    def check_open(self, name: str) -> None:
        if self.closed.is_set():
            raise ArgumentError(f"{name} is closed")

    def retrying(self, name: str, attempt: Callable[[], T]) -> T:
        """A fault that outlasts the retries is an `OSError`, so that a job keeps its staged work."""
        tries = 0
        while True:
            self.check_open(name)
            try:
                return attempt()
            except PassingError as fault:
                cause, wait = str(fault), fault.wait
            if tries >= (len(DELAYS) if self.answered else _FIRST_RETRIES):
                raise ConnectionError(errno.EIO, f"{cause}; gave up after {tries + 1} tries", name)
            self.closed.wait(max(DELAYS[tries], min(wait, _LONGEST_WAIT)))
            tries += 1

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """Not a `ThreadPoolExecutor`, which keeps an interrupted program alive until a stalled request times out."""
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((future, work))
            if self._threads < CONNECTIONS:
                threading.Thread(target=self._serve, daemon=True).start()
                self._threads += 1
        return future

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                future, work = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

    def keep(self, fetch: Fetch, head: Bytes) -> None:
        """Cache the start of a file that has just been opened."""
        if head.size:
            future: Future[Bytes] = Future()
            future.set_result(head)
            with self._lock:
                self._add(fetch, Chunk(0, head.size, future))

    def before(self, fetch: Fetch, offset: int) -> Chunk | None:
        """The last chunk that starts at or before an offset."""
        with self._lock:
            starts = self._starts[fetch]
            index = bisect.bisect_right(starts, offset)
            return self._chunks[fetch, starts[index - 1]] if index else None

    def cover(self, fetch: Fetch, start: int, stop: int, piece: int, limit: int) -> list[Chunk]:
        """The chunks that hold a range. Gaps are requested in pieces, which may run on past `stop` up to `limit`."""
        chunks = []
        with self._lock:
            starts = self._starts[fetch]
            while start < stop:
                chunk = self.before(fetch, start)
                if chunk is not None and chunk.data.done() and chunk.data.exception():
                    self._drop(fetch, chunk.start)  # the network may be back
                    continue
                if chunk is None or chunk.stop <= start:
                    following = bisect.bisect_right(starts, start)
                    chunk = self._request(
                        fetch, start, min(start + piece, limit, *starts[following : following + 1])
                    )
                else:
                    self._chunks.move_to_end((fetch, chunk.start))
                chunks.append(chunk)
                start = chunk.stop
        return chunks

    def _request(self, fetch: Fetch, start: int, stop: int) -> Chunk:
        def work() -> Bytes:
            data = _memory(stop - start)
            fetch(start, data)
            return data

        return self._add(fetch, Chunk(start, stop, self.submit(work)))

    def _add(self, fetch: Fetch, chunk: Chunk) -> Chunk:
        self._chunks[fetch, chunk.start] = chunk
        bisect.insort(self._starts[fetch], chunk.start)
        self._nbytes += _cost(chunk)
        while self._nbytes > CACHE_NBYTES:
            self._drop(*next(iter(self._chunks)))  # whoever is reading it holds on to it
        return chunk

    def _drop(self, fetch: Fetch, start: int) -> None:
        self._nbytes -= _cost(self._chunks.pop((fetch, start)))
        starts = self._starts[fetch]
        del starts[bisect.bisect_left(starts, start)]

    def close(self) -> None:
        self.closed.set()
        with self._lock:
            self._chunks.clear()
            self._starts.clear()
            self._nbytes = 0


def _memory(nbytes: int) -> Bytes:
    """malloc keeps what a thread has freed for that thread, which would double the cache. A mapping goes back."""
    return (
        as_bytes(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))
        if nbytes >= 1 << 17
        else allocate(nbytes)
    )


def _cost(chunk: Chunk) -> int:
    return chunk.stop - chunk.start + 2048  # a future with its lock weighs more than many a chunk
