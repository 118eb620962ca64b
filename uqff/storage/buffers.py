"""The array types in which bytes travel through the package, and aligned memory for them."""

import ctypes
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

Bytes: TypeAlias = NDArray[np.uint8]
"""Flat, contiguous bytes as files hold them: little-endian on every host, at any alignment."""

ALIGNMENT = 64
"""The size of a cache line, and of the widest vector that any kernel or framework loads."""


def allocate(nbytes: int) -> Bytes:
    """Return uninitialized, writable memory that starts on a multiple of `ALIGNMENT`."""
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    # numpy's own `memory.ctypes.data` takes longer than all the rest of this function.
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    start = -address % ALIGNMENT
    return memory[start : start + nbytes]


def aligned_copy(data: Bytes) -> Bytes:
    """Copy bytes into new memory that starts on a multiple of `ALIGNMENT`."""
    copy = allocate(data.size)
    copy[:] = data
    return copy


def as_bytes(buffer: Any) -> Bytes:
    """View any contiguous bytes-like object as an array, without copying it."""
    return np.frombuffer(buffer, np.uint8)


def padded(nbytes: int, alignment: int) -> int:
    """Round a size up to a multiple of `alignment`."""
    return nbytes + (-nbytes % alignment)
