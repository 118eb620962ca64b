"""The public functions that read, skip and write single records, on buffers and streams."""

import io
import mmap
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from uqff.core.model import Version
from uqff.core.plan import Piece, stream_pieces
from uqff.core.tensor import Tensor, make_view
from uqff.core.view import Stored
from uqff.errors import ArgumentError, Findings, locate_errors
from uqff.quant.codec import Shape
from uqff.quant.dtypes import to_array
from uqff.records.building import build_layer_record, build_tensor_record, find_lowest_version
from uqff.records.cursors import Cursor, PipeCursor
from uqff.records.families import Slot
from uqff.records.parsing import parse_layer, parse_tensor
from uqff.storage.buffers import Array, as_bytes
from uqff.storage.source import MemorySource, StreamSource, is_seekable, name_stream


@dataclass(frozen=True, slots=True)
class TensorHeader:
    """What a tensor record says about its payload.

    Attributes:
        dtype: The type of the elements.
        shape: The length of each axis.
        offset: The position of the payload in the stream.
        nbytes: The length of the payload.
    """

    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class LayerHeader:
    """What a layer record says about its weight and its bias.

    Attributes:
        version: The record's version, as (major, minor, patch).
        type: The weight's type, such as "q4k" or "bf16".
        shape: The weight's shape, counted in values and not in packed bytes.
        offset: The position of the weight's main payload in the stream.
        nbytes: The bytes of the weight, including its scales.
        bias: The header of the bias, or None if there is no bias.
    """

    version: Version
    type: str
    shape: Shape
    offset: int
    nbytes: int
    bias: TensorHeader | None


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """A layer record that has been read.

    `write_layer(stream, layer.weight, layer.bias, layer.version)` writes the same bytes again.

    Attributes:
        version: The record's version, as (major, minor, patch).
        weight: The weight, still quantized. Its method `numpy` decodes it.
        bias: The bias, or None if there is no bias.
    """

    version: Version
    weight: Tensor
    bias: Array | None


@contextmanager
def _open_seeking_cursor(stream: BinaryIO) -> Iterator[Cursor]:
    """Give a cursor, and then leave the stream past the record, or where it was on an error."""
    name = name_stream(stream)
    if not is_seekable(stream):
        raise io.UnsupportedOperation(f"skipping a record seeks, which {name} cannot")
    start = stream.tell()
    final_position = start
    try:
        source = StreamSource(stream)
        cursor = Cursor(source, start, max(start, source.size))
        with locate_errors(name):
            yield cursor
        final_position = cursor.position
    finally:
        stream.seek(final_position)


def _make_buffer_cursor(buffer: Any, offset: int) -> Cursor:
    memory = MemorySource(as_bytes(buffer))
    offset = operator.index(offset)
    if not 0 <= offset <= memory.size:
        raise ArgumentError(f"the offset {offset:,} is outside the buffer of {memory.size:,} bytes")
    return Cursor(memory, offset, memory.size)


@contextmanager
def _open_cursor(source: Any) -> Iterator[Cursor]:
    """Give a cursor on a buffer, on a stream that can seek, or on one that cannot."""
    is_buffer = not hasattr(source, "read") or isinstance(source, mmap.mmap)
    if is_buffer:
        yield _make_buffer_cursor(source, 0)
    elif is_seekable(source):
        with _open_seeking_cursor(source) as cursor:
            yield cursor
    else:
        name = name_stream(source)
        with locate_errors(name):
            yield PipeCursor(source, name)


def _read_array(slot: Slot) -> Array:
    source, offset, nbytes = slot.span
    return to_array(source.view(offset, nbytes), slot.dtype, slot.shape)


def _load_layer(cursor: Cursor) -> Layer:
    version, weight, bias = parse_layer(cursor, Findings())
    loaded_weight = Stored.in_memory(weight.shape, weight.codec, weight.read_parts())
    loaded_bias = None if bias is None else _read_array(bias)
    return Layer(version, Tensor(loaded_weight), loaded_bias)


def _make_tensor_header(slot: Slot) -> TensorHeader:
    return TensorHeader(slot.dtype.numpy, slot.shape, slot.span.offset, slot.span.nbytes)


def _write_pieces(stream: BinaryIO, pieces: Iterable[Piece]) -> None:
    for chunk in stream_pieces(pieces):
        unwritten = chunk.data
        while unwritten:  # an unbuffered stream may take only a part
            count = stream.write(unwritten)
            if count is None:  # a stream that reports no count has taken everything
                count = len(unwritten)
            unwritten = unwritten[count:]


def read_tensor(source: Any) -> Array:
    """Read one tensor record.

    Args:
        source: A buffer that starts with the record, such as `bytes` or an `mmap`, or a binary
            stream that stands at it. A stream is left just past the record. After an error, a
            stream that can seek is left where it was.

    Returns:
        A numpy array. If the source is a buffer and the payload is aligned in it, the array is a
        read-only view of the buffer. Otherwise it is a copy.

    Raises:
        MalformedError: The record is cut short. The message names the field, and `offset` is
            where that starts.
        InvalidError: The length of its payload does not fit its dtype and shape.
        UnsupportedError: Its dtype is unknown or reserved.
        LimitError: It has too many axes or elements.
        TypeError: The source is neither a buffer nor a binary stream.
    """
    with _open_cursor(source) as cursor:
        return _read_array(parse_tensor(cursor))


def read_tensor_at(buffer: Any, offset: int) -> tuple[Array, int]:
    """Read the tensor record that starts at an offset of a buffer.

    Args:
        buffer: Anything that holds bytes, such as `bytes` or an `mmap`.
        offset: Where the record starts.

    Returns:
        The array, as `read_tensor` gives it, and the offset just past the record.

    Raises:
        UqffError: The record is faulty, in one of the ways that `read_tensor` lists. The error's
            `offset` counts from the start of the buffer.
        ValueError: The offset is outside the buffer.
        TypeError: `buffer` is not a buffer.
    """
    cursor = _make_buffer_cursor(buffer, offset)
    return _read_array(parse_tensor(cursor)), cursor.position


def skip_tensor(stream: BinaryIO) -> TensorHeader:
    """Seek past one tensor record without reading its payload.

    Args:
        stream: A binary stream that stands at the record. After an error it is left there.

    Returns:
        The record's dtype and shape, and where its payload lies.

    Raises:
        UqffError: The record is faulty, in one of the ways that `read_tensor` lists.
        io.UnsupportedOperation: The stream cannot seek.
    """
    with _open_seeking_cursor(stream) as cursor:
        return _make_tensor_header(parse_tensor(cursor))


def write_tensor(stream: BinaryIO, array: Any) -> None:
    """Write an array as one tensor record. If the array is refused, nothing is written.

    Args:
        stream: A binary stream. It need not be able to seek.
        array: A numpy array, a torch tensor or a dense `Tensor`, with any strides and byte order.

    Raises:
        UnsupportedError: No record can hold the array's dtype.
        LimitError: The length of an axis, or the size in bytes, does not fit into 32 bits.
        TypeError: `array` is not an array, or is quantized.
    """
    _write_pieces(stream, build_tensor_record(make_view(array)))


def read_layer(source: Any) -> Layer:
    """Read one layer record of any kind.

    A record with a newer minor version than 0.2 is read as 0.2.0, with a `UqffWarning`.

    Args:
        source: A buffer or a binary stream, as for `read_tensor`.

    Returns:
        The record's version, weight and bias. They stay usable after a stream is closed.

    Raises:
        MalformedError: The record is cut short. The message names the field, and `offset` is
            where that starts.
        InvalidError: Its arrays or its bias do not fit the weight's type and shape.
        UnsupportedError: Its major version, its kind or its type is unknown.
        LimitError: A shape or a group size is too large.
        TypeError: The source is neither a buffer nor a binary stream.
    """
    with _open_cursor(source) as cursor:
        return _load_layer(cursor)


def read_layer_at(buffer: Any, offset: int) -> tuple[Layer, int]:
    """Read the layer record that starts at an offset of a buffer.

    Args:
        buffer: Anything that holds bytes, such as `bytes` or an `mmap`.
        offset: Where the record starts.

    Returns:
        The layer, as `read_layer` gives it, and the offset just past the record.

    Raises:
        UqffError: The record is faulty, in one of the ways that `read_layer` lists. The error's
            `offset` counts from the start of the buffer.
        ValueError: The offset is outside the buffer.
        TypeError: `buffer` is not a buffer.
    """
    cursor = _make_buffer_cursor(buffer, offset)
    return _load_layer(cursor), cursor.position


def skip_layer(stream: BinaryIO) -> LayerHeader:
    """Seek past one layer record without reading its payloads.

    Args:
        stream: A binary stream that stands at the record. After an error it is left there.

    Returns:
        The record's version, and the type, shape and position of its weight and bias.

    Raises:
        UqffError: The record is faulty, in one of the ways that `read_layer` lists.
        io.UnsupportedOperation: The stream cannot seek.
    """
    with _open_seeking_cursor(stream) as cursor:
        version, weight, bias = parse_layer(cursor, Findings())
        return LayerHeader(
            version=version,
            type=weight.codec.name,
            shape=weight.shape,
            offset=weight.main.offset,
            nbytes=weight.nbytes,
            bias=None if bias is None else _make_tensor_header(bias),
        )


def write_layer(
    stream: BinaryIO, weight: Any, bias: Any = None, version: Version | None = None
) -> None:
    """Write one layer record. If the layer is refused, nothing is written.

    Args:
        stream: A binary stream. It need not be able to seek.
        weight: A `Tensor`, which keeps its type, or a numpy array or torch tensor, which becomes
            an unquantized layer.
        bias: An array with one value for each row of the weight, or None.
        version: The version to write, as (major, minor, patch). The default is the lowest one,
            from 0.1.2 up, that can hold the layer.

    Raises:
        UnsupportedError: That version, or every version, lacks the weight's type or a dtype.
        InvalidError: The shape of the bias does not fit the weight.
        LimitError: The length of an axis, or a size in bytes, does not fit into 32 bits.
        ValueError: `version` is not a version of the record format.
        TypeError: `weight` or `bias` is not an array, or the bias is quantized.
    """
    weight_view = make_view(weight)
    major, minor, patch = find_lowest_version(weight_view) if version is None else version
    bias_view = None if bias is None else make_view(bias)
    _write_pieces(stream, build_layer_record(weight_view, bias_view, (major, minor, patch)))
