"""Seeded weights that exist only while they are read, and are the same on every machine."""

import functools
import hashlib
from statistics import NormalDist

import numpy as np

from uqff.core.view import View
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import F32, DType, to_bytes
from uqff.storage.buffers import Array, Bytes

_LEVELS = 1 << 16
_PER_WORD = 4  # 16-bit draws in one word of the generator
_GRID = 4096  # quantiles are rounded to this many steps a unit, which hides the last digits of the C library's `log`


@functools.cache
def _quantiles() -> Array:
    normal = NormalDist()
    upper = np.array(
        [round(normal.inv_cdf((at + 0.5) / _LEVELS) * _GRID) for at in range(_LEVELS // 2, _LEVELS)]
    )
    quantiles: Array = np.concatenate([-upper[::-1], upper]) / _GRID
    return quantiles


@functools.lru_cache(maxsize=64)
def _levels(mean: float, deviation: float, dtype: DType) -> Array:
    values = to_bytes((_quantiles() * deviation + mean).astype(np.float32))
    return convert(values, F32, dtype).view(f"u{dtype.word_nbytes}")


class Noise(View):
    """Normally distributed values, each a function of the seed, the tensor's name and its position.

    numpy promises that PCG64's raw words never change. It makes no such promise for its distributions.
    """

    __slots__ = ("deviation", "key", "mean")

    def __init__(
        self, name: str, shape: Shape, dtype: DType, seed: int, mean: float, deviation: float
    ) -> None:
        super().__init__(shape, Dense(dtype), None, name)
        self.key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest())
        self.mean, self.deviation = mean, deviation

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        first, skipped = divmod(start, _PER_WORD)
        words = np.random.PCG64(self.key).advance(first).random_raw(-(-stop // _PER_WORD) - first)
        draws = words.astype("<u8", copy=False).view("<u2")[skipped : skipped + stop - start]
        return {DATA: _levels(self.mean, self.deviation, self.dtype).take(draws).view(np.uint8)}
