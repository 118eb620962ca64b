"""Views that change how values are stored: encoding, decoding and casting."""

import math
import threading

import numpy as np

from uqff.core.view import UNIT, WORKING_DTYPES, Derived, View
from uqff.errors import InvalidError
from uqff.quant.codec import Codec, Importance
from uqff.quant.dense import DATA, Dense, convert
from uqff.quant.dtypes import DTYPES, F32
from uqff.quant.floats import find_peak, split_range
from uqff.storage.buffers import Bytes, allocate


def recode(base: View, codec: Codec, importance: Importance | None = None) -> View:
    """Show `base` in another type. Blocks that already have that type are copied, never re-encoded."""
    if codec == base.codec:
        return base
    return Cast(base, codec) if isinstance(codec, Dense) else Encoded(base, codec, importance)


def decode_view(base: View) -> View:
    return base if base.is_dense else Cast(base, Dense(F32))


def make_not_finite_error() -> InvalidError:
    return InvalidError("values-finite", "it holds NaN or infinite values")


class Cast(Derived):
    """Dense values of another dtype. A value that the new dtype cannot hold is an error."""

    __slots__ = ()

    def __init__(self, base: View, codec: Dense) -> None:
        super().__init__(base, base.shape, codec)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        start, stop = start * self.codec.block_size, stop * self.codec.block_size
        source, target = self.base.dtype, self.dtype
        if (
            source == target
            or not (source.is_float and target.is_float)
            or min(source.bits, target.bits) < 8
        ):
            return {DATA: self.base.read_values(start, stop, target)}
        values = self.base.read_values(start, stop, source)
        result = convert(values, source, target)
        if not math.isfinite(find_peak(result, target)):
            before, after = (
                convert(*pair, DTYPES["f64"]).view("<f8")
                for pair in ((values, source), (result, target))
            )
            if (lost := ~np.isnan(before) & ~np.isfinite(after) & (before != after)).any():
                message = f"the value {before[lost][0]:g} is outside the range of {target.name}; choose a wider dtype"
                raise InvalidError("values-in-range", message, file=self.file, tensor=self.name)
        return {DATA: result}


class Finite(Derived):
    """The same dense floats, refusing NaN and infinity as the quantizers do."""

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
    """A tensor that is quantized as it is read. `importance` has one weight for each column."""

    __slots__ = ("_dtype", "_lock", "_peak", "importance")

    def __init__(self, base: View, codec: Codec, importance: Importance | None = None) -> None:
        super().__init__(base, base.shape, codec)
        self.importance = importance if uses_importance(codec, base) else None
        self._dtype = base.dtype if base.dtype in WORKING_DTYPES else F32
        self._peak: float | None = None
        self._lock = threading.Lock()

    def _whole_peak(self) -> float:
        with self._lock:
            if self._peak is None:
                ranges = split_range(self.size, UNIT)
                peaks = [
                    find_peak(self.base.read_values(*bounds, self._dtype), self._dtype)
                    for bounds in ranges
                ]
                if not all(map(math.isfinite, peaks)):
                    raise make_not_finite_error()
                self._peak = max(peaks, default=0.0)
            return self._peak

    def _values(self, start: int, stop: int) -> Bytes:
        size, dtype = self.codec.block_size, self._dtype
        if not self.codec.interleaved and stop * size <= self.size:
            return self.base.read_values(start * size, stop * size, dtype)
        out = allocate(dtype.nbytes((stop - start) * size))
        if self.codec.interleaved:
            for row, lane in enumerate(out.reshape(size, dtype.nbytes(stop - start))):
                self.base.read_values_into(
                    row * self.block_count + start, row * self.block_count + stop, dtype, lane
                )
        else:  # the last block is padded with zeros
            held = dtype.nbytes(self.size - start * size)
            self.base.read_values_into(start * size, self.size, dtype, out[:held])
            out[held:] = 0
        return out

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        importance = self.importance
        if importance is not None:
            importance = np.roll(importance, -(start * self.codec.block_size % len(importance)))
        with self.locate_errors():
            whole_peak = self._whole_peak() if self.codec.needs_peak else None
            return self.codec.encode(
                self._values(start, stop), self._dtype, importance=importance, peak=whole_peak
            )


def uses_importance(codec: Codec, view: View) -> bool:
    """Whether column weights can guide the codec here. They cannot where blocks run across rows."""
    return codec.takes_importance and view.size > 0 and view.shape[-1] % codec.block_size == 0
