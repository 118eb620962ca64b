"""Filling one planned file: payloads by units, each digest by reading its entry back, the header last.

A journal beside the file counts the units, in their fixed order, whose bytes are synced. A later run starts there.
"""

import bisect
import contextlib
import errno
import hashlib
import io
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from uqff.core.plan import Hashed, OutputFile
from uqff.core.view import View
from uqff.errors import warn
from uqff.execution.workers import Crew
from uqff.storage import disk
from uqff.storage.buffers import Bytes, allocate
from uqff.storage.journal import Journal
from uqff.storage.source import Span

SYNC_SECONDS = 0.25  # also keeps the disk busy while the processors are, instead of after them
_SEALED = 2**64 - 1


def _units(file: OutputFile) -> Iterator[tuple[View, int]]:
    return ((view, start) for view in file.placements for start in view.list_units())


def _unit_nbytes(file: OutputFile, view: View, start: int) -> int:
    blocks, parts = min(view.list_units().step, view.block_count - start), view.parts
    return sum(parts[part].step * parts[part].lanes * blocks for part, _ in file.placements[view])


def _hash_order(file: OutputFile) -> list[tuple[int, Hashed]]:
    """What is hashed, after the count of units that must be written before it is whole, or has been read."""
    places, counts, count = [], {}, 0
    for view, placed in file.placements.items() if file.hashed or file.hashed_sources else ():
        count, parts = count + len(view.list_units()), view.parts
        counts[view] = count
        places += [(offset, offset + parts[part].nbytes, count) for part, offset in placed]
    places.sort()
    starts, stops = [place[0] for place in places], [place[1] for place in places]
    order: list[tuple[int, Hashed]] = [
        (counts[view], span) for span, view in file.hashed_sources.items()
    ]
    for name, (offset, nbytes) in file.hashed.items():
        within = places[
            bisect.bisect_right(stops, offset) : bisect.bisect_left(starts, offset + nbytes)
        ]
        order.append((max((place[2] for place in within), default=0), name))
    return sorted(order, key=lambda entry: entry[0])


def _sha256(read_into: Callable[[int, Bytes], None], nbytes: int) -> str:
    digest, buffer = hashlib.sha256(), allocate(min(nbytes, 1 << 20))
    for at in range(0, nbytes, 1 << 20):
        read_into(at, chunk := buffer[: nbytes - at])
        digest.update(chunk.data)
    return digest.hexdigest()


def sha256_of(span: Span) -> str:
    return _sha256(partial(span.source.read_within, span), span.nbytes)


def sha256_at(fd: int, offset: int, nbytes: int) -> str:
    def read_into(at: int, chunk: Bytes) -> None:
        if disk.read_at(fd, chunk, offset + at) < chunk.size:
            raise OSError(errno.EIO, "a staged file was cut short while it was being written")

    return _sha256(read_into, nbytes)


class _Filler:
    """An entry is hashed as soon as it is whole: its pages are still in memory, and a later run need not do it."""

    def __init__(self, file: OutputFile, fd: int, journal: Journal | None) -> None:
        self.file, self.fd, self.journal = file, fd, journal
        keys: list[Hashed] = [*file.hashed, *file.hashed_sources]
        self._places = {key: place for place, key in enumerate(keys)}
        self._written = self._marked = (
            journal.count if journal else 0
        )  # units, from the first up to a gap
        self._past_gap: set[int] = set()
        noted = journal.digests if journal else {}
        self._digests = {key: noted[place] for key, place in self._places.items() if place in noted}
        self._unhashed = deque(
            entry for entry in _hash_order(file) if entry[1] not in self._digests
        )
        self._unmarked: dict[int, str] = {}
        self._lock = threading.Lock()
        self._sync_at = time.monotonic() + SYNC_SECONDS
        self.crew: Crew[Callable[[], int]] = Crew((), _call)

    def _write_unit(self, number: int, view: View, start: int) -> int:
        for part, offset, data in view.read_unit(start):
            for placed, base in self.file.placements[view]:
                if placed == part:
                    disk.write_at(self.fd, data, base + offset)
        with self._lock:
            self._past_gap.add(number)
            while self._written in self._past_gap:
                self._past_gap.remove(self._written)
                self._written += 1
        return _unit_nbytes(self.file, view, start)

    def _hash(self, key: Hashed) -> int:
        digest = (
            sha256_at(self.fd, *self.file.hashed[key]) if isinstance(key, str) else sha256_of(key)
        )
        with self._lock:
            self._digests[key] = self._unmarked[self._places[key]] = digest
        return 0

    def _hashes(self) -> Iterator[Callable[[], int]]:
        while self._unhashed and self._unhashed[0][0] <= self._written:
            yield partial(self._hash, self._unhashed.popleft()[1])

    def _tasks(self, skip: int) -> Iterator[Callable[[], int]]:
        for number, unit in itertools.islice(enumerate(_units(self.file)), skip, None):
            yield from self._hashes()
            yield partial(self._write_unit, number, *unit)

    def _mark(self) -> None:
        with self._lock:
            count, digests, self._unmarked = self._written, self._unmarked, {}
        if self.journal is not None and (count > self._marked or digests):
            try:
                os.fsync(self.fd)
            except OSError:
                self.journal = None  # the pages now count as clean, so a later sync that succeeds would prove nothing
                raise
            self.journal.write(count, digests)
            self._marked, self._sync_at = count, time.monotonic() + SYNC_SECONDS

    def run(self, threads: int, report: Callable[[int], object]) -> None:
        skip = self._written
        done = sum(
            _unit_nbytes(self.file, *unit) for unit in itertools.islice(_units(self.file), skip)
        )

        def tick() -> None:
            if time.monotonic() >= self._sync_at:
                self._mark()
            report(done + self.crew.amount)

        for offset, content in self.file.constants:
            disk.write_at(self.fd, content, offset)
        try:
            for tasks in (self._tasks(skip), self._hashes()):
                self.crew = Crew(tasks, _call)
                self.crew.run(threads, tick)
                done += self.crew.amount
        except BaseException:
            with contextlib.suppress(OSError):
                self._mark()
            raise
        disk.write_at(
            self.fd, self.file.header({name: self._digests[name] for name in self.file.hashed}), 0
        )
        for message in self.file.review(self._digests):
            warn(message)


def _call(task: Callable[[], int]) -> int:
    return task()


def fill(
    file: OutputFile,
    path: Path,
    *,
    threads: int,
    resumable: bool = False,
    sync: bool = True,
    report: Callable[[int], object] = lambda _: None,
) -> None:
    """Make the file at `path` whole. `report` is told how many of its bytes are done.

    A `resumable` path must stand for one content only. Two processes may then fill it at once, as a lost worker and
    its successor can: they write the same bytes, and neither notes what it has not synced.
    """
    try:
        with contextlib.ExitStack() as held:
            fd = held.enter_context(io.FileIO(disk.create(path), "r+")).fileno()
            journal = None
            if resumable and file.placements:  # a file of constants is cheap to redo
                journal = held.enter_context(
                    Journal(path, believed=os.fstat(fd).st_size == file.nbytes)
                )
            if journal is None or journal.count != _SEALED:
                os.ftruncate(fd, file.nbytes)
                filler = _Filler(file, os.dup(fd), journal)
                try:
                    filler.run(threads, report)
                finally:  # an interrupt may leave threads behind, and their descriptor must not come to mean another
                    filler.crew.when_ended(partial(os.close, filler.fd))
                if sync or journal is not None:
                    os.fsync(fd)
                if journal is not None:
                    journal.write(_SEALED, {})
    except OSError as error:
        if error.errno:  # without one, setting any file name would hide the message
            error.filename = error.filename or str(path)
        raise
    report(file.nbytes)
