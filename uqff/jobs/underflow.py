"""Finds the matrices whose values are too small for their type, such as those of a dead expert.

Most types keep a block's scale in float16, which has nothing between 0 and 6e-8. So weights near
1e-6 become zeros. One sample of each matrix tells whether its values are that small. Only then is
the matrix read whole, and the loss measured.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from uqff.core.recode import recode
from uqff.core.view import UNIT, ArrayView, View
from uqff.errors import quote
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, F32
from uqff.quant.floats import F64
from uqff.quant.ggml_only import GgmlOnly
from uqff.sources.samples import Matrix, Sampler, is_remote, list_matrices
from uqff.storage.buffers import Array

_SMALL = 2.0**-9  # No type loses values above this for their size alone.
_WIPING_ERROR = 0.25  # A smaller relative error is not worth a warning, whatever its cause.
_ROW_LENGTH = 256  # Every type can hold rows of this length.
_FULL_RANGE_DTYPES = (BF16, F32, F64)


class Encoding(NamedTuple):
    """A tensor as the source has it, with the type that it gets."""

    name: str
    view: View
    codec: Codec


def describe_wiped(encodings: Iterable[Encoding], sampler: Sampler) -> Iterator[str]:
    """Yield one message for each type that wipes out some of the matrices that it is given."""
    matrices = {
        # Of a remote stack, only those are looked at that the fingerprint needs anyway.
        encoding: list_matrices(encoding.view, few=is_remote(encoding.view))
        for encoding in encodings
        if _may_underflow(encoding.view, encoding.codec)
    }
    samples = sampler.read(matrix for group in matrices.values() for matrix in group)
    places_by_type = defaultdict(list)
    for (name, view, codec), group in matrices.items():
        for matrix in group:
            if not 0 < _find_peak(np.frombuffer(samples[matrix], "<f4")) < _SMALL:
                continue
            if measure_underflow(matrix, codec) > max(_WIPING_ERROR, codec.max_relative_error):
                number = matrix.start // (matrix.stop - matrix.start)
                item = f"matrix {number} of " if len(view.shape) == 3 else ""
                places_by_type[codec.name].append(item + quote(name))
    for type_name, (first, *others) in places_by_type.items():
        more = f" and {len(others):,} more" if others else ""
        yield (
            f"the weights of {first}{more} are too small for {type_name}, which wipes them to "
            "zeros; if they matter, keep them in bf16"
        )


def measure_underflow(matrix: Matrix, codec: Codec) -> float:
    """Return the relative RMSE of storing a matrix in a type if all its values are small, or 0."""
    if not _may_underflow(matrix.view, codec):
        return 0.0
    lost = total = 0.0
    for start in range(matrix.start, matrix.stop, UNIT):
        values = matrix.view.read_values(start, min(start + UNIT, matrix.stop), F32).view("<f4")
        if not _find_peak(values) < _SMALL:
            return 0.0
        rows = np.pad(values, (0, -values.size % _ROW_LENGTH)).reshape(-1, _ROW_LENGTH)
        stored = recode(ArrayView(rows), codec).read_values(0, values.size, F32).view("<f4")
        lost += float(np.square(stored - values, dtype=np.float64).sum())
        total += float(np.square(values, dtype=np.float64).sum())
    return math.sqrt(lost / total) if total else 0.0


def _may_underflow(view: View, codec: Codec) -> bool:
    has_full_range = isinstance(codec, Dense) and codec.dtype in _FULL_RANGE_DTYPES
    is_recoded = codec.name != view.codec.name and view.dtype.is_float
    is_matrix = len(view.shape) > 1 and view.size > 0
    # Types that only llama.cpp writes cannot be tried out.
    return is_recoded and is_matrix and not has_full_range and not isinstance(codec, GgmlOnly)


def _find_peak(values: Array) -> float:
    return float(np.abs(values).max())
