"""The base class of most quantized types, and the checks that all of them share.

Each such type is written twice, as a C kernel and in numpy, and both give the same bytes.
`Blockwise` does everything around the arithmetic: it checks sizes, calls the kernel if there is
one, and otherwise feeds numpy a chunk at a time.
"""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from uqff.errors import InvalidError
from uqff.quant import floats, kernels
from uqff.quant.codec import Codec, Importance, Part, Shape, find_row_misfit
from uqff.quant.dtypes import DType
from uqff.quant.fit import ScaleOverflowError
from uqff.quant.kernels import DTYPE_CODES, BlockFormat
from uqff.quant.searches import NO_WEIGHTS, Search
from uqff.storage.buffers import Array, Bytes, allocate

LEAST_IMPORTANCE = np.float32(2**-14)
"""The least weight of a value against the largest in its group, and of a group within its block.

A column that the calibration text happened to leave idle must not be given up.
"""


class Blockwise(Codec):
    """A codec whose blocks are runs of neighbouring values, with a kernel and a twin in numpy."""

    takes_importance = True

    @property
    @abstractmethod
    def _format(self) -> BlockFormat:
        """The type as the kernels are told of it."""

    @property
    def _group_size(self) -> int:
        """How many values share a scale."""
        return self.block_size

    @abstractmethod
    def _plan_search(self, weighted: bool) -> Search:
        """Return the scales that the encoder tries, with or without importance weights."""

    @abstractmethod
    def _decode_chunk(self, *parts: Array) -> Array:
        """Decode in numpy. Each part's bytes and the float32 result have a row for each block."""

    @abstractmethod
    def _encode_chunk(self, x: Array, w: Array | None, search: Search) -> tuple[Array, ...]:
        """Encode in numpy, and return each part's bytes with a row for each block.

        The values `x` and their weights `w` have a *column* for each block, as `fit.py` needs.

        Raises:
            ScaleOverflowError: A block needs a larger scale than the type can store.
        """

    def find_misfit(self, shape: Shape) -> str | None:
        return find_row_misfit(shape, self.block_size)

    def decode(self, parts: Mapping[str, Bytes], out: Bytes, dtype: DType) -> None:
        count = count_blocks(self, out, dtype)
        stored = check_parts(self.parts((count, self.block_size)), parts)
        if not count:
            return
        if kernels.run("decode", self._format, out, DTYPE_CODES[dtype], *stored):
            return
        stored = [part.reshape(count, -1) for part in stored]
        rows = out.reshape(count, -1)
        with np.errstate(all="ignore"):  # A file may hold any scale.
            for start, stop in floats.split_range(count, floats.CHUNK // self.block_size):
                values = self._decode_chunk(*(part[start:stop] for part in stored))
                rows[start:stop] = floats.narrow(values, dtype).reshape(stop - start, -1)

    def encode(
        self,
        data: Bytes,
        dtype: DType,
        *,
        importance: Importance | None = None,
        peak: float | None = None,
    ) -> dict[str, Bytes]:
        count = count_blocks(self, data, dtype)
        if importance is None or not count:
            return self._encode_blocks(data, dtype, count, NO_WEIGHTS)
        if not importance.size or importance.size % self.block_size:
            message = f"{self.name} needs importance for whole blocks of {self.block_size} values"
            raise ValueError(message)
        importance = np.ascontiguousarray(importance, "<f4").reshape(-1, self.block_size)
        # The kernel checks the importance itself, without the GIL, and gives up if it is unusual.
        parts = allocate_parts(self.parts((count, self.block_size)))
        if self._run_kernel(data, dtype, importance, parts):
            return parts
        return self._encode_with_checks(data, dtype, count, importance)

    def _encode_with_checks(
        self, data: Bytes, dtype: DType, count: int, importance: Array
    ) -> dict[str, Bytes]:
        """Encode with importance that may be unfit, or may leave blocks *idle*: all zero."""
        if not (importance.min() >= 0 and np.isfinite(importance.max())):
            raise ValueError("importance must be finite and not negative")
        is_idle = ~importance.any(1)
        if is_idle.all():
            return self._encode_blocks(data, dtype, count, NO_WEIGHTS)
        importance = importance.copy()
        importance[is_idle] = 1
        parts = self._encode_blocks(data, dtype, count, importance)
        if is_idle.any():
            self._redo_idle_blocks(data, dtype, np.resize(is_idle, count), parts)
        return parts

    def _redo_idle_blocks(
        self, data: Bytes, dtype: DType, is_idle: Array, parts: dict[str, Bytes]
    ) -> None:
        """Overwrite the idle blocks in `parts` with what they would be without any importance."""
        count = len(is_idle)
        rows = data.reshape(count, -1)
        idle = np.flatnonzero(is_idle)
        for start, stop in floats.split_range(len(idle), 16 * floats.CHUNK // self.block_size):
            chosen = idle[start:stop]
            redone = self._encode_blocks(rows[chosen].reshape(-1), dtype, len(chosen), NO_WEIGHTS)
            for name, part in redone.items():
                parts[name].reshape(count, -1)[chosen] = part.reshape(len(chosen), -1)

    def _encode_blocks(
        self, data: Bytes, dtype: DType, count: int, importance: Array
    ) -> dict[str, Bytes]:
        """Encode `count` blocks with the kernel, or with numpy if there is none.

        `importance` has a row for each block until it repeats, and no block is idle.
        """
        parts = allocate_parts(self.parts((count, self.block_size)))
        succeeded = self._run_kernel(data, dtype, importance, parts)
        if succeeded is None:
            succeeded = self._encode_in_numpy(data, dtype, importance, parts)
        if not succeeded:
            raise explain_refusal(self.name, floats.find_peak(data, dtype))
        return parts

    def _run_kernel(
        self, data: Bytes, dtype: DType, importance: Array, parts: dict[str, Bytes]
    ) -> bool | None:
        """Have the kernel fill `parts`. Return whether it could, or None if there is no kernel."""
        inputs = data, DTYPE_CODES[dtype], importance, *self._plan_search(importance.size > 0)
        succeeded: bool | None = kernels.run("encode", self._format, *inputs, *parts.values())
        return succeeded

    def _make_weights(self, importance: Array) -> Array:
        """Scale each block's importance so that its largest weight is 1, and none is too small."""
        groups = importance.reshape(len(importance), -1, self._group_size)
        largest = groups.max(2, keepdims=True)
        with np.errstate(all="ignore"):
            shares = np.fmax(largest / largest.max(1, keepdims=True), LEAST_IMPORTANCE)
            weights: Array = np.fmax(groups / largest, LEAST_IMPORTANCE) * shares
        return weights.reshape(importance.shape)

    def _encode_in_numpy(
        self, data: Bytes, dtype: DType, importance: Array, parts: dict[str, Bytes]
    ) -> bool:
        """Fill `parts`. As the kernel does, return False if the type cannot hold the values."""
        if not np.isfinite(floats.find_peak(data, dtype)):
            return False
        search = self._plan_search(importance.size > 0)
        weights = self._make_weights(importance) if importance.size else NO_WEIGHTS
        rows = data.reshape(-1, dtype.nbytes(self.block_size))
        with np.errstate(all="ignore"):
            for start, stop in floats.split_range(len(rows), floats.CHUNK // self.block_size):
                x = floats.widen(rows[start:stop], dtype).T.copy()
                w = None
                if weights.size:
                    w = weights[np.arange(start, stop) % len(weights)].T.copy()
                try:
                    chunks = self._encode_chunk(x, w, search)
                except ScaleOverflowError:
                    return False
                for part, chunk in zip(parts.values(), chunks, strict=True):
                    part.reshape(len(rows), -1)[start:stop] = chunk.reshape(stop - start, -1)
        return True


def explain_refusal(type_name: str, peak: float) -> InvalidError:
    """Make the error that says why a type cannot hold values whose largest magnitude is `peak`."""
    if not np.isfinite(peak):
        found = "NaN" if np.isnan(peak) else "infinity"
        message = f"holds {found}, and only finite values can be quantized"
        return InvalidError("values-finite", message)
    message = (
        f"values up to {peak:.6g} need a larger scale than {type_name} can store; "
        "choose another type for it"
    )
    return InvalidError("scale-in-range", message)


def count_blocks(codec: Codec, data: Bytes, dtype: DType) -> int:
    """Count the blocks that these values fill. Raise `ValueError` if some are left over."""
    count, rest = divmod(floats.count_floats(data, dtype), codec.block_size)
    if rest:
        raise ValueError(
            f"{codec.name} codes whole blocks of {codec.block_size} values, "
            f"and {rest} are left over"
        )
    return count


def allocate_parts(layout: Mapping[str, Part]) -> dict[str, Bytes]:
    """Allocate an uninitialized buffer for each part."""
    return {name: allocate(part.nbytes) for name, part in layout.items()}


def check_parts(layout: Mapping[str, Part], parts: Mapping[str, Bytes]) -> list[Bytes]:
    """Return the parts in the layout's order. Raise `ValueError` if one has the wrong size."""
    for name, part in layout.items():
        if parts[name].size != part.nbytes:
            raise ValueError(f"expected {part.nbytes} bytes of {name}, found {parts[name].size}")
    return [parts[name] for name in layout]
