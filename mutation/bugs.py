"""Bugs that Python does not have by itself, as functions that a mutant can wrap a value in."""

from typing import Any

import numpy as np

_LEAST_NORMALS = {
    "F4": 1.0,
    "F6_E2M3": 1.0,
    "F6_E3M2": 2.0**-2,
    "F8_E4M3": 2.0**-6,
    "F8_E5M2": 2.0**-14,
    "F16": 2.0**-14,
    "BF16": 2.0**-126,
    "F32": 2.0**-126,
    "F64": 2.0**-1022,
}


def keep_low_bytes(number: int, nbytes: int) -> int:
    """Take an integer from too few of its bytes."""
    return number % (1 << (8 * nbytes))


def make_signed(number: int, nbytes: int) -> int:
    """Take an unsigned integer for a signed one."""
    return int.from_bytes(number.to_bytes(nbytes, "little"), "little", signed=True)


def swap_bytes(number: int, nbytes: int) -> int:
    """Take an integer for one of the other byte order."""
    return int.from_bytes(number.to_bytes(nbytes, "little"), "big")


def flush_subnormals(numbers: Any, dtype: str) -> Any:
    """Turn into zero what is subnormal in this dtype, as a hasty conversion of floats does."""
    if dtype not in _LEAST_NORMALS:
        return numbers
    return np.where(np.abs(numbers) < _LEAST_NORMALS[dtype], numbers * 0, numbers)
