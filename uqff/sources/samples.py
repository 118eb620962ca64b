"""Small samples of tensors, from which a job learns about its source without a second pass.

The sample of a matrix is the first values of its middle row, as float32. A stack of matrices has
one for each matrix, and any other tensor counts as a single matrix.
"""

from collections.abc import Iterable
from typing import NamedTuple

from uqff.core.view import View
from uqff.quant.dtypes import F32

# These two define the fingerprints that files hold, so they must never change.
_SAMPLE_SIZE = 64
_MOST_OF_A_STACK = 16

_REMOTE_THREADS = 16


class Matrix(NamedTuple):
    """One matrix of a tensor, as a range of the tensor's flattened values."""

    view: View
    start: int
    stop: int


def list_matrices(view: View, *, few: bool = False) -> list[Matrix]:
    """List a tensor's matrices. With `few`, take at most 16 of a stack, evenly spaced."""
    count = view.shape[0] if len(view.shape) == 3 else 1
    size = view.size // count
    taken = min(count, _MOST_OF_A_STACK) if few else count
    numbers = (step * count // taken for step in range(taken))
    return [Matrix(view, number * size, (number + 1) * size) for number in numbers]


def is_remote(view: View) -> bool:
    """Tell whether reading a tensor may go over a network."""
    return any(span.source.is_remote for span in view.payloads())


class Sampler:
    """Reads samples, and keeps them, so that each is read once in a job."""

    def __init__(self) -> None:
        self._samples: dict[Matrix, bytes] = {}

    def read(self, matrices: Iterable[Matrix]) -> dict[Matrix, bytes]:
        """Return the sample of each matrix, as little-endian float32."""
        wanted = list(dict.fromkeys(matrices))
        missing = [matrix for matrix in wanted if matrix not in self._samples]
        if any(map(is_remote, {matrix.view for matrix in missing})):
            samples = _read_side_by_side(missing)
        else:
            samples = list(map(_read_sample, missing))
        self._samples.update(zip(missing, samples, strict=True))
        return {matrix: self._samples[matrix] for matrix in wanted}


def _read_sample(matrix: Matrix) -> bytes:
    view, start, stop = matrix
    width = view.shape[-1] if view.shape else 1
    first = start + (stop - start) // width // 2 * width
    with view.locate_errors():
        return view.read_values(first, first + min(width, _SAMPLE_SIZE), F32).tobytes()


def _read_side_by_side(matrices: list[Matrix]) -> list[bytes]:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_REMOTE_THREADS)
    try:
        return list(pool.map(_read_sample, matrices))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the network.
