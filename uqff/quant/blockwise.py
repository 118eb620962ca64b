"""What the codecs share: checking sizes, refusing values, and cutting the work into pieces that fit the cache."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from uqff.errors import InvalidError
from uqff.quant import floats
from uqff.quant.codec import Codec, Importance, Part, Shape
from uqff.quant.dtypes import DType
from uqff.storage.buffers import Array, Bytes, allocate


def require_finite(peak: float) -> None:
    if not np.isfinite(peak):
        found = "NaN" if np.isnan(peak) else "infinity"
        raise InvalidError("values-finite", f"holds {found}, and only finite values can be quantized")


class ScaleOverflowError(Exception):
    """Raised by a numpy encoder, which does not know the values' place; `Blockwise.encode` words the refusal."""


def storable(scales: Array, dtype: DType) -> Array:
    """Round scales to the type that stores them, and refuse those that it cannot hold."""
    stored = floats.rounded(scales, dtype)
    if not np.isfinite(stored).all():
        raise ScaleOverflowError
    return stored


class Blockwise(Codec):
    """A codec given by two functions on a few blocks: `_decode` and `_encode`."""

    @abstractmethod
    def _decode(self, *parts: Array) -> Array:
        """Float32 values, a row for each block, from the bytes of each part, a row for each block."""

    @abstractmethod
    def _encode(self, x: Array, importance: Array | None) -> tuple[Array, ...]:
        """The inverse of `_decode`. `importance` has the shape of `x`."""

    def misfit(self, shape: Shape) -> str | None:
        if not shape:
            return "it has no rows"
        return (
            f"its row length {shape[-1]} is no multiple of {self.block_size}" if shape[-1] % self.block_size else None
        )

    def _layout(self, blocks: int) -> dict[str, Part]:
        return self.parts((blocks, self.block_size))

    def _blocks(self, data: Bytes, dtype: DType) -> int:
        blocks, rest = divmod(floats.count_of(data, dtype), self.block_size)
        if rest:
            raise ValueError(f"{self.name} codes whole blocks of {self.block_size} values; {rest} are left over")
        return blocks

    def _checked(self, parts: Mapping[str, Bytes], blocks: int) -> list[Bytes]:
        layout = self._layout(blocks)
        for name, part in layout.items():
            if parts[name].size != part.nbytes:
                raise ValueError(
                    f"{blocks} blocks of {self.name} take {part.nbytes} bytes of {name}, not {parts[name].size}"
                )
        return [parts[name] for name in layout]

    def _overflow(self, data: Bytes, dtype: DType) -> InvalidError:
        message = f"values up to {floats.peak(data, dtype):.6g} need a larger scale than {self.name} can store"
        return InvalidError("scale-in-range", f"{message}; choose another type for this tensor")

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        blocks = self._blocks(out, dtype)
        stored = self._checked(parts, blocks)
        if not blocks:
            return
        rows = out.reshape(blocks, -1)
        with np.errstate(all="ignore"):  # a file may hold any scale
            for start, stop in floats.spans(blocks, floats.CHUNK // self.block_size):
                values = self._decode(*(part.reshape(blocks, -1)[start:stop] for part in stored))
                rows[start:stop] = floats.narrow(values, dtype).reshape(stop - start, -1)

    def encode(
        self, data: Bytes, dtype: DType, *, importance: Importance | None = None, peak: float | None = None
    ) -> dict[str, Bytes]:
        blocks = self._blocks(data, dtype)
        parts = {name: allocate(part.nbytes) for name, part in self._layout(blocks).items()}
        require_finite(floats.peak(data, dtype))
        try:
            with np.errstate(all="ignore"):
                for start, stop in floats.spans(blocks, floats.CHUNK // self.block_size):
                    x = floats.widen(data.reshape(blocks, -1)[start:stop].reshape(-1), dtype)
                    encoded = self._encode(x.reshape(stop - start, -1), None)
                    for part, piece in zip(parts.values(), encoded, strict=True):
                        part.reshape(blocks, -1)[start:stop] = piece.reshape(stop - start, -1)
        except ScaleOverflowError:
            raise self._overflow(data, dtype) from None
        return parts
