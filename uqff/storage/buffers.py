"""Byte buffers and their alignment."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

Bytes: TypeAlias = NDArray[np.uint8]
"""Flat, contiguous bytes in the order that files hold them: little-endian on every host, at any alignment."""

ALIGNMENT = 64
"""A cache line, and the widest vector that any kernel or framework loads."""


def allocate(nbytes: int) -> Bytes:
    """Return uninitialized, writable memory that starts on a multiple of `ALIGNMENT`."""
    spare = np.empty(nbytes + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:nbytes]


def aligned_copy(data: Bytes) -> Bytes:
    copy = allocate(data.size)
    copy[:] = data
    return copy


def as_bytes(buffer: Any) -> Bytes:
    """View any contiguous bytes-like object without copying it."""
    return np.frombuffer(buffer, np.uint8)


def padded(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment
