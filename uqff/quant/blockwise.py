"""What the codecs share: checking sizes, refusing values, calling the kernels, and cutting up the work for numpy."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from uqff.errors import ArgumentError, InvalidError
from uqff.quant import floats, kernels
from uqff.quant.codec import Codec, Importance, Part, Shape
from uqff.quant.dtypes import DType
from uqff.quant.fit import ScaleOverflowError
from uqff.quant.kernels import DTYPE_CODES, Format
from uqff.quant.searches import NONE, Search
from uqff.storage.buffers import Array, Bytes, allocate

LEAST_IMPORTANCE = np.float32(2**-14)
"""Relative to the largest in its group. A column that the calibration text left idle must not be given up."""


def refusal(name: str, peak: float) -> InvalidError:
    """Why the type `name` cannot hold values whose largest magnitude is `peak`."""
    if not np.isfinite(peak):
        found = "NaN" if np.isnan(peak) else "infinity"
        return InvalidError(
            "values-finite", f"holds {found}, and only finite values can be quantized"
        )
    message = f"values up to {peak:.6g} need a larger scale than {name} can store; choose another type for it"
    return InvalidError("scale-in-range", message)


class Blockwise(Codec):
    """A codec given by a C kernel, and by the same arithmetic in numpy: `_decode` and `_encode`."""

    takes_importance = True

    @property
    @abstractmethod
    def _format(self) -> Format: ...

    @abstractmethod
    def _search(self, weighted: bool) -> Search: ...

    @abstractmethod
    def _decode(self, *parts: Array) -> Array:
        """Float32 values, a row for each block, from the bytes of each part, a row for each block."""

    @abstractmethod
    def _encode(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        """The inverse of `_decode`, except that the values `x` and their weights `w` have a column for each block."""

    @property
    def _group(self) -> int:
        """How many values share a scale."""
        return self.block_size

    def find_misfit(self, shape: Shape) -> str | None:
        if not shape:
            return "it has no rows"
        if shape[-1] % self.block_size:
            return f"its row length {shape[-1]} is no multiple of {self.block_size}"
        return None

    def _layout(self, blocks: int) -> dict[str, Part]:
        return self.parts((blocks, self.block_size))

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        blocks = whole_blocks(self, out, dtype)
        stored = checked(self._layout(blocks), parts)
        if not blocks or kernels.run("decode", self._format, out, DTYPE_CODES[dtype], *stored):
            return
        rows = out.reshape(blocks, -1)
        with np.errstate(all="ignore"):  # a file may hold any scale
            for start, stop in floats.split_range(blocks, floats.CHUNK // self.block_size):
                values = self._decode(*(part.reshape(blocks, -1)[start:stop] for part in stored))
                rows[start:stop] = floats.narrow(values, dtype).reshape(stop - start, -1)

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        blocks = whole_blocks(self, data, dtype)
        if importance is None or not blocks:
            return self._encode_blocks(data, dtype, blocks, NONE)
        weights, idle = self._weights(importance)
        if idle.all():
            return self._encode_blocks(data, dtype, blocks, NONE)
        parts = self._encode_blocks(data, dtype, blocks, weights)
        if idle.any():
            rows, plain = data.reshape(blocks, -1), np.flatnonzero(np.resize(idle, blocks))
            for start, stop in floats.split_range(len(plain), 16 * floats.CHUNK // self.block_size):
                chosen = plain[start:stop]
                for name, part in self._encode_blocks(
                    rows[chosen].reshape(-1), dtype, len(chosen), NONE
                ).items():
                    parts[name].reshape(blocks, -1)[chosen] = part.reshape(len(chosen), -1)
        return parts

    def _weights(self, importance: Importance) -> tuple[Array, Array]:
        """Importance as a row for each block, scaled to at most 1 in each group; and which blocks have none at all."""
        if not importance.size or importance.size % self.block_size:
            raise ArgumentError(
                f"{self.name} needs importance for whole blocks of {self.block_size} values"
            )
        if not (importance.min() >= 0 and np.isfinite(importance.max())):
            raise ArgumentError("importance must be finite and not negative")
        groups = np.ascontiguousarray(importance, np.float32).reshape(-1, self._group)
        most = groups.max(1, keepdims=True)
        with np.errstate(all="ignore"):
            weights = np.fmax(groups / most, LEAST_IMPORTANCE).reshape(-1, self.block_size)
        return weights, ~most.reshape(len(weights), -1).any(1)

    def _encode_blocks(
        self, data: Bytes, dtype: DType, blocks: int, weights: Array
    ) -> dict[str, Bytes]:
        parts = {name: allocate(part.nbytes) for name, part in self._layout(blocks).items()}
        search = self._search(weights.size > 0)
        little = weights.astype("<f4", copy=False)
        done = kernels.run(
            "encode", self._format, data, DTYPE_CODES[dtype], little, *search, *parts.values()
        )
        if done is None:
            done = np.isfinite(floats.find_peak(data, dtype)) and self._encode_in_numpy(
                data, dtype, weights, search, parts
            )
        if not done:
            raise refusal(self.name, floats.find_peak(data, dtype))
        return parts

    def _encode_in_numpy(
        self, data: Bytes, dtype: DType, weights: Array, search: Search, parts: dict[str, Bytes]
    ) -> bool:
        rows = data.reshape(-1, dtype.nbytes(self.block_size))
        with np.errstate(all="ignore"):
            for start, stop in floats.split_range(len(rows), floats.CHUNK // self.block_size):
                x = floats.widen(rows[start:stop], dtype).T.copy()
                w = (
                    weights[np.arange(start, stop) % len(weights)].T.copy()
                    if weights.size
                    else None
                )
                try:
                    pieces = self._encode(x, w, search)
                except ScaleOverflowError:
                    return False
                for part, piece in zip(parts.values(), pieces, strict=True):
                    part.reshape(len(rows), -1)[start:stop] = piece.reshape(stop - start, -1)
        return True


def whole_blocks(codec: Codec, data: Bytes, dtype: DType) -> int:
    blocks, rest = divmod(floats.count_of(data, dtype), codec.block_size)
    if rest:
        raise ArgumentError(
            f"{codec.name} codes whole blocks of {codec.block_size} values, and {rest} are left over"
        )
    return blocks


def checked(layout: Mapping[str, Part], parts: Mapping[str, Bytes]) -> list[Bytes]:
    """The parts in the layout's order, once it is known that they have its sizes."""
    for name, part in layout.items():
        if parts[name].size != part.nbytes:
            raise ArgumentError(f"expected {part.nbytes} bytes of {name}, found {parts[name].size}")
    return [parts[name] for name in layout]
