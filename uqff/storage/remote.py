"""The base classes of remote files and folders, which decide what to request and when.

A request takes about as long as a megabyte of data. So small reads are merged into few requests,
and a reader that keeps coming back is served ahead of time, while one that wants a single slice
pays for that slice alone. A protocol adds only `RemoteSource.fetch`, `RemoteFolder._connect` and
a way to list a folder.
"""

import contextlib
import errno
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from uqff.storage.buffers import Bytes, allocate
from uqff.storage.cache import Chunk
from uqff.storage.fetching import Fetcher
from uqff.storage.folder import Folder
from uqff.storage.source import Source, Span

HEAD_NBYTES = 16 << 10
"""How much of a file is fetched on opening it. That is all of a config, and of many a header."""

MAX_REQUEST_NBYTES = 8 << 20

# For headers and small fields.
_MARGIN_NBYTES = 256  # This much is fetched on each side of a field, for the fields beside it.
_MAX_GAP_NBYTES = 8 << 10  # Fields that are no further apart than this share a request.
_MAX_HEADER_REQUEST_NBYTES = 1 << 20

# For payloads.
_EXACT_READS = 2  # The first reads of a span fetch no more than their own bytes.
_SAMPLE_SHARE = 1 / 64  # Nor does a sample, which is this small beside the span's largest read.
_SMALL_SPAN_NBYTES = 64 << 20  # Such a span fits in the cache, in whatever order it is read.

_SAFETENSORS_LENGTH_NBYTES = 8


class RemoteSource(Source):
    """A file behind a network. A subclass sets `size` and implements `fetch`.

    Attributes:
        serves_ranges: False if the server sends the file whole or not at all.
    """

    is_remote = True

    def __init__(self, name: str, fetcher: Fetcher) -> None:
        self.name = name
        self.fetcher = fetcher
        self.serves_ranges = True
        self._read_counts: Counter[int] = Counter()  # For each span, by its offset.
        self._largest_reads: Counter[int] = Counter()  # Likewise, in bytes.

    @abstractmethod
    def fetch(self, offset: int, out: Bytes) -> None:
        """Fill all of `out` from the same version of the file that was opened, or raise."""

    def read_into(self, offset: int, out: Bytes) -> None:
        if out.size > MAX_REQUEST_NBYTES and self.serves_ranges:
            self._read_uncached(offset, out)
        else:
            self._read_cached(offset, out, request_nbytes=out.size, limit=offset + out.size)

    def read_within(self, span: Span, offset: int, out: Bytes) -> None:
        """Read from a span, and fetch further ahead each time that its reader comes back."""
        self._read_counts[span.offset] += 1
        repeats = self._read_counts[span.offset] - _EXACT_READS
        largest = self._largest_reads[span.offset] = max(self._largest_reads[span.offset], out.size)
        is_sample = out.size <= largest * _SAMPLE_SHARE
        if repeats <= 0 or is_sample or out.size > MAX_REQUEST_NBYTES:
            self.read_into(span.offset + offset, out)
            return
        # The reach grows fourfold with each read. In a large span it stops at a small multiple of
        # the read, since HQQ reads at 64 places at once and the cache must hold the reach of each.
        max_growths = 10 if span.nbytes <= _SMALL_SPAN_NBYTES else 2
        reach_nbytes = out.size * 4 ** min(repeats, max_growths)
        self._read_cached(
            span.offset + offset,
            out,
            request_nbytes=reach_nbytes,
            limit=span.offset + span.nbytes,
            ahead_nbytes=min(reach_nbytes, 4 * MAX_REQUEST_NBYTES) * 3 // 4,
        )

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        out = allocate(nbytes)
        if nbytes >= HEAD_NBYTES:
            self._read_cached(offset, out, request_nbytes=nbytes, limit=offset + nbytes)
        else:
            request_nbytes = self._size_header_request(offset)
            self._read_cached(offset, out, request_nbytes=request_nbytes, limit=self.size)
        return out.tobytes()

    def _size_header_request(self, offset: int) -> int:
        """Choose how many bytes to request for a small field.

        A header of unknown length is read field by field. So a request that continues an earlier
        one is twice as long as that was.
        """
        earlier = self.fetcher.cache.find_preceding(self.fetch, offset)
        if earlier is None or earlier.stop < offset:
            return 2 * _MARGIN_NBYTES
        return min(2 * (earlier.stop - earlier.start), _MAX_HEADER_REQUEST_NBYTES)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        for start, stop in _merge_nearby(ranges, self.size):
            self._cover(start, stop, request_nbytes=stop - start, limit=stop)

    def _cover(self, start: int, stop: int, *, request_nbytes: int, limit: int) -> list[Chunk]:
        """Call `ChunkCache.cover`, with requests that the server can answer."""
        self.fetcher.check_open(self.name)
        cache = self.fetcher.cache
        if not self.serves_ranges:
            return cache.cover(self.fetch, 0, self.size, self.size, self.size)
        return cache.cover(self.fetch, start, stop, min(request_nbytes, MAX_REQUEST_NBYTES), limit)

    def _read_cached(
        self, offset: int, out: Bytes, *, request_nbytes: int, limit: int, ahead_nbytes: int = 0
    ) -> None:
        """Fill `out` through the cache.

        Args:
            offset: Where in the file to read.
            out: The memory to fill.
            request_nbytes: The size of each new request, if that is more than the size of `out`.
            limit: The offset past which nothing is requested.
            ahead_nbytes: How much after the range to request as well, without waiting for it.
        """
        stop = offset + out.size
        if stop > self.size:
            raise self.changed()
        chunks = self._cover(
            offset,
            min(stop + ahead_nbytes, limit),
            request_nbytes=max(request_nbytes, out.size),
            limit=limit,
        )
        for chunk in chunks:
            low, high = max(offset, chunk.start), min(stop, chunk.stop)
            if low < high:
                data = chunk.data.result()
                out[low - offset : high - offset] = data[low - chunk.start : high - chunk.start]

    def _read_uncached(self, offset: int, out: Bytes) -> None:
        """Fetch a large range straight into `out`, with several requests side by side."""
        requests = []
        for start in range(0, out.size, MAX_REQUEST_NBYTES):
            target = out[start : start + MAX_REQUEST_NBYTES]
            requests.append(self.fetcher.submit(partial(self.fetch, offset + start, target)))
        try:
            for request in requests:
                request.result()
        finally:
            for request in requests:
                request.cancel()


def _merge_nearby(ranges: Iterable[tuple[int, int]], file_size: int) -> list[tuple[int, int]]:
    """Turn the offsets and lengths of fields into the starts and stops of few requests."""
    merged: list[tuple[int, int]] = []
    for offset, nbytes in sorted(ranges):
        start = max(offset - _MARGIN_NBYTES, 0)
        stop = min(offset + nbytes + _MARGIN_NBYTES, file_size)
        if merged and start - merged[-1][1] <= _MAX_GAP_NBYTES:
            start, previous_stop = merged.pop()
            stop = max(stop, previous_stop)
        merged.append((start, stop))
    return merged


class RemoteFolder(Folder):
    """A folder behind a network. A subclass implements `_connect` and `names`.

    The way to learn whether a remote file exists is to open it. So each file is asked for once,
    and that answer serves both `has` and `open`.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.fetcher = Fetcher()
        self._connections: dict[str, Future[Source]] = {}
        self._connections_lock = threading.Lock()

    def _recover_from_fork(self) -> None:
        super()._recover_from_fork()
        self._connections_lock = threading.Lock()
        self._connections = {}  # The files that are open already stay so, in `sources`.

    @abstractmethod
    def _connect(self, name: str) -> Source:
        """Ask the server for a file and return its source. This runs on a background thread."""

    def _connect_once(self, name: str) -> "Future[Source]":
        with self._connections_lock:
            if name not in self._connections:
                self._connections[name] = self.fetcher.submit(partial(self._connect, name))
            return self._connections[name]

    def _open(self, name: str) -> Source:
        return self._connect_once(name).result()

    def has(self, name: str) -> bool:
        if name in self.sources:
            return True
        try:
            self._connect_once(name).result()
        except FileNotFoundError:
            return False
        return True

    def path(self, name: str) -> str:
        return f"{self.name.removesuffix('/')}/{name}"

    def make_missing_error(self, name: str) -> FileNotFoundError:
        """Return the error for a name that is not in the folder."""
        return FileNotFoundError(errno.ENOENT, "no such file or folder", self.path(name))

    def prefetch(self, names: Sequence[str]) -> None:
        connections = [self._connect_once(name) for name in names]  # These run side by side.
        for connection in connections:
            with contextlib.suppress(FileNotFoundError):
                _prefetch_safetensors_header(connection.result())

    def close(self) -> None:
        self.fetcher.close()
        super().close()


def _prefetch_safetensors_header(source: Source) -> None:
    """Request the whole header of a safetensors file, which starts with that header's length.

    The first bytes of any other format make a number that is too large to be taken.
    """
    length_field = source.read_bytes(0, min(source.size, _SAFETENSORS_LENGTH_NBYTES))
    header_nbytes = int.from_bytes(length_field, "little")
    if header_nbytes <= MAX_REQUEST_NBYTES:
        source.prefetch([(0, _SAFETENSORS_LENGTH_NBYTES + header_nbytes)])
