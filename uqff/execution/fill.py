"""Writes the bytes of one planned file, on several threads and in a way that can be resumed.

1. The file gets its final size, and its constant bytes are written.
2. Its views are computed and written unit by unit. A *unit* is a few million values of one
   view. The units have a fixed order, though the threads may finish them in another.
3. Each entry is hashed as soon as it is complete: from memory if a single unit makes all of it,
   and otherwise by reading it back while its pages are still in the cache.
4. The header, which holds those digests, is written last.

Several times a second the file is synced. A journal beside it then records the digests so far,
and how many units from the first on are finished without a gap. A later run starts from there.
"""

import contextlib
import hashlib
import io
import itertools
import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeAlias

from uqff.core.plan import Hashed, OutputFile
from uqff.core.view import View
from uqff.errors import warn_of_fault
from uqff.execution.hashing import (
    hash_constant_entries,
    hash_span,
    hash_staged_range,
    schedule_hashes,
)
from uqff.execution.workers import Crew
from uqff.storage import disk, system_calls
from uqff.storage.buffers import Bytes
from uqff.storage.journal import Journal

SYNC_SECONDS = 0.1
"""The time between syncs. They also make the disk work while the processors do, not after them."""

_Task: TypeAlias = Callable[[], int]
"""Writes one unit or computes one digest, and returns how many bytes it has written."""


def fill(
    file: OutputFile,
    path: Path,
    *,
    threads: int,
    resumable: bool = False,
    sync: bool = True,
    report: Callable[[int], object] = lambda _: None,
) -> None:
    """Make the file at `path` whole.

    Args:
        file: The plan of the file.
        path: Where to write it.
        threads: How many threads do the work.
        resumable: Whether to keep a journal, and to go on from an earlier one. The path must then
            stand for this one content only. Two processes may even fill it at once, as a lost
            worker and its successor can: they write the same bytes, and neither records what it
            has not synced.
        sync: Whether to sync the file at the end. A file with a journal is always synced.
        report: Is told now and then how many bytes of the file are done.
    """
    try:
        with contextlib.ExitStack() as stack:
            fd = stack.enter_context(io.FileIO(disk.create(path), "r+")).fileno()
            journal = None
            if resumable and file.placements:  # A file of nothing but constants is cheap to redo.
                has_full_size = os.fstat(fd).st_size == file.nbytes
                journal = stack.enter_context(Journal(path, trusted=has_full_size))
            system_calls.resize(fd, file.nbytes)
            disk.reserve(fd, file.nbytes)
            with contextlib.closing(_Filler(file, fd, journal)) as filler:
                filler.run(threads, report)
                if journal is not None:
                    filler.record_progress(always=True)
                elif sync:
                    system_calls.sync(fd)
            if not disk.is_at(fd, path):
                raise disk.make_lost_error(path)
    except OSError as error:
        if error.errno:  # An error without one would show a file name in place of its message.
            error.filename = error.filename or str(path)
        raise
    report(file.nbytes)


def _join_neighbours(constants: list[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Join the constants that follow each other in the file, so that one call writes them."""
    start = stop = 0
    run: list[bytes] = []
    for offset, content in constants:
        if offset != stop:
            yield start, b"".join(run)
            start, run = offset, []
        run.append(content)
        stop = offset + len(content)
    yield start, b"".join(run)


class _Filler:
    """The state of one run over one file, which starts where the journal left off."""

    def __init__(self, file: OutputFile, fd: int, journal: Journal | None) -> None:
        self._file = file
        self._journal = journal
        self._crew: Crew[_Task] = Crew((), operator.call)
        self._lock = threading.Lock()
        self._next_sync_time = time.monotonic() + SYNC_SECONDS

        # The units from the first on that are written without a gap, and the numbers of those
        # that are written beyond the gap.
        self._written_count = journal.count if journal else 0
        self._written_past_gap: set[int] = set()
        self._recorded_count = self._written_count

        # The journal knows each digest by its position in this list.
        targets: list[Hashed] = [*file.hashed, *file.hashed_sources]
        self._digest_numbers = {target: number for number, target in enumerate(targets)}
        recorded = journal.digests if journal else {}
        self._digests = {
            target: recorded[number] for number, target in enumerate(targets) if number in recorded
        }
        self._digests.update(hash_constant_entries(file))
        self._unrecorded_digests: dict[int, str] = {}
        self._unhashed = deque(schedule_hashes(file, self._digests))
        self._entries_by_range = {byte_range: name for name, byte_range in file.hashed.items()}

        # An interrupt may leave threads behind. They get a descriptor of their own, which stays
        # open until they end, so that its number cannot come to mean another file.
        self._fd = os.dup(fd)

    def run(self, threads: int, report: Callable[[int], object]) -> None:
        """Write everything that is missing, and warn of sources that differ from their digests."""
        for offset, content in _join_neighbours(self._file.constants):
            disk.write_at(self._fd, content, offset)
        try:
            self._write_and_hash(threads, report)
            entry_digests = {name: self._digests[name] for name in self._file.hashed}
            header = self._file.complete_header(self._file.header(entry_digests))
        except BaseException:
            with contextlib.suppress(OSError):
                self.record_progress()
            raise
        disk.write_at(self._fd, header, 0)
        for message in self._file.review(self._digests):
            warn_of_fault(message)

    def close(self) -> None:
        self._crew.call_when_ended(partial(os.close, self._fd))

    def _write_and_hash(self, threads: int, report: Callable[[int], object]) -> None:
        first_unit = self._written_count
        skipped_units = itertools.islice(self._iterate_units(), first_unit)
        done_nbytes = sum(self._measure_unit(view, start) for view, start in skipped_units)

        def tick() -> None:
            if time.monotonic() >= self._next_sync_time:
                self.record_progress()
            report(done_nbytes + self._crew.amount)

        # The second round is for the hashes that become due only when the last units are written.
        for tasks in (self._make_tasks(first_unit), self._take_due_hashes()):
            self._crew = Crew(tasks, operator.call)
            self._crew.run(threads, tick)
            done_nbytes += self._crew.amount

    def _iterate_units(self) -> Iterator[tuple[View, int]]:
        """Yield each unit of the file in order, as its view and its first block."""
        return ((view, start) for view in self._file.placements for start in view.list_units())

    def _measure_unit(self, view: View, start: int) -> int:
        """Return how many bytes of the file one unit fills."""
        block_count = min(view.list_units().step, view.block_count - start)
        parts = view.parts
        placed_parts = (parts[name] for name, _ in self._file.placements[view])
        return block_count * sum(part.step * part.lanes for part in placed_parts)

    def _make_tasks(self, first_unit: int) -> Iterator[_Task]:
        """Yield a task for each unit from `first_unit` on, with the due hashes in between."""
        numbered_units = enumerate(self._iterate_units())
        for number, (view, start) in itertools.islice(numbered_units, first_unit, None):
            yield from self._take_due_hashes()
            yield partial(self._write_unit, number, view, start)

    def _take_due_hashes(self) -> Iterator[_Task]:
        while self._unhashed and self._unhashed[0].unit_count <= self._written_count:
            target = self._unhashed.popleft().target
            if target not in self._digests:
                yield partial(self._hash, target)

    def _write_unit(self, number: int, view: View, start: int) -> int:
        nbytes = 0
        for part, offset, data in view.read_unit(start):
            # The file may hold a part in several places, or not at all.
            for placed_part, part_offset in self._file.placements[view]:
                if placed_part == part:
                    self._write_bytes(data, part_offset + offset)
                    nbytes += data.size
        with self._lock:
            self._written_past_gap.add(number)
            while self._written_count in self._written_past_gap:
                self._written_past_gap.remove(self._written_count)
                self._written_count += 1
        return nbytes

    def _write_bytes(self, data: Bytes, offset: int) -> None:
        """Write bytes into the file. If they are a whole entry, hash them too."""
        disk.write_at(self._fd, data, offset)
        name = self._entries_by_range.get((offset, data.size))
        if name is not None:
            self._note_digest(name, hashlib.sha256(data.data).hexdigest())

    def _hash(self, target: Hashed) -> int:
        if isinstance(target, str):
            offset, nbytes = self._file.hashed[target]
            digest = hash_staged_range(self._fd, offset, nbytes)
        else:
            digest = hash_span(target)
        self._note_digest(target, digest)
        return 0

    def _note_digest(self, target: Hashed, digest: str) -> None:
        with self._lock:
            self._digests[target] = digest
            self._unrecorded_digests[self._digest_numbers[target]] = digest

    def record_progress(self, *, always: bool = False) -> None:
        """Sync the file, and then write into the journal what was finished before that sync.

        If nothing new has been finished, this does nothing, unless it is to be done `always`.
        """
        with self._lock:
            count = self._written_count
            digests, self._unrecorded_digests = self._unrecorded_digests, {}
        has_news = count > self._recorded_count or bool(digests)
        if self._journal is None or not (has_news or always):
            return
        try:
            system_calls.sync(self._fd)
        except OSError:
            # The lost pages now count as clean, so a later sync that succeeds would prove nothing.
            self._journal = None
            raise
        self._journal.write(count, digests)
        self._recorded_count = count
        self._next_sync_time = time.monotonic() + SYNC_SECONDS
