"""The one pass that `verify` makes over the payloads, on all cores.

Each chunk is hashed and screened while it is still in the processor's cache.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from uqff.core.view import UNIT
from uqff.errors import Finding, InvalidError, UnsupportedError, quote
from uqff.execution.workers import Crew
from uqff.jobs.verify.payload_plan import Digest, PayloadPlan, Screening, identify_span
from uqff.jobs.verify.subject import Subject
from uqff.jobs.verify.values import Tally
from uqff.quant import floats
from uqff.quant.dense import DATA
from uqff.storage.buffers import Bytes, allocate
from uqff.storage.source import Span

_CHUNK_NBYTES = 1 << 21
_TASK_NBYTES = 1 << 25  # Threads share a payload without a digest in pieces of this size.
_SMALL_NBYTES = 16  # Opening has already fetched the entries that are this small.


def check_payloads(plan: PayloadPlan, threads: int, tick: Callable[[int], object]) -> None:
    """Carry out a plan, and report wrong digests and wrong values to its subjects.

    Args:
        plan: What to hash, screen and decode.
        threads: How many threads to use.
        tick: Is called now and then with the bytes done.
    """
    if not plan.subjects:
        return
    with plan.subjects[0].findings.guard():  # A file may change while it is read.
        mismatched = _Pass(plan).run(threads, tick)
        for digest in plan.digests.values():
            if digest in mismatched:
                _report_mismatch(digest)
        _report_tallies(plan)


class _Pass:
    """The tasks of a plan, and the state that the threads which do them share."""

    def __init__(self, plan: PayloadPlan) -> None:
        self._plan = plan
        self._mismatched: set[Digest] = set()
        self._done_nbytes = 0
        self._lock = threading.Lock()
        self._crew = Crew(self._list_tasks(), _run_task)

    def run(self, threads: int, tick: Callable[[int], object]) -> set[Digest]:
        """Fill in the plan's tallies, and return the digests that do not match."""
        self._crew.run(threads, lambda: tick(self._done_nbytes))
        return self._mismatched

    def _list_tasks(self) -> Iterator[Callable[[], None]]:
        screenings = dict(self._plan.screenings)
        # A digest is one thread's work from end to end, so the longest start first.
        for digest in sorted(self._plan.digests.values(), key=lambda digest: -digest.span.nbytes):
            span = digest.span
            screening = screenings.pop(identify_span(span), None)
            yield partial(self._scan, span, 0, span.nbytes, screening, digest)

        for screening in screenings.values():
            task_nbytes = _round_down(_TASK_NBYTES, screening.step_nbytes)
            for start, stop in floats.split_range(screening.span.nbytes, task_nbytes):
                yield partial(self._scan, screening.span, start, stop, screening, None)

        for tally in self._plan.decoded:
            matrix_size = tally.view.size // tally.matrix_count
            for matrix in range(tally.matrix_count):
                offset = matrix * matrix_size
                for start, stop in floats.split_range(matrix_size, UNIT):
                    yield partial(self._decode, tally, matrix, offset + start, offset + stop)

    def _scan(
        self, span: Span, start: int, stop: int, screening: Screening | None, digest: Digest | None
    ) -> None:
        """Read a range of a span's bytes in chunks, to screen them, to hash them, or both."""
        step_nbytes = screening.step_nbytes if screening else 1
        matrix_nbytes = screening.matrix_nbytes if screening else span.nbytes
        buffer = allocate(min(_round_down(_CHUNK_NBYTES, step_nbytes), stop - start))
        sha256 = hashlib.sha256()
        while start < stop:
            if self._crew.stopping:
                return
            matrix = start // matrix_nbytes
            matrix_stop = (matrix + 1) * matrix_nbytes
            chunk = buffer[: min(stop, matrix_stop) - start]
            _read_chunk(span, start, chunk)
            if digest:
                sha256.update(chunk.data)
            if screening:
                screening.tally.note(screening.part, matrix, screening.screen(chunk), chunk.size)
            start += chunk.size
            self._advance(chunk.size)
        if digest and sha256.hexdigest() != digest.expected:
            self._mismatched.add(digest)

    def _decode(self, tally: Tally, matrix: int, start: int, stop: int) -> None:
        """Decode a range of the values of a tensor that has no screen, and note their peak."""
        view = tally.view
        # The shares are rounded so that those of all ranges add up to the tensor's bytes.
        nbytes = view.nbytes * stop // view.size - view.nbytes * start // view.size
        if tally.unchecked_cause is None:
            try:
                values = view.read_values(start, stop, view.dtype)
                tally.note(DATA, matrix, floats.find_peak(values, view.dtype), nbytes)
            except UnsupportedError as error:
                tally.unchecked_cause = error.message
            except ModuleNotFoundError as error:
                tally.unchecked_cause = str(error)
            except InvalidError as error:
                if error.rule != "source-scales":
                    raise
                tally.error = error
        self._advance(nbytes)

    def _advance(self, nbytes: int) -> None:
        with self._lock:
            self._done_nbytes += nbytes


def _run_task(task: Callable[[], None]) -> int:
    task()
    return 0  # Tasks count their own bytes, so that progress shows during a long one.


def _round_down(nbytes: int, step_nbytes: int) -> int:
    return nbytes // step_nbytes * step_nbytes


def _read_chunk(span: Span, start: int, chunk: Bytes) -> None:
    if span.nbytes <= _SMALL_NBYTES:
        chunk.data[:] = span.source.read_bytes(span.offset + start, chunk.size)
    else:
        span.source.read_within(span, start, chunk)


def _report_mismatch(digest: Digest) -> None:
    subject, entry = digest.subject, digest.entry
    tensor = subject.find_tensor(entry)
    what = "its bytes" if entry == tensor else f"the bytes of its entry {quote(entry)}"
    message = (
        f"{what} do not have the SHA-256 that was recorded when they were written; "
        "get the file again"
    )
    file, offset = digest.span.source.name, digest.span.offset
    subject.findings.found.append(Finding("digests-match", "error", file, tensor, message, offset))


def _report_tallies(plan: PayloadPlan) -> None:
    """Report each tally's findings. Tensors that could not be decoded get one for each type."""
    unchecked: dict[tuple[Subject, str], list[Finding]] = defaultdict(list)
    for subject, tally in plan.tallies:
        with subject.findings.guard(tally.view.file, tally.name):
            if tally.unchecked_cause is None:
                subject.findings.found += tally.list_findings()
            else:
                unchecked[subject, tally.view.codec.name] += tally.list_findings()
    for (subject, _), findings in unchecked.items():
        subject.report(findings, limit=1)
