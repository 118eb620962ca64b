"""Seeded weights that exist only while they are read, and are the same on every machine.

numpy promises that the raw words of PCG64 never change. It makes no such promise for its
distributions. So each value is a 16-bit draw from those words, which picks one of 65,536 quantiles
of the normal distribution.
"""

import functools
import hashlib
from statistics import NormalDist

import numpy as np

from uqff.core.view import View
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import F32, DType, to_bytes
from uqff.quant.floats import divide_up
from uqff.storage.buffers import Array, Bytes

_QUANTILE_COUNT = 1 << 16
_DRAWS_PER_WORD = 4
# Rounding the quantiles to this many steps for each unit hides the last digits of the C library's
# `log`, which differ between machines.
_STEPS_PER_UNIT = 4096


class Noise(View):
    """Normally distributed values, each a function of the seed, the tensor's name and its position.

    Args:
        name: The tensor's name.
        shape: The tensor's shape.
        dtype: The float type of the values.
        seed: Selects the values, together with the name.
        mean: The mean of the distribution.
        deviation: Its standard deviation.
    """

    __slots__ = ("deviation", "key", "mean")

    def __init__(
        self, name: str, shape: Shape, dtype: DType, seed: int, mean: float, deviation: float
    ) -> None:
        super().__init__(shape, Dense(dtype), None, name)
        self.key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest())
        self.mean = mean
        self.deviation = deviation

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        first_word, skipped_draws = divmod(start, _DRAWS_PER_WORD)
        word_count = divide_up(stop, _DRAWS_PER_WORD) - first_word
        words = np.random.PCG64(self.key).advance(first_word).random_raw(word_count)
        draws = words.astype("<u8", copy=False).view("<u2")
        wanted_draws = draws[skipped_draws : skipped_draws + stop - start]
        table = _tabulate_values(self.mean, self.deviation, self.dtype)
        return {DATA: table.take(wanted_draws).view(np.uint8)}


@functools.lru_cache(maxsize=64)
def _tabulate_values(mean: float, deviation: float, dtype: DType) -> Array:
    """Return for each possible draw the bits of its value in `dtype`."""
    values = (_compute_quantiles() * deviation + mean).astype(np.float32)
    return convert(to_bytes(values), F32, dtype).view(f"u{dtype.word_nbytes}")


@functools.cache
def _compute_quantiles() -> Array:
    """Return evenly spaced quantiles of the standard normal distribution, in rising order."""
    normal = NormalDist()
    upper_ranks = range(_QUANTILE_COUNT // 2, _QUANTILE_COUNT)
    probabilities = [(rank + 0.5) / _QUANTILE_COUNT for rank in upper_ranks]
    upper_steps = np.array(
        [round(normal.inv_cdf(probability) * _STEPS_PER_UNIT) for probability in probabilities]
    )
    # The lower half mirrors the upper one.
    quantiles: Array = np.concatenate([-upper_steps[::-1], upper_steps]) / _STEPS_PER_UNIT
    return quantiles
