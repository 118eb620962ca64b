"""Filling one planned file: payloads by units, digests by reading back, the header last.

A journal beside the file counts the units, in their fixed order, whose bytes are synced. A later run starts there.
"""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from uqff.core.plan import OutputFile
from uqff.core.view import View
from uqff.jobs.workers import Crew
from uqff.storage import disk
from uqff.storage.buffers import allocate

SYNC_SECONDS = 0.25  # also keeps the disk busy while the processors are, instead of after them
_SEALED = 2**64 - 1


class Journal:
    """A count that is written only after the data that it covers is synced. Losing it only costs time."""

    def __init__(self, data_path: Path) -> None:
        self.path = data_path.with_suffix(".done")

    def read(self) -> int:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return 0
        return int.from_bytes(content[:8], "little") if len(content) == 16 and content[:8] == content[8:] else 0

    def write(self, count: int) -> None:
        fd = disk.create(self.path)
        try:
            disk.write_at(fd, count.to_bytes(8, "little") * 2, 0)  # twice, to tell a torn write
        finally:
            os.close(fd)


def _units(file: OutputFile) -> Iterator[tuple[View, int]]:
    return ((view, start) for view in file.placements for start in view.units())


def _unit_nbytes(file: OutputFile, view: View, start: int) -> int:
    blocks, parts = min(view.units().step, view.block_count - start), view.parts
    return sum(parts[part].step * parts[part].lanes * blocks for part, _ in file.placements[view])


def sha256_at(fd: int, offset: int, nbytes: int) -> str:
    digest, buffer = hashlib.sha256(), allocate(min(nbytes, 1 << 20))
    for at in range(0, nbytes, 1 << 20):
        chunk = buffer[: nbytes - at]
        if disk.read_at(fd, chunk, offset + at) < chunk.size:
            raise OSError("a staged file was cut short while it was being written")
        digest.update(chunk.data)
    return digest.hexdigest()


class _Filler:
    def __init__(self, file: OutputFile, fd: int, journal: Journal | None, report: Callable[[int], object]) -> None:
        self.file, self.fd, self.journal, self.report = file, fd, journal, report
        self.digests: dict[str, str] = {}
        self._marked = 0
        self._sync_at = time.monotonic() + SYNC_SECONDS

    def _write_unit(self, unit: tuple[View, int]) -> int:
        view, start = unit
        for part, offset, data in view.read_unit(start):
            for placed, base in self.file.placements[view]:
                if placed == part:
                    disk.write_at(self.fd, data, base + offset)
        return _unit_nbytes(self.file, view, start)

    def _hash(self, name: str) -> int:
        self.digests[name] = sha256_at(self.fd, *self.file.hashed[name])
        return 0

    def _mark(self, count: int) -> None:
        if self.journal is not None and count > self._marked:
            # After a failed sync the pages count as clean, so a later one that succeeds would prove nothing.
            journal, self.journal = self.journal, None
            os.fsync(self.fd)
            journal.write(count)
            self.journal, self._marked, self._sync_at = journal, count, time.monotonic() + SYNC_SECONDS

    def payloads(self, skip: int, threads: int) -> int:
        before = sum(_unit_nbytes(self.file, *unit) for unit in itertools.islice(_units(self.file), skip))
        crew = Crew(itertools.islice(_units(self.file), skip, None), self._write_unit)

        def tick() -> None:
            if time.monotonic() >= self._sync_at:
                self._mark(skip + crew.finished)
            self.report(before + crew.amount)

        try:
            crew.run(threads, tick)
        except (KeyboardInterrupt, OSError):
            with contextlib.suppress(OSError):
                self._mark(skip + crew.finished)
            raise
        return skip + crew.finished

    def seal(self, units: int, threads: int) -> None:
        for offset, content in self.file.constants:
            disk.write_at(self.fd, content, offset)
        Crew(self.file.hashed, self._hash).run(threads, lambda: self._mark(units))
        disk.write_at(self.fd, self.file.header({name: self.digests[name] for name in self.file.hashed}), 0)


def fill(
    file: OutputFile,
    path: Path,
    *,
    threads: int,
    resumable: bool = False,
    sync: bool = True,
    report: Callable[[int], object] = lambda _: None,
) -> None:
    """Make the file at `path` whole. `report` is told how many of its bytes are done."""
    journal = Journal(path) if resumable and file.placements else None  # a file of constants is cheap to redo
    try:
        fd = disk.create(path)
        try:
            done = journal.read() if journal and os.fstat(fd).st_size == file.nbytes else 0
            if done != _SEALED:
                if not done:
                    Journal(path).path.unlink(missing_ok=True)
                os.ftruncate(fd, file.nbytes)
                filler = _Filler(file, fd, journal, report)
                filler.seal(filler.payloads(done, threads), threads)
                if sync:
                    os.fsync(fd)
                if journal is not None:
                    journal.write(_SEALED)
        finally:
            os.close(fd)
    except OSError as error:
        error.filename = error.filename or (str(path) if error.errno else None)
        raise
    report(file.nbytes)
