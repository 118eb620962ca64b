"""Computes the SHA-256 digests that a planned file asks for, and says when each can be computed.

A file asks for two kinds. The digests of its own entries go into its header. The digests of its
sources' payloads are compared with those that the sources record (see `source_digests`).
"""

import bisect
import errno
import hashlib
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

from uqff.core.plan import Hashed, OutputFile
from uqff.core.view import View
from uqff.storage import disk
from uqff.storage.buffers import Bytes, allocate
from uqff.storage.source import Span

_READ_NBYTES = 4 << 20


class DueHash(NamedTuple):
    """Something to hash, once the first `unit_count` units of the file have been written."""

    unit_count: int
    target: Hashed


class _PlacedPart(NamedTuple):
    """A range of the file, which is complete once the first `unit_count` units are written."""

    start: int
    stop: int
    unit_count: int


def hash_constant_entries(file: OutputFile) -> dict[str, str]:
    """Return the digests of the entries that the plan holds already, such as a layer's shape."""
    constants = {(offset, len(content)): content for offset, content in file.constants}
    return {
        name: hashlib.sha256(constants[byte_range]).hexdigest()
        for name, byte_range in file.hashed.items()
        if byte_range in constants
    }


def schedule_hashes(file: OutputFile, known: Container[Hashed]) -> list[DueHash]:
    """List what a file has to hash besides the `known` digests, in the order in which it is due.

    An entry is due when every view with a part in it has been written. A source's payload is due
    just after the view that reads it. Either way the bytes are then still in the page cache.
    """
    if not file.hashed and not file.hashed_sources:
        return []

    unit_count = 0
    unit_count_after: dict[View, int] = {}
    placed_parts = []
    for view, placements in file.placements.items():
        unit_count += len(view.list_units())
        unit_count_after[view] = unit_count
        parts = view.parts
        for part, offset in placements:
            placed_parts.append(_PlacedPart(offset, offset + parts[part].nbytes, unit_count))
    placed_parts.sort()
    starts = [placed.start for placed in placed_parts]
    stops = [placed.stop for placed in placed_parts]

    schedule = [
        DueHash(unit_count_after[view], span)
        for span, view in file.hashed_sources.items()
        if span not in known
    ]
    for name, (offset, nbytes) in file.hashed.items():
        if name in known:
            continue
        first = bisect.bisect_right(stops, offset)
        last = bisect.bisect_left(starts, offset + nbytes)
        needed = max((placed.unit_count for placed in placed_parts[first:last]), default=0)
        schedule.append(DueHash(needed, name))
    return sorted(schedule, key=lambda due: due.unit_count)


def hash_span(span: Span) -> str:
    """Return the SHA-256 of a payload in a source, in hexadecimal."""
    return _hash(partial(span.source.read_within, span), span.nbytes)


def hash_staged_range(fd: int, offset: int, nbytes: int) -> str:
    """Return the SHA-256 of a range of a file that is being written, in hexadecimal."""

    def read_into(start: int, out: Bytes) -> None:
        if disk.read_at(fd, out, offset + start) < out.size:
            raise OSError(errno.EIO, "a staged file was cut short while it was being written")

    return _hash(read_into, nbytes)


def _hash(read_into: Callable[[int, Bytes], None], nbytes: int) -> str:
    digest = hashlib.sha256()
    buffer = allocate(min(nbytes, _READ_NBYTES))
    for start in range(0, nbytes, _READ_NBYTES):
        out = buffer[: nbytes - start]
        read_into(start, out)
        digest.update(out.data)
    return digest.hexdigest()
