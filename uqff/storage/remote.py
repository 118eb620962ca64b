"""Files behind a network, where a request costs as much as a megabyte: what to ask for, whatever the protocol."""

import contextlib
import errno
import functools
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from uqff.storage.buffers import Bytes, allocate
from uqff.storage.fetching import Chunk, Fetcher
from uqff.storage.folder import Folder
from uqff.storage.source import Source, Span

HEAD_NBYTES = 16 << 10  # fetched on opening: all of a config, and of many a header
PIECE_NBYTES = 8 << 20  # the most that one request asks for
_NEAR = 8 << 10  # small ranges closer than this share a request
_MARGIN = 256  # around a small range, for the fields beside it
_EXACT_READS = 2
_SMALL_SPAN = 64 << 20  # fits in the cache whole, in whatever order it is read


class RemoteSource(Source):
    is_remote = True

    def __init__(self, name: str, fetcher: Fetcher) -> None:
        self.name, self.fetcher = name, fetcher
        self.ranged = True  # else the file comes whole or not at all
        self._reads: Counter[int] = Counter()  # by the offsets of spans

    @abstractmethod
    def fetch(self, offset: int, out: Bytes) -> None:
        """Fill all of `out` from the very file that was opened, or raise."""

    def _cover(self, start: int, stop: int, piece: int, limit: int) -> list[Chunk]:
        self.fetcher.check_open(self.name)
        if not self.ranged:
            return self.fetcher.cover(self.fetch, 0, self.size, self.size, self.size)
        return self.fetcher.cover(self.fetch, start, stop, min(piece, PIECE_NBYTES), limit)

    def _read(self, offset: int, out: Bytes, piece: int, limit: int, ahead: int = 0) -> None:
        stop = offset + out.size
        if stop > self.size:
            raise self.changed()
        for chunk in self._cover(offset, min(stop + ahead, limit), max(piece, out.size), limit):
            low, high = max(offset, chunk.start), min(stop, chunk.stop)
            if low < high:
                out[low - offset : high - offset] = chunk.data.result()[
                    low - chunk.start : high - chunk.start
                ]

    def read_into(self, offset: int, out: Bytes) -> None:
        if out.size <= PIECE_NBYTES or not self.ranged:
            self._read(offset, out, 0, offset + out.size)
            return
        pieces = [
            self.fetcher.submit(
                functools.partial(self.fetch, offset + at, out[at : at + PIECE_NBYTES])
            )
            for at in range(0, out.size, PIECE_NBYTES)
        ]
        try:
            for piece in pieces:
                piece.result()
        finally:
            for piece in pieces:
                piece.cancel()

    def read_within(self, span: Span, offset: int, out: Bytes) -> None:
        """A slice or two cost their own bytes. Whoever keeps coming back gets the rest of the span ever further ahead.

        In a large span the reach stays a multiple of the read, so that the cache holds it for all of HQQ's 64 lanes.
        """
        self._reads[span.offset] += 1
        repeats = self._reads[span.offset] - _EXACT_READS
        if repeats <= 0 or out.size > PIECE_NBYTES:
            self.read_into(span.offset + offset, out)
            return
        reach = out.size * 4 ** min(repeats, 10 if span.nbytes <= _SMALL_SPAN else 2)
        self._read(
            span.offset + offset,
            out,
            reach,
            span.offset + span.nbytes,
            min(reach, 4 * PIECE_NBYTES) * 3 // 4,
        )

    def read_bytes(self, offset: int, nbytes: int) -> bytes:
        # A header of unknown length is read field by field, so each request that continues another is twice as long.
        last, piece = self.fetcher.before(self.fetch, offset), 2 * _MARGIN
        if last is not None and offset <= last.stop and nbytes < HEAD_NBYTES:
            piece = min(2 * (last.stop - last.start), 1 << 20)
        out = allocate(nbytes)
        self._read(offset, out, piece, self.size if nbytes < HEAD_NBYTES else offset + nbytes)
        return out.tobytes()

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        joined: list[list[int]] = []
        for offset, nbytes in sorted(ranges):
            start, stop = max(offset - _MARGIN, 0), min(offset + nbytes + _MARGIN, self.size)
            if joined and start - joined[-1][1] <= _NEAR:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        for start, stop in joined:
            self._cover(start, stop, stop - start, stop)


class RemoteFolder(Folder):
    """Asks for each file once. Here that is also how to learn whether it exists."""

    absent: tuple[type[OSError], ...] = (FileNotFoundError,)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.fetcher = Fetcher()
        self._asked: dict[str, Future[Source]] = {}
        self._asking = threading.Lock()

    @abstractmethod
    def _connect(self, name: str) -> Source: ...

    def _ask(self, name: str) -> "Future[Source]":
        with self._asking:
            if name not in self._asked:
                self._asked[name] = self.fetcher.submit(functools.partial(self._connect, name))
            return self._asked[name]

    def _open(self, name: str) -> Source:
        return self._ask(name).result()

    def has(self, name: str) -> bool:
        try:
            self._ask(name).result()
        except self.absent:
            return False
        return True

    def path(self, name: str) -> str:
        return f"{self.name.removesuffix('/')}/{name}"

    def missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "no such file or folder", self.path(name))

    def prefetch(self, names: Sequence[str]) -> None:
        for asked in [self._ask(name) for name in names]:
            with contextlib.suppress(*self.absent):
                source = asked.result()
                # A safetensors file starts with its header's length. In other formats the guess is too large to take.
                length = int.from_bytes(source.read_bytes(0, min(source.size, 8)), "little")
                if length <= PIECE_NBYTES:
                    source.prefetch([(0, 8 + length)])

    def close(self) -> None:
        self.fetcher.close()
        super().close()
