"""Reading a view into numpy arrays, either a flat range of it or whatever an index selects.

Indexing follows numpy's *basic* indexing: integers, slices, `...` and None. It reads only the rows
that the result needs, in batches, so a small selection from a large tensor costs little.
"""

import itertools
import math
import operator
from typing import Any

import numpy as np

from uqff.core.view import UNIT, View
from uqff.quant.codec import Shape
from uqff.quant.dtypes import F32, DType, swap_to_native, to_array
from uqff.storage.buffers import Array, allocate

_CHEAP_TO_SKIP = 256
"""Reading through a gap of fewer values than this costs less than starting another read."""


def allocate_array(shape: Shape, dtype: DType) -> Array:
    """Allocate an aligned, uninitialized array."""
    return allocate(math.prod(shape) * dtype.numpy.itemsize).view(dtype.numpy).reshape(shape)


def read_flat(view: View, start: int, stop: int, dtype: DType, out: Array) -> None:
    """Fill the flat, contiguous array `out` with the values `start` to `stop` of a view."""
    if dtype.bits >= 8:
        data = out.view(np.uint8)
        view.read_values_into(start, stop, dtype, data)
        swap_to_native(data, dtype)
        return
    # A file packs smaller elements, and an array gives each a byte. So they pass through F32.
    for low in range(start, stop, UNIT):
        high = min(low + UNIT, stop)
        values = to_array(view.read_values(low, high, F32), F32)
        out[low - start : high - start] = values.astype(dtype.numpy)


def read_index(view: View, index: Any) -> Any:
    """Return what `array[index]` would, if the view's values were an array.

    Raises:
        IndexError: The index is out of bounds, or is not a basic one.
    """
    ranges, finishing_index = _split_index(index, view.shape)
    box = allocate_array(tuple(map(len, ranges)), view.dtype)
    if box.size == view.size:
        read_flat(view, 0, view.size, view.dtype, box.reshape(-1))
    elif box.size:
        _read_box(view, ranges, box)
    result = box[finishing_index]
    return result if result.flags.c_contiguous else result.copy()


def _is_basic(entry: Any) -> bool:
    """Tell whether one entry of an index is an integer, a slice, `...` or None."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return True
    if isinstance(entry, bool | np.bool_):
        return False
    return hasattr(entry, "__index__") and np.ndim(entry) == 0


def _split_index(index: Any, shape: Shape) -> tuple[list[range], tuple[Any, ...]]:
    """Split an index into what must be read, and what is then left for numpy to do.

    Returns:
        An ascending range for each axis, which together select a *box* of values, and an index
        into that box, which reverses, drops and adds axes.
    """
    entries = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_basic, entries)):
        raise IndexError(
            "only integers, slices, ... and None index a tensor; for more, index its numpy()"
        )
    # Let numpy check the bounds, on an array that takes no memory.
    np.broadcast_to(np.uint8(0), shape)[index]

    ranges: list[range] = []
    finishing_index: list[Any] = []
    for entry in entries:
        axis = len(ranges)
        if entry is None:
            finishing_index.append(None)
        elif entry is ...:
            indexed_axes = sum(other is not None and other is not ... for other in entries)
            skipped_axes = len(shape) - indexed_axes
            ranges += map(range, shape[axis : axis + skipped_axes])
            finishing_index.append(...)
        elif isinstance(entry, slice):
            chosen = range(shape[axis])[entry]
            direction = 1 if chosen.step > 0 else -1
            ranges.append(chosen[::direction])
            finishing_index.append(slice(None, None, direction))
        else:
            position = range(shape[axis])[operator.index(entry)]
            ranges.append(range(position, position + 1))
            finishing_index.append(0)
    ranges += map(range, shape[len(ranges) :])
    return ranges, tuple(finishing_index)


def _choose_read_axis(shape: Shape, strides: list[int], ranges: list[range]) -> int:
    """Choose the axis along which reads run. Each read takes the axes after it whole.

    It is the last axis that the ranges cut, or a later one if a single step along that axis would
    be more than a unit of work. A cut within a row counts only if the row is very long.
    """
    reads_whole_rows = len(shape) > 1 and shape[-1] <= UNIT
    axis_count = len(shape) - 1 if reads_whole_rows else len(shape)
    cut_axes = [axis for axis in range(axis_count) if len(ranges[axis]) != shape[axis]]
    first_small_axis = next(axis for axis, stride in enumerate(strides) if stride <= UNIT)
    return max([*cut_axes, first_small_axis])


def _read_box(view: View, ranges: list[range], out: Array) -> None:
    """Fill `out` with the box of values that `ranges` select, in batches that bound the memory."""
    shape, dtype = view.shape, view.dtype
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axis = _choose_read_axis(shape, strides, ranges)
    wanted, stride = ranges[axis], strides[axis]
    inner_slices = [slice(chosen.start, chosen.stop, chosen.step) for chosen in ranges[axis + 1 :]]
    selection = (slice(None, None, wanted.step), *inner_slices)
    gap = (wanted.step - 1) * stride
    batch = max(1, UNIT // (stride * wanted.step)) if gap < _CHEAP_TO_SKIP else 1

    # For each axis before the read axis, `outer` holds a place in `out` and a position in the view.
    for outer in itertools.product(*map(enumerate, ranges[:axis])):
        target = out[tuple(place for place, _ in outer)]
        origin = sum(position * strides[number] for number, (_, position) in enumerate(outer))
        for done in range(0, len(wanted), batch):
            positions = wanted[done : done + batch]
            low, high = positions[0], positions[-1] + 1
            chunk = allocate_array((high - low, *shape[axis + 1 :]), dtype)
            read_flat(view, origin + low * stride, origin + high * stride, dtype, chunk.reshape(-1))
            target[done : done + batch] = chunk[selection]
