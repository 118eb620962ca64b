"""Keeps us within the limits that the system sets this process, and sound across a fork.

A forked child has its parent's memory and descriptors, but only the thread that forked. So a lock
may be held for ever, a request that was under way never ends, and a connection is the parent's too.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# A thread takes address space for its stack, its arena in glibc's malloc, and the data that it
# works on. The rest of this share is left to the other parts of the process.
_ADDRESS_SPACE_PER_THREAD = 256 << 20

_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def call_after_fork(owner: T, repair: Callable[[T], object]) -> None:
    """Have `repair(owner)` called in the child of every fork, for as long as `owner` lives."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair_all)


def _find_limit(name: str) -> int:
    """Return the soft limit of a resource, or a huge number if there is none."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, _ = resource.getrlimit(getattr(resource, name))
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def is_spare_descriptor(fd: int) -> bool:
    """Tell whether a new descriptor may be kept, which it may while half of them are still free.

    The system hands out the lowest free number, so that number tells how many are in use.
    """
    return fd < _find_limit("RLIMIT_NOFILE") // 2


def can_spare_copy(fd: int) -> bool:
    """Tell whether a second descriptor for a file may be kept, as a mapping of it keeps one."""
    copy = os.dup(fd)
    os.close(copy)
    return is_spare_descriptor(copy)


def fit_thread_count(threads: int) -> int:
    """Lower a number of threads to what a limit on the address space (`ulimit -v`) can hold."""
    return max(1, min(threads, _find_limit("RLIMIT_AS") // _ADDRESS_SPACE_PER_THREAD))


def start_thread(work: Callable[[], object]) -> bool:
    """Run `work` on a new daemon thread. Return False if the system grants no further thread."""
    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:
        return False
    return True
