"""Writing one safetensors file entry by entry, without knowing what else it will hold.

The header comes first in the file and is known last, so room is reserved for it. Each payload then
takes one of three ways:

1. It is *placed*: written straight to its final position behind that room.
2. It *waits in memory* until the file is complete. The format allows no holes, so a payload whose
   length is no multiple of 8 would misalign all that follow it. Such payloads go last, with the
   widest elements first. A small file waits as a whole, and so needs no reserved room.
3. It is *spilled*: it waits in a second file, because too much is in memory already.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from uqff import limits
from uqff.core.plan import stream_pieces
from uqff.formats.safetensors.writing import (
    Entry,
    choose_payload_offset,
    describe_entry,
    encode_header,
    format_compact_json,
    frame_header,
    sort_like_safetensors,
    stamp_metadata,
)
from uqff.storage import disk, system_calls
from uqff.storage.buffers import Bytes, allocate, padded

SMALL_NBYTES = 8 << 20  # a file up to this size waits in memory as a whole
WAITING_NBYTES = 32 << 20  # the most that waits in memory before payloads are spilled
ROOM_NBYTES = 1 << 20  # reserved for the header of entries yet to come, enough for about 10,000
_DISK_BLOCK_NBYTES = 1 << 16  # a multiple of every usual file system's block
_LARGE_OFFSET = 10**13  # has as many digits as any real offset
_DIGEST_OVERHEAD_NBYTES = 70  # 64 hex digits, two escaped quotes, a colon and a comma

_Runs: TypeAlias = Iterator[tuple[int, Bytes]]
"""Chunks of bytes, each with its offset from where the first one goes."""


class _AddedEntry(NamedTuple):
    entry: Entry  # without its pieces, which would keep the caller's array alive
    nbytes: int
    digest: str
    # The payload if it waits in memory, its offset if it is spilled, and None if it is placed.
    waiting: Bytes | int | None


class StreamSizes(NamedTuple):
    """How full a file is. Going back to earlier sizes undoes all that was added since."""

    entries: int = 0
    header: int = 0  # an upper bound on its bytes, without the metadata
    placed: int = 0  # this and the next two are bytes of payload
    in_memory: int = 0
    spilled: int = 0


def estimate_header_nbytes(entry: Entry, stamped: bool) -> int:
    """Return an upper bound on the bytes that an entry adds to a header."""
    name_nbytes = len(format_compact_json(entry.name).encode())
    description = format_compact_json(describe_entry(entry.dtype, entry.shape, _LARGE_OFFSET, 0))
    nbytes = name_nbytes + len(":") + len(description) + len(",")
    if stamped:
        # The digests are JSON within a JSON string. Escaping a name again at worst doubles it.
        nbytes += 2 * name_nbytes + _DIGEST_OVERHEAD_NBYTES
    return nbytes


def _make_runs(chunks: Iterable[Bytes], hash_chunk: Callable[[memoryview], None] | None) -> _Runs:
    offset = 0
    for chunk in chunks:
        if hash_chunk is not None:
            hash_chunk(chunk.data)
        yield offset, chunk
        offset += chunk.size
        del chunk  # or it would still be alive while the next one is being made


class GrowingFile:
    """A safetensors file that is being written.

    Call `add` for each entry, then `settle`, and then `seal`. No file descriptor stays open
    between the calls.
    """

    def __init__(self, path: Path, metadata: Mapping[str, str] | None, *, stamped: bool) -> None:
        self.path = path
        self.sizes = StreamSizes()
        self._spill_path = path.with_suffix(".spill")
        self._metadata = metadata
        self._metadata_nbytes = len(encode_header({}, metadata))
        self._stamped = stamped
        self._added: list[_AddedEntry] = []
        self._payload_offset = 0  # is 0 until it has been chosen

    @property
    def names(self) -> list[str]:
        return [added.entry.name for added in self._added]

    @property
    def nbytes(self) -> int:
        """The bytes of all payloads so far."""
        return self.sizes.placed + self.sizes.in_memory + self.sizes.spilled

    def undo(self, sizes: StreamSizes) -> None:
        """Forget the entries that were added since the file had these `sizes`."""
        self.sizes = sizes
        del self._added[sizes.entries :]

    def _may_wait_in_memory(self, nbytes: int) -> bool:
        total = self.sizes.in_memory + nbytes
        if nbytes % 8:
            return total <= WAITING_NBYTES
        if self.sizes.placed:  # the file is known not to be small
            return total == 0
        return total <= SMALL_NBYTES

    def _reserve_header_room(self, header_nbytes: int) -> None:
        """Choose where the payloads start, unless that has been done."""
        if not self._payload_offset:
            wanted = 2 * header_nbytes + self._metadata_nbytes + ROOM_NBYTES
            room = min(wanted, limits.HEADER_NBYTES.maximum // 2)
            self._payload_offset = padded(room, _DISK_BLOCK_NBYTES)

    def add(self, entry: Entry, chunks: Iterable[Bytes] | None = None) -> None:
        """Add an entry. If `chunks` are given, they replace its pieces and have as many bytes."""
        header_nbytes = self.sizes.header + estimate_header_nbytes(entry, self._stamped)
        sizes = self.sizes._replace(entries=self.sizes.entries + 1, header=header_nbytes)
        limits.TENSOR_COUNT.check(sizes.entries)
        limits.HEADER_NBYTES.check(header_nbytes + self._metadata_nbytes)

        self._check_files_kept()
        if chunks is None:
            chunks = stream_pieces(entry.pieces)
        digest = hashlib.sha256()
        runs = _make_runs(chunks, digest.update if self._stamped else None)

        nbytes = entry.nbytes
        waiting: Bytes | int | None
        if self._may_wait_in_memory(nbytes):
            waiting = allocate(nbytes)
            for offset, chunk in runs:
                waiting[offset : offset + chunk.size] = chunk
            sizes = sizes._replace(in_memory=sizes.in_memory + nbytes)
        elif nbytes % 8:
            waiting = sizes.spilled
            disk.write_runs(self._spill_path, sizes.spilled, runs)
            sizes = sizes._replace(spilled=sizes.spilled + nbytes)
        else:
            waiting = None
            self._reserve_header_room(header_nbytes)
            disk.write_runs(self.path, self._payload_offset + sizes.placed, runs)
            sizes = sizes._replace(placed=sizes.placed + nbytes)

        added = _AddedEntry(entry._replace(pieces=()), nbytes, digest.hexdigest(), waiting)
        self._added.append(added)
        self.sizes = sizes

    def _check_files_kept(self) -> None:
        """Raise if a file has been removed. Writing would make it anew, with zeros for the rest."""
        if self.sizes.placed:
            disk.check_holds(self.path, self._payload_offset + self.sizes.placed)
        if self.sizes.spilled:
            disk.check_holds(self._spill_path, self.sizes.spilled)

    def _encode_header(self, metadata: Mapping[str, str] | None) -> bytes:
        descriptions = {}
        offset = 0
        for entry, nbytes, _, _ in self._added:
            descriptions[entry.name] = describe_entry(entry.dtype, entry.shape, offset, nbytes)
            offset += nbytes
        if self._stamped:
            digests = {added.entry.name: added.digest for added in self._added}
            metadata = stamp_metadata(metadata, digests)
        return encode_header(descriptions, metadata)

    def _fit_header(self) -> None:
        """Fix where the payloads start, and move those that are placed if the header needs it."""
        header = self._encode_header(self._metadata)
        needed_offset = choose_payload_offset(len(header), stamped=self._stamped)
        if not self.sizes.placed:
            self._payload_offset = needed_offset
        elif needed_offset > self._payload_offset:
            growth = padded(needed_offset - self._payload_offset, _DISK_BLOCK_NBYTES)
            disk.insert_front(self.path, growth)
            self._payload_offset += growth

    def _read_waiting_payloads(self) -> _Runs:
        offset = 0
        for _, nbytes, _, waiting in self._added:
            if isinstance(waiting, int):
                for chunk_offset, chunk in disk.read_runs(self._spill_path, waiting, nbytes):
                    yield offset + chunk_offset, chunk
            elif waiting is not None:
                yield offset, waiting
            offset += nbytes

    def settle(self) -> None:
        """Write the payloads that wait, and free their memory. After this nothing can be added."""
        self._check_files_kept()
        placed = [added for added in self._added if added.waiting is None]
        waiting = {added.entry.name: added for added in self._added if added.waiting is not None}
        order = sort_like_safetensors(added.entry for added in waiting.values())
        self._added = placed + [waiting[entry.name] for entry in order]
        self._fit_header()
        disk.write_runs(self.path, self._payload_offset, self._read_waiting_payloads())
        self._added = [added._replace(waiting=None) for added in self._added]
        self._spill_path.unlink(missing_ok=True)

    def seal(self, metadata: Mapping[str, str] | None) -> None:
        """Write the header with the final `metadata`, and sync the file.

        In a stamped file the metadata may be a few bytes longer than it was at the start, since
        the spare room takes that up.
        """
        disk.check_holds(self.path, self._payload_offset + self.nbytes if self.nbytes else 0)
        fd = disk.create(self.path)
        try:
            # An entry that was undone may have left bytes at the end.
            system_calls.resize(fd, self._payload_offset + self.nbytes)
            header = frame_header(self._encode_header(metadata), self._payload_offset)
            disk.write_at(fd, header, 0)
            system_calls.sync(fd)
        finally:
            os.close(fd)
