"""Parsing records into views.

The fields of a record are read and checked. Its payloads are passed over, and only their positions
are kept, so that parsing costs the same for a layer of any size.
"""

import math
from typing import Any, BinaryIO, NamedTuple

import construct as cs

from uqff import limits
from uqff.core.model import Version
from uqff.core.view import Stored
from uqff.errors import Findings, InvalidError, MalformedError, UnsupportedError
from uqff.quant.dtypes import DTYPES, F32, U8
from uqff.records.families import (
    LAYOUTS,
    WEIGHT,
    Layout,
    Slot,
    check_bias,
    find_family,
    make_weight,
)
from uqff.records.schemas import LAYER_BODIES, LayerRecord, TensorRecord
from uqff.records.versions import DTYPE_SINCE, check_readable
from uqff.storage.buffers import aligned_copy, as_bytes
from uqff.storage.source import MemorySource, Source, Span

_PIPE_READ_NBYTES = 1 << 22


def _make_cut_short_error(needed: int, available: int) -> MalformedError:
    message = f"the record is cut short: it needs {needed:,} more bytes, and has {available:,}"
    return MalformedError("record-complete", message)


class Cursor:
    """A position within a range of a source, as a stream that construct can parse."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self.source = source
        self.position = start
        self.stop = stop
        self._read_error: Exception | None = None

    def take_payload(self, nbytes: int) -> Span:
        """Move past the next bytes without reading them, and return where they are."""
        start = self.position
        if nbytes > self.stop - start:
            raise _make_cut_short_error(nbytes, self.stop - start)
        self.position += nbytes
        return Span(self.source, start, nbytes)

    def read(self, nbytes: int) -> bytes:
        try:
            return self.take_payload(nbytes).read_bytes()
        except Exception as error:
            # construct replaces any error of a stream with its own, so `parse` needs the cause.
            self._read_error = error
            raise

    def parse(self, schema: Any) -> Any:
        """Parse the next bytes with a construct schema."""
        try:
            return schema.parse_stream(self)
        except cs.ConstructError as error:
            raise self._read_error or MalformedError("record-complete", str(error)) from None


class PipeCursor(Cursor):
    """A cursor on a stream that cannot seek. It has to read each payload into memory."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream = stream
        self.name = name
        self._read_error = None

    def take_payload(self, nbytes: int) -> Span:
        data = bytearray()  # it grows as bytes arrive, since the length is only a claim
        while len(data) < nbytes:
            chunk = self.stream.read(min(nbytes - len(data), _PIPE_READ_NBYTES))
            if not chunk:
                raise _make_cut_short_error(nbytes, len(data))
            data += chunk
        return Span(MemorySource(aligned_copy(as_bytes(data)), self.name), 0, nbytes)


def _make_slot(record: Any) -> Slot:
    """Check the fields of a parsed tensor record against each other."""
    if record.dtype not in DTYPE_SINCE:
        # construct gives a name for a code that the schema lists, and a number for any other.
        cause = f"is reserved for {record.dtype}" if isinstance(record.dtype, str) else "is unknown"
        message = f"the dtype code {int(record.dtype)} {cause}; readable are 0 to 9"
        raise UnsupportedError("type-known", message)
    dtype, shape = DTYPES[record.dtype], tuple(record.shape)
    limits.check_shape(shape)
    needed = dtype.nbytes(math.prod(shape))
    if record.byte_length != needed:
        message = (
            f"it declares {record.byte_length:,} bytes, "
            f"and {dtype.name} of shape {list(shape)} needs {needed:,}"
        )
        raise InvalidError("payload-length", message)
    return Slot(dtype, shape, record.data)


def parse_tensor(cursor: Cursor) -> Slot:
    """Parse the tensor record at the cursor, and move past it."""
    return _make_slot(cursor.parse(TensorRecord))


class ParsedLayer(NamedTuple):
    """A layer record whose payloads have not been read."""

    version: Version
    weight: Stored
    bias: Slot | None


def _make_weight_slots(body: Any, layout: Layout) -> dict[str, Slot]:
    if layout.flat:
        return {WEIGHT: Slot(U8, (body.data.nbytes,), body.data)}
    slots = {}
    for name in layout.arrays:
        array = body[name]
        is_bare_float = isinstance(array, Span)  # as FP8's scales are
        slots[name] = Slot(F32, (), array) if is_bare_float else _make_slot(array)
    return slots


def parse_layer(cursor: Cursor, findings: Findings, name: str | None = None) -> ParsedLayer:
    """Parse the layer record at the cursor, and move past it. `name` is given to its weight."""
    # The version and the kind are each checked before going on, because the bytes that follow an
    # unknown one cannot be judged.
    word = cursor.parse(LayerRecord.version)
    version = (word.major, word.minor, word.patch)
    check_readable(version, findings)
    family = find_family(cursor.parse(LayerRecord.kind))
    body = cursor.parse(LAYER_BODIES[family])

    layout = LAYOUTS[family]
    fields = {field: body[field] for field in layout.fields}
    weight = make_weight(family, fields, _make_weight_slots(body, layout), name)
    if not body.has_bias:
        return ParsedLayer(version, weight, None)
    bias = _make_slot(body.bias)
    check_bias(weight, bias.shape)
    return ParsedLayer(version, weight, bias)
