"""numpy's basic indexing over a view, reading only the rows that the result needs."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from uqff.core.view import UNIT, View
from uqff.quant.dtypes import F32, DType, to_array
from uqff.storage.buffers import Array, allocate


def new_array(shape: tuple[int, ...], dtype: DType) -> Array:
    return allocate(math.prod(shape) * dtype.numpy.itemsize).view(dtype.numpy).reshape(shape)


def read_flat(view: View, start: int, stop: int, dtype: DType, out: Array) -> None:
    """Fill a flat, contiguous, native array with a range of values."""
    if dtype.bits >= 8:
        data = out.view(np.uint8)
        view.read_values_into(start, stop, dtype, data)
        if not np.little_endian:
            data.view(f"u{dtype.word_nbytes}").byteswap(inplace=True)
        return
    for at in range(start, stop, UNIT):  # arrays hold one such element a byte, and files pack them
        end = min(at + UNIT, stop)
        out[at - start : end - start] = to_array(view.read_values(at, end, F32), F32).astype(
            dtype.numpy
        )


def _is_basic(entry: Any) -> bool:
    if entry is None or entry is ... or isinstance(entry, slice):
        return True
    return (
        hasattr(entry, "__index__")
        and not isinstance(entry, bool | np.bool_)
        and np.ndim(entry) == 0
    )


def _normalize(index: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """Split an index into ascending ranges, one for each axis, and an index into the block that they select."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_basic, items)):
        raise IndexError(
            "only integers, slices, ... and None index a tensor; for more, index its numpy()"
        )
    np.broadcast_to(np.uint8(0), shape)[
        index
    ]  # numpy judges the bounds, on an array that takes no memory
    ranges: list[range] = []
    rest: list[Any] = []
    for entry in items:
        if entry is None:
            rest.append(None)
        elif entry is ...:
            skipped = len(shape) - sum(other is not None and other is not ... for other in items)
            ranges += map(range, shape[len(ranges) : len(ranges) + skipped])
            rest.append(...)
        elif isinstance(entry, slice):
            chosen = range(shape[len(ranges)])[entry]
            ranges.append(chosen if chosen.step > 0 else chosen[::-1])
            rest.append(slice(None, None, 1 if chosen.step > 0 else -1))
        else:
            at = range(shape[len(ranges)])[operator.index(entry)]
            ranges.append(range(at, at + 1))
            rest.append(0)
    return [*ranges, *map(range, shape[len(ranges) :])], tuple(rest)


def _read_box(view: View, ranges: list[range], out: Array) -> None:
    """Read the block that `ranges` select. Rows are read whole, in batches that bound the memory."""
    shape, dtype = view.shape, view.dtype
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # Reads run along the last axis that is cut, the row itself aside unless it is very long.
    cuttable = len(shape) if len(shape) == 1 or shape[-1] > UNIT else len(shape) - 1
    cut = [axis for axis in range(cuttable) if len(ranges[axis]) != shape[axis]]
    axis = max([*cut, next(axis for axis, stride in enumerate(strides) if stride <= UNIT)])
    along, stride = ranges[axis], strides[axis]
    inner = tuple(slice(chosen.start, chosen.stop, chosen.step) for chosen in ranges[axis + 1 :])
    gap = (along.step - 1) * stride
    batch = max(1, UNIT // (stride * along.step)) if gap < 256 else 1
    for outer in itertools.product(*map(enumerate, ranges[:axis])):
        base = sum(position * strides[number] for number, (_, position) in enumerate(outer))
        target = out[tuple(place for place, _ in outer)]
        for at in range(0, len(along), batch):
            rows = along[at : at + batch]
            block = new_array((rows[-1] + 1 - rows[0], *shape[axis + 1 :]), dtype)
            read_flat(
                view,
                base + rows[0] * stride,
                base + (rows[-1] + 1) * stride,
                dtype,
                block.reshape(-1),
            )
            target[at : at + batch] = block[(slice(None, None, along.step), *inner)]


def read_index(view: View, index: Any) -> Any:
    ranges, rest = _normalize(index, view.shape)
    out = new_array(tuple(map(len, ranges)), view.dtype)
    if out.size == view.size:
        read_flat(view, 0, view.size, view.dtype, out.reshape(-1))
    elif out.size:
        _read_box(view, ranges, out)
    result = out[rest]
    return result if result.flags.c_contiguous else result.copy()
