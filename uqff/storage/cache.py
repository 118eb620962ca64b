"""A bounded cache of the byte ranges that have been requested from remote files.

A range enters the cache as a *chunk* when it is requested, not when it arrives, so two readers
of the same bytes share one request. The chunks of a file never overlap. When the cache is full,
the chunk that was used least recently goes. Any thread may call any method.
"""

import bisect
import mmap
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

from uqff.storage.buffers import Bytes, allocate, as_bytes

Fetch: TypeAlias = Callable[[int, Bytes], None]
"""Fills a buffer from an offset of one file. It also serves as that file's key in the cache."""

CACHE_NBYTES = 128 << 20
_CHUNK_OVERHEAD_NBYTES = 2048  # A future with its lock takes more memory than many a chunk's data.
_MIN_MAPPED_NBYTES = 128 << 10


class Chunk(NamedTuple):
    """The bytes of a file from `start` up to `stop`, which may still be on their way."""

    start: int
    stop: int
    data: "Future[Bytes]"

    @property
    def has_failed(self) -> bool:
        return self.data.done() and self.data.exception() is not None

    @property
    def memory_nbytes(self) -> int:
        return self.stop - self.start + _CHUNK_OVERHEAD_NBYTES


class ChunkCache:
    """The chunks of all files of one remote folder. `submit` runs a request in the background."""

    def __init__(self, submit: Callable[[Callable[[], Bytes]], "Future[Bytes]"]) -> None:
        self._submit = submit
        self._lock = threading.RLock()
        # The chunks by their file and start, with the least recently used first.
        self._chunks: OrderedDict[tuple[Fetch, int], Chunk] = OrderedDict()
        # The starts of each file's chunks, sorted.
        self._starts: dict[Fetch, list[int]] = defaultdict(list)
        self._nbytes = 0

    def add_head(self, fetch: Fetch, head: Bytes) -> None:
        """Keep the first bytes of a file, which came with the request that opened it."""
        if head.size:
            arrived: Future[Bytes] = Future()
            arrived.set_result(head)
            with self._lock:
                self._add(fetch, Chunk(0, head.size, arrived))

    def find_preceding(self, fetch: Fetch, offset: int) -> Chunk | None:
        """Return the last chunk of a file that starts at or before an offset."""
        with self._lock:
            starts = self._starts[fetch]
            index = bisect.bisect_right(starts, offset)
            return self._chunks[fetch, starts[index - 1]] if index else None

    def cover(
        self, fetch: Fetch, start: int, stop: int, request_nbytes: int, limit: int
    ) -> list[Chunk]:
        """Return the chunks that hold a range, in order, and request those that are missing.

        Each request is for `request_nbytes`, and so may run on past `stop`. It ends early at the
        offset `limit`, and at the next chunk that is there already.
        """
        chunks = []
        offset = start
        with self._lock:
            while offset < stop:
                chunk = self.find_preceding(fetch, offset)
                if chunk is not None and chunk.has_failed:
                    self._drop(fetch, chunk.start)  # The network may be back, so ask again.
                    continue
                if chunk is not None and offset < chunk.stop:
                    self._chunks.move_to_end((fetch, chunk.start))
                else:
                    chunk = self._request_gap(fetch, offset, min(offset + request_nbytes, limit))
                chunks.append(chunk)
                offset = chunk.stop
        return chunks

    def clear(self) -> None:
        """Forget every chunk."""
        with self._lock:
            self._chunks.clear()
            self._starts.clear()
            self._nbytes = 0

    def _request_gap(self, fetch: Fetch, start: int, stop: int) -> Chunk:
        """Request the bytes from `start` up to `stop` or the next chunk, whichever comes first."""
        starts = self._starts[fetch]
        following = bisect.bisect_right(starts, start)
        if following < len(starts):
            stop = min(stop, starts[following])

        def download() -> Bytes:
            data = _allocate_chunk(stop - start)
            fetch(start, data)
            return data

        chunk = Chunk(start, stop, self._submit(download))
        self._add(fetch, chunk)
        return chunk

    def _add(self, fetch: Fetch, chunk: Chunk) -> None:
        self._chunks[fetch, chunk.start] = chunk
        bisect.insort(self._starts[fetch], chunk.start)
        self._nbytes += chunk.memory_nbytes
        while self._nbytes > CACHE_NBYTES:
            # Dropping a chunk that is in use is safe, since its reader holds on to it.
            least_recent = next(iter(self._chunks))
            self._drop(*least_recent)

    def _drop(self, fetch: Fetch, start: int) -> None:
        self._nbytes -= self._chunks.pop((fetch, start)).memory_nbytes
        starts = self._starts[fetch]
        del starts[bisect.bisect_left(starts, start)]


def _allocate_chunk(nbytes: int) -> Bytes:
    """Return memory for a chunk, as an anonymous mapping if it is large.

    malloc keeps what a thread has freed for that same thread, which would double the memory that
    the cache takes. A mapping goes back to the system.
    """
    if nbytes < _MIN_MAPPED_NBYTES:
        return allocate(nbytes)
    return as_bytes(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))
