"""The view of a tensor within its storage, whatever its offset, strides and byte order are.

Nearly every tensor is one range of the file, and is read as a safetensors payload is. The others
are gathered piece by piece, so that memory stays flat for them too.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uqff.core.arrange import transpose
from uqff.core.view import UNIT, Derived, Elementwise, FileOffset, Stored, View
from uqff.errors import InvalidError
from uqff.formats.pytorch.tensors import PickledTensor
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.storage.buffers import Array, Bytes, allocate
from uqff.storage.source import Span

_CHEAP_TO_SKIP = 4096
"""Reading so many unwanted elements costs less than one more read."""

_MAX_READ = 4 * UNIT
"""The most elements that are read at once in order to pick some."""


class _Axis(NamedTuple):
    length: int
    stride: int


def _count_spanned(axes: list[_Axis]) -> int:
    """Count the elements of a storage from a tensor's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in axes)


def _merge_axes(shape: Shape, strides: tuple[int, ...]) -> list[_Axis]:
    """Return the fewest axes that pass the same elements in the same order."""
    axes: list[_Axis] = []
    for length, stride in zip(shape, strides, strict=True):
        if axes and axes[-1].stride == length * stride:
            axes[-1] = _Axis(axes[-1].length * length, stride)
        elif length > 1:
            axes.append(_Axis(length, stride))
    return axes


def _split_into_boxes(
    axes: list[_Axis], start: int, stop: int, offset: int = 0
) -> Iterator[tuple[int, list[_Axis]]]:
    """Cover a range of the flattened tensor with boxes, each given as an offset and its axes."""
    stride, inner = axes[0].stride, axes[1:]
    row_size = math.prod(axis.length for axis in inner)
    while start < stop:
        row, column = divmod(start, row_size)
        row_count = 0 if column else (stop - start) // row_size
        if row_count:
            yield offset + row * stride, [_Axis(row_count, stride), *inner]
            start += row_count * row_size
        else:
            row_stop = min(row_size, column + stop - start)
            yield from _split_into_boxes(inner, column, row_stop, offset + row * stride)
            start += row_stop - column


class _Strided(Derived):
    """Elements that lie apart in a flat view. One of torch's elements is one block of the codec."""

    __slots__ = ("axes",)

    def __init__(self, base: View, shape: Shape, axes: list[_Axis]) -> None:
        super().__init__(base, shape, base.codec)
        self.axes = axes

    def locate_value(self, position: int) -> FileOffset | None:
        block = position // self.codec.block_size
        [(offset, _)] = _split_into_boxes(self.axes, block, block + 1)
        return self.base.locate_value(offset * self.codec.block_size)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        element_nbytes = self.parts[DATA].step
        out = allocate((stop - start) * element_nbytes)
        unfilled = out.view(f"u{element_nbytes}")
        for offset, axes in _split_into_boxes(self.axes, start, stop):
            shape = [axis.length for axis in axes]
            box, unfilled = np.split(unfilled, [math.prod(shape)])
            self._gather(box.reshape(shape), offset, [axis.stride for axis in axes])
        return {DATA: out}

    def _gather(self, out: Array, offset: int, strides: list[int]) -> None:
        """Fill a box with one read if its elements lie close together, and else half by half."""
        reaches = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
        spanned = 1 + sum(reaches)
        widest = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
        if spanned <= min(4 * out.size + _CHEAP_TO_SKIP * out.shape[widest], _MAX_READ):
            data = self.base.read_blocks(offset, offset + spanned)[DATA]
            byte_strides = [stride * out.itemsize for stride in strides]
            # numpy checks that such an array lies within its buffer.
            out[...] = np.ndarray(out.shape, out.dtype, data, strides=byte_strides)
            return
        half = out.shape[widest] // 2
        first, second = np.split(out, [half], axis=widest)
        self._gather(first, offset, strides)
        self._gather(second, offset + half * strides[widest], strides)


class _Swapped(Elementwise):
    """A tensor that is stored big-endian."""

    __slots__ = ()

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        words = self.base.read_blocks(start, stop)[DATA].view(f"u{self.dtype.word_nbytes}")
        return {DATA: words.byteswap().view(np.uint8)}


def _arrange(
    name: str, codec: Dense, span: Span, shape: Shape, strides: tuple[int, ...] | None
) -> View:
    """Make the view of the elements in a span. An empty tensor has no strides."""
    axes = [] if strides is None else _merge_axes(shape, strides)
    if codec.block_size > 1:  # The values within one of torch's elements lie along the last axis.
        shape = (*shape[:-1], math.prod(shape[-1:]) * codec.block_size)
    if strides is None or [axis.stride for axis in axes] in ([], [1]):
        return Stored(shape, codec, {DATA: span}, name)
    is_transposed = len(shape) > 1 and min(shape[-2:]) > 1 and strides[-2] == 1 < strides[-1]
    if is_transposed and codec.block_size == 1:  # `transpose` serves many units with one pass.
        shape, strides = (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], 1)
        return transpose(_arrange(name, codec, span, shape, strides))
    flat = Stored((span.nbytes * 8 // codec.dtype.bits,), codec, {DATA: span}, name)
    return _Strided(flat, shape, axes)


def make_view(name: str, tensor: PickledTensor, storage: Span, *, big_endian: bool) -> View:
    """Make the view of a tensor, given where its storage lies.

    Raises:
        InvalidError: The storage has another size than the pickle says, or the tensor leaves it.
    """
    if storage.nbytes != tensor.storage_nbytes:
        message = f"its storage has {storage.nbytes:,} bytes, not {tensor.storage_nbytes:,}"
        raise InvalidError("entry-size", message, tensor=name)
    codec = Dense(tensor.dtype)
    if 0 in tensor.shape:
        return _arrange(name, codec, storage._replace(nbytes=0), tensor.shape, None)

    element_nbytes = tensor.dtype.nbytes(codec.block_size)
    start = tensor.offset * element_nbytes
    nbytes = _count_spanned(_merge_axes(tensor.shape, tensor.strides)) * element_nbytes
    if start + nbytes > storage.nbytes:
        message = f"it ends {start + nbytes - storage.nbytes:,} bytes past the end of its storage"
        raise InvalidError("entry-size", message, tensor=name)
    span = Span(storage.source, storage.offset + start, nbytes)
    view = _arrange(name, codec, span, tensor.shape, tensor.strides)
    needs_swap = big_endian and tensor.dtype.word_nbytes > 1
    return _Swapped(view, view.shape, codec) if needs_swap else view
