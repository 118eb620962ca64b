"""Tells where the time of one job goes, and how much of it holds the GIL.

`whole_job` runs this as a process of its own, and reads the JSON that it prints. The few C
functions in which a job releases the GIL are timed with the CPU clock of the calling thread.
All other CPU time counts as holding the GIL, that of the timers too, so it is an upper bound.
"""

import argparse
import hashlib
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import uqff
from uqff.quant.kernels import _native

_LEAST_HASHED_WITHOUT_GIL = 2048  # bytes, as the docs of hashlib say


class _Clocks(NamedTuple):
    """A moment, as the seconds that have passed on three clocks."""

    wall: float
    cpu: float
    cpu_with_gil: float


class _Timers:
    """Adds up the CPU time of the calls that release the GIL, by activity."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def wrap(self, activity: str, function: Callable[..., Any]) -> Callable[..., Any]:
        seconds = self._seconds[activity]

        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            seconds.append(time.thread_time() - start)
            return result

        return call

    def add_up(self) -> dict[str, float]:
        return {activity: sum(seconds) for activity, seconds in self._seconds.items()}

    def read_clocks(self) -> _Clocks:
        cpu = time.process_time()
        return _Clocks(time.perf_counter(), cpu, cpu - sum(self.add_up().values()))


def _install(timers: _Timers) -> None:
    """Put the timed functions in the place of the real ones, for the rest of this process."""
    sha256 = hashlib.sha256
    update = timers.wrap("hashing", type(sha256()).update)

    class TimedHash:
        def __init__(self, data: bytes = b"") -> None:
            self._hash = sha256()
            self.update(data)
            self.digest, self.hexdigest = self._hash.digest, self._hash.hexdigest

        def update(self, data: bytes) -> None:
            if len(data) < _LEAST_HASHED_WITHOUT_GIL:
                self._hash.update(data)
            else:
                update(self._hash, data)

    mock.patch.object(hashlib, "sha256", TimedHash).start()
    for module, name, activity in (
        (_native, "encode", "encoding"),
        (os, "preadv", "reading"),
        (os, "pwrite", "writing"),
        (os, "fsync", "syncing"),
    ):
        mock.patch.object(module, name, timers.wrap(activity, getattr(module, name))).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("tiny", type=Path, help="a job on this goes first, and does the imports")
    parser.add_argument("output", type=Path)
    parser.add_argument("type")
    parser.add_argument("threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        uqff.quantize(arguments.tiny, scratch, arguments.type)

    timers = _Timers()
    _install(timers)
    reports: list[_Clocks] = []
    start = timers.read_clocks()
    uqff.quantize(
        arguments.source,
        arguments.output,
        arguments.type,
        threads=arguments.threads,
        progress=lambda *_: reports.append(timers.read_clocks()),
    )
    end = timers.read_clocks()

    # A job reports its progress first when the filling begins, and last when that is over.
    bounds = {
        "planning": (start, reports[0]),
        "filling": (reports[0], reports[-1]),
        "publishing": (reports[-1], end),
    }
    phases = {
        name: {clock: getattr(last, clock) - getattr(first, clock) for clock in _Clocks._fields}
        for name, (first, last) in bounds.items()
    }
    print(json.dumps({"phases": phases, "activities": timers.add_up()}))


if __name__ == "__main__":
    main()
