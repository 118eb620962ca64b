"""What every storage type provides.

A tensor is cut into *blocks* of `block_size` values, and each block is coded on its own. So any range of blocks is a
bounded unit of work, and the bytes never depend on how the work was divided. Block `b` holds the values from
`b * block_size` on in the flattened tensor. Only HQQ differs: it sees the tensor as a matrix of `block_size` rows, and
block `b` is column `b` of that matrix. Such a codec is `interleaved`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from uqff.quant.dtypes import DType
from uqff.storage.buffers import Bytes

Shape: TypeAlias = tuple[int, ...]
Importance: TypeAlias = NDArray[np.float32]

MAIN = "blocks"
"""The name of a quantized type's main payload. It is always the first part."""


class Family(IntEnum):
    """UQFF's layer kinds, by their number in every version."""

    GGML = 0
    UNQUANT = 1
    HQQ = 2
    FP8 = 3
    AFQ = 4
    F8Q8 = 5
    MXFP4 = 6


@dataclass(frozen=True, slots=True)
class Part:
    """One stored array of a tensor. Its bytes form a matrix of `lanes` rows, each with `step` bytes for every block."""

    dtype: DType
    shape: Shape
    step: int  # 0 for a part that belongs to the tensor as a whole; it then comes whole with every range of blocks
    lanes: int = 1

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    def runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Where the blocks `start` to `stop` lie within this part: an offset and a length for each lane."""
        if not self.step:
            return [(0, self.nbytes)]
        lane_nbytes = self.nbytes // self.lanes
        return [
            (lane * lane_nbytes + start * self.step, (stop - start) * self.step)
            for lane in range(self.lanes)
        ]


class Codec(ABC):
    """A storage type with all its parameters. Implementations are frozen dataclasses, equal when they code alike."""

    interleaved = False
    needs_peak = False  # whether `encode` must know the largest magnitude of the whole tensor
    takes_importance = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The type's name as the engine spells it: "q4k", "afq4"."""

    @property
    @abstractmethod
    def family(self) -> Family: ...

    @property
    @abstractmethod
    def block_size(self) -> int: ...

    @property
    @abstractmethod
    def max_relative_error(self) -> float:
        """The largest relative RMSE that storing weights in this type explains."""

    def can_move_rows(self, width: int) -> bool:
        """Tell whether rows of `width` values can be picked or reordered without decoding."""
        return not self.interleaved and width % self.block_size == 0

    @abstractmethod
    def find_misfit(self, shape: Shape) -> str | None:
        """Why the format cannot hold this shape, such as "its row length 576 is no multiple of 256"; else None."""

    @abstractmethod
    def parts(self, shape: Shape) -> dict[str, Part]:
        """The arrays that store a tensor of this logical shape, with the dtypes and shapes that UQFF gives them."""

    @abstractmethod
    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        """Fill `out` with the values of whole blocks, as F32, F16 or BF16.

        Each part holds its `runs` for those blocks, joined. An interleaved codec gives `block_size` rows of values.
        """

    @abstractmethod
    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        """The inverse of `decode`, for F32, F16 or BF16 values. Raises `InvalidError` on what the type cannot hold.

        Value `i` has the weight `importance[i % len(importance)]`, whose length is a multiple of `block_size`.
        """
