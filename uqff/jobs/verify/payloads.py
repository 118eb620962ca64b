"""One pass over the payloads on all cores. Each chunk is hashed and screened while it is in the cache."""

import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from uqff.core.view import UNIT, Stored
from uqff.errors import Finding, UnsupportedError, quote
from uqff.execution.workers import Crew
from uqff.jobs.verify.screens import Screen, make_screens
from uqff.jobs.verify.subject import Subject
from uqff.jobs.verify.values import Tally
from uqff.quant import floats
from uqff.quant.dense import DATA
from uqff.storage.buffers import allocate
from uqff.storage.source import Span

_CHUNK_NBYTES = 1 << 21
_TASK_NBYTES = 1 << 25  # of a payload without a digest, which threads can share
_SMALL_NBYTES = 16  # opening has fetched such entries already

_Place: TypeAlias = tuple[str, int, int]  # a span, whichever shard set opened its file


def _place(span: Span) -> _Place:
    return span.source.name, span.offset, span.nbytes


class _Digest(NamedTuple):
    subject: Subject
    entry: str
    expected: str
    span: Span


class _Look(NamedTuple):
    """How to screen one part of a tensor."""

    tally: Tally
    part: str
    screen: Screen
    step: int  # chunks are multiples of it
    matrix_nbytes: int


class Payloads:
    """Making one plans the pass, and reads nothing."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._digests: dict[tuple[_Place, str], _Digest] = {}
        self._tallies: list[tuple[Subject, Tally]] = []
        self._looks: dict[_Place, tuple[Span, _Look]] = {}
        self._decoded: list[Tally] = []
        for subject in subjects:
            self._plan(subject)
        self._mismatched: set[_Digest] = set()
        self._subjects, self._lock, self._done = subjects, threading.Lock(), 0
        self._crew = Crew(self._tasks(), self._do)
        self.digests = len(self._digests)
        places = {place for place, _ in self._digests} | self._looks.keys()
        self.nbytes = sum(nbytes for *_, nbytes in places) + sum(
            tally.view.nbytes for tally in self._decoded
        )

    def _plan(self, subject: Subject) -> None:
        for container in subject.containers:
            for entry, (_, _, span) in container.entries.items():
                if expected := subject.digests.get((container.name, entry)):
                    self._digests[_place(span), entry] = _Digest(subject, entry, expected, span)
        for name, view in subject.model.views.items():
            if not view.size or not view.dtype.is_float:
                continue
            known = name.endswith(".weight") and (
                name in subject.expected or name[:-7] in subject.model.layers
            )
            tally, parts = (
                Tally(
                    name,
                    view,
                    subject.classifier.find_place(name).role,
                    is_layer=known,
                    is_gain=name in subject.gains,
                ),
                view.parts,
            )
            if type(view) is not Stored or (found := make_screens(view.codec, parts)) is None:
                self._decoded.append(tally)
            elif _place(view.main) in self._looks:  # a residual that an earlier shard set shares
                continue
            else:
                for key, part in parts.items():
                    step = part.step or part.dtype.word_nbytes
                    look = _Look(
                        tally,
                        key,
                        found[key],
                        step,
                        part.nbytes // (tally.matrices if part.step else 1),
                    )
                    self._looks[_place(view.spans[key])] = view.spans[key], look
            self._tallies.append((subject, tally))

    def _tasks(self) -> Iterator[Callable[[], None]]:
        looks = dict(self._looks)
        # A digest is one thread's work from end to end, so the longest start first.
        for digest in sorted(self._digests.values(), key=lambda digest: -digest.span.nbytes):
            look = looks.pop(_place(digest.span), (None, None))[1]
            yield functools.partial(self._read, digest.span, 0, digest.span.nbytes, look, digest)
        for span, look in looks.values():
            for start, stop in floats.split_range(
                span.nbytes, _TASK_NBYTES // look.step * look.step
            ):
                yield functools.partial(self._read, span, start, stop, look, None)
        for tally in self._decoded:
            size = tally.view.size // tally.matrices
            for matrix, (start, stop) in itertools.product(
                range(tally.matrices), floats.split_range(size, UNIT)
            ):
                yield functools.partial(
                    self._decode, tally, matrix, matrix * size + start, matrix * size + stop
                )

    def _do(self, task: Callable[[], None]) -> int:
        task()
        return 0

    def _advance(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes

    def _read(
        self, span: Span, start: int, stop: int, look: _Look | None, digest: _Digest | None
    ) -> None:
        step, sha256 = look.step if look else 1, hashlib.sha256()
        buffer = allocate(min(_CHUNK_NBYTES // step * step, stop - start))
        while start < stop:
            if self._crew.stopping:
                return
            matrix, within = divmod(start, look.matrix_nbytes) if look else (0, 0)
            data = buffer[: min(stop - start, look.matrix_nbytes - within if look else stop)]
            if span.nbytes <= _SMALL_NBYTES:
                data.data[:] = span.source.read_bytes(span.offset + start, data.size)
            else:
                span.source.read_within(span, start, data)
            if digest:
                sha256.update(data.data)
            if look:
                look.tally.note(look.part, matrix, look.screen(data), data.size)
            start += data.size
            self._advance(data.size)
        if digest and sha256.hexdigest() != digest.expected:
            self._mismatched.add(digest)

    def _decode(self, tally: Tally, matrix: int, start: int, stop: int) -> None:
        view = tally.view
        nbytes = view.nbytes * stop // view.size - view.nbytes * start // view.size
        try:
            if tally.unchecked is None:
                tally.note(
                    DATA,
                    matrix,
                    floats.find_peak(view.read_values(start, stop, view.dtype), view.dtype),
                    nbytes,
                )
        except (UnsupportedError, ModuleNotFoundError) as error:
            tally.unchecked = getattr(error, "message", str(error))
        self._advance(nbytes)

    def check(self, threads: int, tick: Callable[[int], object]) -> None:
        if not self._subjects:
            return
        with self._subjects[0].findings.guard():  # a file may change while it is read
            self._crew.run(threads, lambda: tick(self._done))
            self._report()

    @property
    def undecodable(self) -> set[str]:
        """The types that `check` has warned of, as their values cannot be had."""
        return {tally.view.codec.name for _, tally in self._tallies if tally.unchecked is not None}

    def _report(self) -> None:
        for subject, entry, _, span in (d for d in self._digests.values() if d in self._mismatched):
            tensor = subject.tensor_of(entry)
            what = "its bytes" if entry == tensor else f"the bytes of its entry {quote(entry)}"
            message = f"{what} do not have the SHA-256 that was recorded when they were written; get the file again"
            subject.findings.found.append(
                Finding("digests-match", "error", span.source.name, tensor, message)
            )
        unchecked: dict[tuple[Subject, str], list[Finding]] = {}
        for subject, tally in self._tallies:
            with subject.findings.guard(tally.view.file, tally.name):
                if tally.unchecked is None:
                    subject.findings.found += tally.findings()
                else:
                    unchecked.setdefault((subject, tally.view.codec.name), []).extend(
                        tally.findings()
                    )
        for (subject, _), found in unchecked.items():
            subject.report(found, 1)
