"""Running numbered tasks on threads. The kernels, hashing and file I/O all release the GIL."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeAlias, TypeVar

from uqff.errors import ArgumentError

T = TypeVar("T")

Progress: TypeAlias = Callable[[int, int], object]
"""Is told the bytes done and the bytes in all, on the thread that started the job."""

_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 2  # after an interrupt, for a task that is stuck on the network


def choose_thread_count(threads: int | None) -> int:
    if threads is None:
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if threads < 1:
        raise ArgumentError(f"threads must be at least 1, not {threads}")
    return threads


class Crew(Generic[T]):
    """Threads that draw from one stream of tasks, so that no queue grows with the job."""

    def __init__(self, tasks: Iterable[T], work: Callable[[T], int]) -> None:
        self.amount = 0  # the sum of what `work` has returned
        self._tasks, self._work = enumerate(tasks), work
        self._lock = threading.Lock()
        self._errors: dict[int, BaseException] = {}
        self._stopping = False
        self._running = 0
        self._afterwards: list[Callable[[], object]] = []

    @property
    def stopping(self) -> bool:
        """Whether the job has failed or was interrupted, so that a long task may as well return."""
        return self._stopping

    def _loop(self, ended: threading.Event) -> None:
        number = 0
        with self._lock:
            self._running += 1
        try:
            while not self._stopping:
                with self._lock:
                    if (drawn := next(self._tasks, None)) is None:
                        return
                    number, task = drawn
                amount = self._work(task)
                with self._lock:
                    self.amount += amount
        except BaseException as error:
            self._errors[number] = error
            self._stopping = True
        finally:
            with self._lock:
                self._running -= 1
                while self._afterwards and not self._running:
                    self._afterwards.pop()()
            ended.set()

    def when_ended(self, action: Callable[[], object]) -> None:
        """After `run`: act once no task is running. That is now, unless an interrupt has left some behind."""
        with self._lock:
            if self._running:
                self._afterwards.append(action)
            else:
                action()

    def run(self, threads: int, tick: Callable[[], object] = lambda: None) -> None:
        """Do all tasks, calling `tick` now and then. Of several failures the earliest task's is raised."""
        # Waiting on events, since an interrupt within `Thread.join` can mark a running thread as ended.
        endings, deadline = [], None
        try:
            for _ in range(threads):
                ended = threading.Event()
                threading.Thread(target=self._loop, args=(ended,), daemon=True).start()
                endings.append(ended)
            for ended in endings:
                while not ended.wait(_TICK_SECONDS):
                    tick()
        except KeyboardInterrupt:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            raise
        finally:
            self._stopping = True
            for ended in endings:
                ended.wait(deadline and max(0, deadline - time.monotonic()))
        if self._errors:
            raise self._errors[min(self._errors)]
