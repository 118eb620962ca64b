"""The dense types of a listing as numpy arrays, for the adapters in this folder."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_SPECIAL_DTYPES = {
    "bool": np.bool,
    "bf16": ml_dtypes.bfloat16,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e8m0": ml_dtypes.float8_e8m0fnu,
    "f8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


def get_dtype(type: str) -> Any:
    """Return numpy's dtype for a type such as "bf16" or "i32"."""
    if type in _SPECIAL_DTYPES:
        return _SPECIAL_DTYPES[type]
    letter, bits = type[0], int(type[1:])
    return np.dtype(f"<{letter}{bits // 8}")


def read_array(type: str, data: bytes) -> NDArray[Any]:
    """Return the elements that these bytes hold, as a flat array."""
    return np.frombuffer(data, get_dtype(type))
