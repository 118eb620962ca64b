"""The contract that every storage type fulfils, whether it is quantized or dense.

1. A codec cuts a tensor into *blocks* of `block_size` values, and codes each block on its own. Any
   range of blocks is therefore a bounded amount of work, and the bytes never depend on how the
   work was divided.
2. Block `b` holds the values from `b * block_size` on in the flattened tensor. The one exception
   is an `InterleavedCodec`.
3. The coded tensor is stored as one or more arrays, its *parts*: for example, one of codes and one
   of scales. A `Part` tells which of its bytes belong to a range of blocks.
4. A codec states its own properties. They are abstract, so that a new type cannot inherit a value
   that is wrong for it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from uqff.quant.dtypes import DType
from uqff.storage.buffers import Bytes

Shape: TypeAlias = tuple[int, ...]

Importance: TypeAlias = NDArray[np.float32]
"""A weight for each column of a matrix, which says how much an error in that column matters."""

MAIN = "blocks"
"""The name of a quantized type's main payload. It is always the first part."""

COARSEST_ERROR = 0.9
"""The `max_relative_error` of types with 2 bits or fewer, and of types that we cannot encode."""


class PeakExceededError(ValueError):
    """An encoder was given values above what it was told is their tensor's largest magnitude."""


class Family(IntEnum):
    """The kinds of layer that UQFF has. Their numbers are the same in every version."""

    GGML = 0
    UNQUANT = 1
    HQQ = 2
    FP8 = 3
    AFQ = 4
    F8Q8 = 5
    MXFP4 = 6


@dataclass(frozen=True, slots=True)
class Part:
    """One stored array of a tensor.

    Attributes:
        dtype: The element type of the array.
        shape: The shape of the array, as UQFF stores it.
        step: How many bytes each block has in each lane. It is 0 for a part that belongs to the
            tensor as a whole, and such a part comes whole with every range of blocks.
        lanes: Into how many equal stretches the bytes fall. Each stretch holds `step` bytes of
            every block. Only an interleaved codec has more than one.
    """

    dtype: DType
    shape: Shape
    step: int
    lanes: int = 1

    @property
    def nbytes(self) -> int:
        """The size of the whole array."""
        return self.dtype.nbytes(math.prod(self.shape))

    def locate_blocks(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return where the blocks `start` to `stop` lie: an offset and a length for each lane."""
        if not self.step:
            return [(0, self.nbytes)]
        lane_nbytes = self.nbytes // self.lanes
        offset, nbytes = start * self.step, (stop - start) * self.step
        return [(lane * lane_nbytes + offset, nbytes) for lane in range(self.lanes)]


class ScaleLayout(NamedTuple):
    """Where a type keeps its scales, so that they can be checked without decoding.

    Unless a field here says otherwise, a part of a float dtype holds scales or values, and any
    other part holds integer codes.

    Attributes:
        in_blocks: The byte offset and the dtype of each float that lies within a block of the
            main part.
        exponent_part: The name of a part whose bytes are the exponent fields of float32 scales.
        magnitude_mask: The bits of a byte of codes that are not signs.
    """

    in_blocks: tuple[tuple[int, DType], ...] = ()
    exponent_part: str | None = None
    magnitude_mask: int = 0xFF


class Codec(ABC):
    """A storage type with all its parameters.

    Implementations are frozen dataclasses, and two codecs are equal when they code alike.

    Attributes:
        interleaved: Whether this is an `InterleavedCodec`.
        needs_peak: Whether `encode` must be told the largest magnitude of the whole tensor.
        takes_importance: Whether `encode` makes use of importance weights.
    """

    interleaved = False
    needs_peak = False
    takes_importance = False

    @property
    @abstractmethod
    def name(self) -> str:
        """The type's name as mistral.rs spells it, such as "q4k" or "afq4"."""

    @property
    @abstractmethod
    def family(self) -> Family:
        """The kind of UQFF layer that the type belongs to."""

    @property
    @abstractmethod
    def block_size(self) -> int:
        """How many values a block holds."""

    @property
    @abstractmethod
    def max_relative_error(self) -> float:
        """The largest relative RMSE that storing weights in this type explains.

        For a quantized type it is about twice what the quantizer of mistral.rs gives on
        heavy-tailed weights. For comparison, two unrelated sets of weights differ by 1.4.
        """

    @property
    @abstractmethod
    def vital_parts(self) -> tuple[str, ...]:
        """The parts that cannot be all zero in a real matrix. Offsets and zero points can."""

    @property
    @abstractmethod
    def scale_layout(self) -> ScaleLayout | None:
        """Where the scales lie, or None if only decoding can show whether they are sound."""

    def can_move_rows(self, width: int) -> bool:
        """Tell whether rows of `width` values can be picked or reordered without decoding."""
        return not self.interleaved and width % self.block_size == 0

    def with_groups(self, group_size: int, scale_dtype: DType) -> "Codec":
        """Return this type with another group size and scale dtype, if it lets them be chosen."""
        return self

    @abstractmethod
    def find_misfit(self, shape: Shape) -> str | None:
        """Return why the type cannot hold this shape, or None if it can.

        The reason is a clause such as "its row length 576 is no multiple of 256".
        """

    @abstractmethod
    def parts(self, shape: Shape) -> dict[str, Part]:
        """Return, by name, the arrays that store a tensor of this logical shape."""

    @abstractmethod
    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        """Decode a range of whole blocks.

        Args:
            parts: For each part, the bytes that `Part.locate_blocks` names, joined.
            out: The buffer to fill. An interleaved codec writes `block_size` rows of values.
            dtype: The type of the values to write: F32, F16 or BF16.

        Raises:
            UnsupportedError: The type, or this variety of it, cannot be decoded.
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
        """Encode a range of whole blocks. This is the inverse of `decode`.

        Args:
            data: The values.
            dtype: Their type: F32, F16 or BF16.
            importance: Weights that repeat, so that value `i` has the weight
                `importance[i % len(importance)]`. Their number is a multiple of `block_size`.
            peak: The largest magnitude of the whole tensor, for a codec that `needs_peak`.

        Returns:
            The bytes of each part for these blocks.

        Raises:
            InvalidError: A value is not finite, or is too large for the type.
        """


class InterleavedCodec(Codec):
    """A codec that sees the tensor as a matrix of `block_size` rows, whose columns are the blocks.

    Neighbouring values then lie in different blocks. So that reading a few of them does not mean
    decoding everything, such a codec can also decode one row of that matrix on its own.
    """

    interleaved = True

    @abstractmethod
    def find_lane(self, row: int) -> int:
        """Return the lane of the main part that holds this row of the matrix."""

    @abstractmethod
    def decode_row(self, row: int, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        """Decode one row of some blocks. The main part holds only the lane `find_lane(row)`."""


def unravel(position: int, shape: Shape) -> tuple[int, ...]:
    """Return the index of the element at a position of the flattened tensor."""
    index = []
    for length in reversed(shape):
        position, remainder = divmod(position, length)
        index.append(remainder)
    return tuple(reversed(index))


def find_row_misfit(shape: Shape, block_size: int) -> str | None:
    """Return why the rows of this shape cannot be cut into whole blocks, or None if they can."""
    if not shape:
        return "it has no rows"
    if shape[-1] % block_size:
        return f"its row length {shape[-1]} is no multiple of {block_size}"
    return None
