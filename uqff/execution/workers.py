"""Runs a stream of tasks on several threads.

Threads are enough to use every core, because the kernels, hashing and file I/O release the GIL.
The thread that starts the work does none of it, and stays free to report progress and to react
to Ctrl-C.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from uqff.errors import ArgumentError
from uqff.storage.process import fit_thread_count, start_thread

T = TypeVar("T")

Progress: TypeAlias = Callable[[int, int], object]
"""A callback that is told the bytes done and the bytes in all, on the thread that began the job."""

_MAX_THREADS = 256  # On a machine with more cores, it is one for each.
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 2  # How long an interrupt waits for a task, which may be stuck on the network.


def choose_thread_count(threads: int | None) -> int:
    """Check a caller's thread count, or for None take one for each core that we may use.

    A count that could do no good, or for which there is no address space, is lowered.
    """
    if threads is not None and threads < 1:
        raise ArgumentError(f"threads must be at least 1, not {threads}")
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return fit_thread_count(min(threads or cores, max(cores, _MAX_THREADS)))


class Crew(Generic[T]):
    """Threads that each take the next task when they are free, so no queue grows with the job.

    Args:
        tasks: The tasks, which are drawn lazily and by one thread at a time.
        work: Does one task, and returns how much work that was, usually in bytes.

    Attributes:
        amount: The sum of what `work` has returned so far.
    """

    def __init__(self, tasks: Iterable[T], work: Callable[[T], int]) -> None:
        self.amount = 0
        self._numbered_tasks = enumerate(tasks)
        self._work = work
        self._lock = threading.Lock()
        self._errors: dict[int, BaseException] = {}  # By the number of the task that failed.
        self._stopping = False
        self._running_count = 0
        self._final_actions: list[Callable[[], object]] = []

    @property
    def stopping(self) -> bool:
        """Whether the job has failed or was interrupted, so that a long task may as well return."""
        return self._stopping

    def run(self, threads: int, tick: Callable[[], object] = lambda: None) -> None:
        """Do all tasks, and call `tick` on this thread about ten times a second meanwhile.

        A failure stops the crew. If several tasks fail, the error of the earliest is raised.
        If the system grants fewer threads, those do the work, and if it grants none, this one does.
        """
        # Each thread sets an event as it ends. `Thread.join` will not do, because an interrupt
        # within it can mark a running thread as ended.
        endings = []
        deadline = None
        try:
            for _ in range(threads):
                ended = threading.Event()
                if not start_thread(partial(self._run_thread, ended)):
                    break
                endings.append(ended)
                if endings[0].is_set():  # No task is left for another thread.
                    break
            if threads and not endings:
                self._run_thread(threading.Event())
            for ended in endings:
                while not ended.wait(_TICK_SECONDS):
                    tick()
        except KeyboardInterrupt:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            raise
        finally:
            self._stopping = True
            for ended in endings:
                timeout = None if deadline is None else max(0, deadline - time.monotonic())
                ended.wait(timeout)
        if self._errors:
            raise self._errors[min(self._errors)]

    def call_when_ended(self, action: Callable[[], object]) -> None:
        """Call `action` as soon as no task is running. Use this after `run`.

        That is at once, unless an interrupt has left some tasks behind.
        """
        with self._lock:
            if self._running_count:
                self._final_actions.append(action)
            else:
                action()

    def _run_thread(self, ended: threading.Event) -> None:
        number = 0
        with self._lock:
            self._running_count += 1
        try:
            while not self._stopping:
                with self._lock:
                    drawn = next(self._numbered_tasks, None)
                if drawn is None:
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
                self._running_count -= 1
                while self._final_actions and not self._running_count:
                    self._final_actions.pop()()
            ended.set()
