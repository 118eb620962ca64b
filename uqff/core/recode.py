"""Views that change how values are stored, by quantizing, decoding or casting them.

None of them does any work until it is read. So a value that the new type cannot hold is found only
then, and it raises an `InvalidError` that names the source's file and tensor.
"""

import math
import threading

import numpy as np

from uqff.core.view import UNIT, WORKING_DTYPES, Derived, Elementwise, View
from uqff.errors import InvalidError
from uqff.quant.codec import Codec, Importance, Part, PeakExceededError
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import F32
from uqff.quant.floats import F64, find_peak, split_range
from uqff.storage.buffers import Bytes, allocate


def recode(base: View, codec: Codec, importance: Importance | None = None) -> View:
    """Show a view in another type.

    Args:
        base: The view.
        codec: The type to show it in.
        importance: A weight for each column, which guides the quantizer if it can use one.

    Returns:
        A view of that type. It is `base` itself if that has the type already, so that such blocks
        are copied and never encoded a second time.
    """
    if codec == base.codec:
        return base
    if isinstance(codec, Dense):
        return Cast(base, codec)
    return Encoded(base, codec, importance)


def decode_view(base: View) -> View:
    """Show a quantized view as float32. A dense view is returned as it is."""
    return base if base.is_dense else Cast(base, Dense(F32))


def uses_importance(codec: Codec, view: View) -> bool:
    """Tell whether column weights can guide this codec. They cannot if blocks run across rows."""
    return codec.takes_importance and view.size > 0 and view.shape[-1] % codec.block_size == 0


def make_not_finite_error() -> InvalidError:
    """Make the error for a tensor that must be finite and is not."""
    return InvalidError("values-finite", "it holds NaN or infinite values")


class Cast(Elementwise):
    """Another view's values in a dense dtype. A float that overflows the dtype is an error."""

    __slots__ = ()

    def __init__(self, base: View, codec: Dense) -> None:
        super().__init__(base, base.shape, codec)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        start, stop = start * self.codec.block_size, stop * self.codec.block_size
        source, target = self.base.dtype, self.dtype
        # Only floats of 8 bits or more have an infinity or a NaN, by which an overflow shows.
        shows_overflow = source.is_float and target.is_float and min(source.bits, target.bits) >= 8
        if source == target or not shows_overflow:
            return {DATA: self.base.read_values(start, stop, target)}
        values = self.base.read_values(start, stop, source)
        result = convert(values, source, target)
        if not math.isfinite(find_peak(result, target)):
            self._refuse_overflow(values, result)
        return {DATA: result}

    def _refuse_overflow(self, values: Bytes, result: Bytes) -> None:
        """Raise unless every NaN and infinity of the result was the same before the cast."""
        before = convert(values, self.base.dtype, F64).view("<f8")
        after = convert(result, self.dtype, F64).view("<f8")
        is_lost = ~np.isnan(before) & ~np.isfinite(after) & (before != after)
        if is_lost.any():
            message = (
                f"the value {before[is_lost][0]:g} is outside the range of {self.dtype.name}; "
                "choose a wider dtype"
            )
            raise InvalidError("values-in-range", message, file=self.file, tensor=self.name)


class Finite(Elementwise):
    """A view of dense floats, unchanged, that refuses NaN and infinity as the quantizers do."""

    __slots__ = ()

    def __init__(self, base: View) -> None:
        super().__init__(base, base.shape, base.codec)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        parts = self.base.read_blocks(start, stop)
        if not math.isfinite(find_peak(parts[DATA], self.dtype)):
            with self.locate_errors():
                raise make_not_finite_error()
        return parts


class Encoded(Derived):
    """A tensor that is quantized as it is read.

    Attributes:
        importance: A weight for each column, or None if there is none that the codec can use.
    """

    __slots__ = (
        "_block_count",
        "_lock",
        "_parts",
        "_peak",
        "_units",
        "_working_dtype",
        "importance",
    )

    def __init__(self, base: View, codec: Codec, importance: Importance | None = None) -> None:
        super().__init__(base, base.shape, codec)
        self.importance = importance if uses_importance(codec, base) else None
        self._working_dtype = base.dtype if base.dtype in WORKING_DTYPES else F32
        self._peak: float | None = None
        self._lock = threading.Lock()

        # A job asks for these again for every unit, while it holds the GIL.
        self._parts = super().parts
        self._block_count = super().block_count
        self._units = super().list_units()

    @property
    def parts(self) -> dict[str, Part]:
        return self._parts

    @property
    def block_count(self) -> int:
        return self._block_count

    def list_units(self) -> range:
        return self._units

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        importance = self.importance
        if importance is not None:
            # The range may start within a row, but the codec always starts at the first weight.
            first_column = (start * self.codec.block_size) % len(importance)
            importance = np.concatenate((importance[first_column:], importance[:first_column]))
        with self.locate_errors():
            peak = self._find_whole_peak() if self.codec.needs_peak else None
            values = self._read_base(start, stop)
            dtype = self._working_dtype
            try:
                return self.codec.encode(values, dtype, importance=importance, peak=peak)
            except PeakExceededError:
                message = "its values changed while they were being read; try again"
                raise InvalidError("source-stable", message) from None

    def _find_whole_peak(self) -> float:
        """Return the tensor's largest magnitude. The first call takes a pass over all of it."""
        dtype = self._working_dtype
        with self._lock:
            if self._peak is None:
                peaks = [
                    find_peak(self.base.read_values(start, stop, dtype), dtype)
                    for start, stop in split_range(self.size, UNIT)
                ]
                if not all(map(math.isfinite, peaks)):
                    raise make_not_finite_error()
                self._peak = max(peaks, default=0.0)
            return self._peak

    def _read_base(self, start: int, stop: int) -> Bytes:
        """Read the values of the blocks `start` to `stop`, in the order that the codec takes."""
        if self.codec.interleaved:
            return self._read_columns(start, stop)
        dtype = self._working_dtype
        block_size = self.codec.block_size
        low, high = start * block_size, stop * block_size
        out = allocate(dtype.nbytes(high - low))
        if high <= self.size:
            self.base.read_values_into(low, high, dtype, out)
            return out
        # The tensor ends within the last block, which is padded with zeros.
        held_nbytes = dtype.nbytes(self.size - low)
        self.base.read_values_into(low, self.size, dtype, out[:held_nbytes])
        out[held_nbytes:] = 0
        return out

    def _read_columns(self, start: int, stop: int) -> Bytes:
        """Read the blocks of an interleaved codec, which are columns of a matrix, row by row."""
        dtype, height, width = self._working_dtype, self.codec.block_size, self.block_count
        out = allocate(dtype.nbytes(height * (stop - start)))
        for row, target in enumerate(out.reshape(height, dtype.nbytes(stop - start))):
            self.base.read_values_into(row * width + start, row * width + stop, dtype, target)
        return out
