"""One safetensors file, written before it is known what else it will hold.

Payloads go straight to their place, behind room that is kept for the header. The format allows no holes, so a payload
whose length is no multiple of 8 would misalign its successors: it waits, and goes last, widest element first.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from uqff import limits
from uqff.core.plan import stream_pieces
from uqff.formats.safetensors.reading import FRAME_NBYTES
from uqff.formats.safetensors.writing import (
    SPARE_NBYTES,
    Entry,
    compact,
    describe,
    encode_header,
    frame_header,
    sort_like_safetensors,
    stamp,
)
from uqff.storage import disk
from uqff.storage.buffers import Bytes, allocate, padded

SMALL_NBYTES = 8 << 20  # a file up to this size waits whole, and so needs no room kept
WAITING_NBYTES = 32 << 20  # in memory; further payloads wait in a second file
ROOM_NBYTES = 1 << 20  # about 10,000 entries
_BLOCK_NBYTES = 1 << 16  # a multiple of every usual file system's block
_DIGEST = "0" * 64


class _Added(NamedTuple):
    entry: Entry  # without its pieces, which would keep the caller's array alive
    nbytes: int
    digest: str
    waiting: (
        Bytes | int | None
    )  # in memory, at this offset of the spill file, or in its place already


class StreamSizes(NamedTuple):
    """How full a file is. Going back to earlier sizes undoes all that was added since."""

    entries: int = 0
    header: int = 0  # at most, without the metadata
    placed: int = 0
    in_memory: int = 0
    spilled: int = 0


def estimate_header_nbytes(entry: Entry, stamped: bool) -> int:
    """At most what an entry adds to a header. A digest's name is escaped twice, which at worst doubles it."""
    name = len(compact(entry.name).encode())
    return (
        name
        + len(compact(describe(entry.dtype, entry.shape, 10**13, 0)))
        + 2
        + stamped * (2 * name + 70)
    )


class GrowingFile:
    """Call `add` for each entry, then `settle`, then `seal`. It holds no descriptor between the calls."""

    def __init__(self, path: Path, metadata: Mapping[str, str] | None, *, stamped: bool) -> None:
        self.path, self.sizes = path, StreamSizes()
        self._spill = path.with_suffix(".spill")
        self._metadata, self._stamped = metadata, stamped
        self._metadata_nbytes = len(encode_header({}, metadata))
        self._added: list[_Added] = []
        self._start = 0  # of the payloads, once that is chosen

    @property
    def names(self) -> list[str]:
        return [added.entry.name for added in self._added]

    @property
    def nbytes(self) -> int:
        return self.sizes.placed + self.sizes.in_memory + self.sizes.spilled

    def undo(self, sizes: StreamSizes) -> None:
        self.sizes = sizes
        del self._added[sizes.entries :]

    def add(self, entry: Entry, chunks: Iterable[Bytes] | None = None) -> None:
        """Take an entry. `chunks` stand in for its pieces, and must have as many bytes."""
        nbytes, digest, sizes = entry.nbytes, hashlib.sha256(), self.sizes
        sizes = sizes._replace(
            entries=sizes.entries + 1,
            header=sizes.header + estimate_header_nbytes(entry, self._stamped),
        )
        limits.TENSOR_COUNT.check(sizes.entries)
        limits.HEADER_NBYTES.check(sizes.header + self._metadata_nbytes)

        def runs() -> Iterator[tuple[int, Bytes]]:
            done = 0
            for chunk in stream_pieces(entry.pieces) if chunks is None else chunks:
                if self._stamped:
                    digest.update(chunk.data)
                yield done, chunk
                done += chunk.size
                del chunk  # or it would still be alive while its successor is being made

        waiting: Bytes | int | None = None
        if sizes.in_memory + nbytes <= (
            WAITING_NBYTES if nbytes % 8 else 0 if sizes.placed else SMALL_NBYTES
        ):
            waiting, sizes = allocate(nbytes), sizes._replace(in_memory=sizes.in_memory + nbytes)
            for at, chunk in runs():
                waiting[at : at + chunk.size] = chunk
        elif nbytes % 8:
            waiting, sizes = sizes.spilled, sizes._replace(spilled=sizes.spilled + nbytes)
            disk.write_runs(self._spill, waiting, runs())
        else:
            room = min(
                2 * sizes.header + self._metadata_nbytes + ROOM_NBYTES,
                limits.HEADER_NBYTES.maximum // 2,
            )
            self._start = self._start or padded(room, _BLOCK_NBYTES)
            disk.write_runs(self.path, self._start + sizes.placed, runs())
            sizes = sizes._replace(placed=sizes.placed + nbytes)
        self._added.append(_Added(entry._replace(pieces=()), nbytes, digest.hexdigest(), waiting))
        self.sizes = sizes

    def _header(self, metadata: Mapping[str, str] | None) -> bytes:
        index, offset = {}, 0
        for (name, dtype, shape, _), nbytes, _, _ in self._added:
            index[name] = describe(dtype, shape, offset, nbytes)
            offset += nbytes
        digests = {added.entry.name: added.digest for added in self._added}
        return encode_header(index, stamp(metadata, digests) if self._stamped else metadata)

    def _place_header(self) -> None:
        needed = FRAME_NBYTES + len(self._header(self._metadata)) + self._stamped * SPARE_NBYTES
        if not self.sizes.placed:
            self._start = padded(needed, 64 if self._stamped else 8)
        elif needed > self._start:
            more = padded(needed - self._start, _BLOCK_NBYTES)
            disk.insert_front(self.path, more)
            self._start += more

    def _waiting_runs(self) -> Iterator[tuple[int, Bytes]]:
        offset = 0
        for _, nbytes, _, waiting in self._added:
            if isinstance(waiting, int):
                yield from (
                    (offset + at, data) for at, data in disk.read_runs(self._spill, waiting, nbytes)
                )
            elif waiting is not None:
                yield offset, waiting
            offset += nbytes

    def settle(self) -> None:
        """Write the payloads that wait, and free their memory. After this nothing can be added."""
        waiting = {added.entry.name: added for added in self._added if added.waiting is not None}
        order = sort_like_safetensors(added.entry for added in waiting.values())
        self._added = [added for added in self._added if added.waiting is None] + [
            waiting[e.name] for e in order
        ]
        self._place_header()
        disk.write_runs(self.path, self._start, self._waiting_runs())
        self._added = [added._replace(waiting=None) for added in self._added]
        self._spill.unlink(missing_ok=True)

    def seal(self, metadata: Mapping[str, str] | None) -> None:
        """Write the header and sync. A stamped file's metadata may have grown by a few bytes since the start."""
        fd = disk.create(self.path)
        try:
            os.ftruncate(
                fd, self._start + self.nbytes
            )  # an entry that was undone may have left bytes behind
            disk.write_at(fd, frame_header(self._header(metadata), self._start), 0)
            os.fsync(fd)
        finally:
            os.close(fd)
