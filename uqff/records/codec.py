"""Reading, skipping and writing single records, on buffers and streams."""

import io
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from uqff.core.model import Version
from uqff.core.plan import Piece, stream_pieces
from uqff.core.tensor import Tensor, make_view
from uqff.core.view import Stored
from uqff.errors import Findings, locate_errors
from uqff.quant.codec import Shape
from uqff.quant.dtypes import to_array
from uqff.records.building import layer_pieces, lowest_version, tensor_pieces
from uqff.records.families import Slot
from uqff.records.parsing import Cursor, PipeCursor, parse_layer, parse_tensor
from uqff.storage.buffers import Array, as_bytes
from uqff.storage.source import MemorySource, StreamSource, is_seekable, name_stream


@dataclass(frozen=True, slots=True)
class TensorHeader:
    dtype: np.dtype[Any]
    shape: Shape
    offset: int  # of the payload, as a position in the stream
    nbytes: int


@dataclass(frozen=True, slots=True)
class LayerHeader:
    version: Version
    type: str
    shape: Shape
    offset: int  # of the main payload, as a position in the stream
    nbytes: int  # of the weight, with its scales
    bias: TensorHeader | None


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """A layer record. `write_layer(stream, layer.weight, layer.bias, layer.version)` rebuilds its bytes."""

    version: Version
    weight: Tensor
    bias: Array | None


@contextmanager
def _seeking(stream: BinaryIO) -> Iterator[Cursor]:
    """Leave the stream just past the record, or where it was if the record is bad."""
    name = name_stream(stream)
    if not is_seekable(stream):
        raise io.UnsupportedOperation(f"skipping a record seeks, which {name} cannot")
    end = stream.tell()
    try:
        source = StreamSource(stream)
        cursor = Cursor(source, end, max(end, source.size))
        with locate_errors(name):
            yield cursor
        end = cursor.position
    finally:
        stream.seek(end)


@contextmanager
def _reading(source: Any) -> Iterator[Cursor]:
    if not hasattr(source, "read") or isinstance(source, mmap.mmap):
        memory = MemorySource(as_bytes(source))
        yield Cursor(memory, 0, memory.size)
    elif is_seekable(source):
        with _seeking(source) as cursor:
            yield cursor
    else:
        with locate_errors(name_stream(source)):
            yield PipeCursor(source, name_stream(source))


def _array(slot: Slot) -> Array:
    source, offset, nbytes = slot.span
    return to_array(source.view(offset, nbytes), slot.dtype, slot.shape)


def _header(slot: Slot) -> TensorHeader:
    return TensorHeader(slot.dtype.numpy, slot.shape, slot.span.offset, slot.span.nbytes)


def _write(stream: BinaryIO, pieces: Iterable[Piece]) -> None:
    for data in stream_pieces(pieces):
        rest = data.data
        while rest:  # an unbuffered stream may take a part only
            written = stream.write(rest)
            rest = rest[len(rest) if written is None else written :]


def read_tensor(source: Any) -> Array:
    """Read a tensor record. In a buffer, an aligned payload becomes a read-only view and any other a copy."""
    with _reading(source) as cursor:
        return _array(parse_tensor(cursor))


def skip_tensor(stream: BinaryIO) -> TensorHeader:
    """Seek past a tensor record, reading none of its payload."""
    with _seeking(stream) as cursor:
        return _header(parse_tensor(cursor))


def write_tensor(stream: BinaryIO, array: Any) -> None:
    """Write any array as a tensor record. One that is refused leaves the stream untouched."""
    _write(stream, tensor_pieces(make_view(array)))


def read_layer(source: Any) -> Layer:
    """Read a layer record of any kind."""
    with _reading(source) as cursor:
        version, weight, bias = parse_layer(cursor, Findings())
        loaded = Stored.in_memory(weight.shape, weight.codec, weight.read_parts())
        return Layer(version, Tensor(loaded), None if bias is None else _array(bias))


def skip_layer(stream: BinaryIO) -> LayerHeader:
    """Seek past a layer record, reading none of its payloads."""
    with _seeking(stream) as cursor:
        version, weight, bias = parse_layer(cursor, Findings())
        bias_header = None if bias is None else _header(bias)
        return LayerHeader(
            version, weight.codec.name, weight.shape, weight.main.offset, weight.nbytes, bias_header
        )


def write_layer(
    stream: BinaryIO, weight: Any, bias: Any = None, version: Version | None = None
) -> None:
    """Write a `Tensor`, or an array as an Unquant layer. The version defaults to the lowest that holds it."""
    view = make_view(weight)
    major, minor, patch = lowest_version(view) if version is None else version
    _write(
        stream, layer_pieces(view, None if bias is None else make_view(bias), (major, minor, patch))
    )
