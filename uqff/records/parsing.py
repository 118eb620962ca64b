"""From record bytes to views. Payloads are passed over and only their places kept."""

import math
from typing import Any, BinaryIO, NamedTuple

import construct as cs

from uqff import limits
from uqff.core.model import Version
from uqff.core.view import Stored
from uqff.errors import Findings, InvalidError, MalformedError, UnsupportedError
from uqff.quant.dtypes import DTYPES, F32, U8
from uqff.records import schemas
from uqff.records.families import LAYOUTS, WEIGHT, Slot, check_bias, family_of, resolve
from uqff.records.versions import DTYPE_SINCE, check_readable
from uqff.storage.buffers import aligned_copy, as_bytes
from uqff.storage.source import MemorySource, Source, Span


def _cut_short(wanted: int, left: int) -> MalformedError:
    return MalformedError(
        "record-complete",
        f"the record is cut short: it needs {wanted:,} more bytes, and has {left:,}",
    )


class Cursor:
    """Reads the fields of records from a range of a source."""

    def __init__(self, source: Source, start: int, stop: int) -> None:
        self.source, self.position, self.stop = source, start, stop
        self.error: Exception | None = None

    def take_payload(self, nbytes: int) -> Span:
        if nbytes > self.stop - self.position:
            raise _cut_short(nbytes, self.stop - self.position)
        self.position += nbytes
        return Span(self.source, self.position - nbytes, nbytes)

    def read(self, nbytes: int) -> bytes:
        try:
            return self.take_payload(nbytes).read_bytes()
        except Exception as error:  # construct would turn it into its own error and lose the cause
            self.error = error
            raise


class PipeCursor(Cursor):
    """The same over a stream that cannot seek, whose payloads have to be read on the way."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream, self.name, self.error = stream, name, None

    def take_payload(self, nbytes: int) -> Span:
        data = bytearray()  # grown as bytes arrive, since the length is only a claim
        while len(data) < nbytes:
            if not (chunk := self.stream.read(min(nbytes - len(data), 1 << 22))):
                raise _cut_short(nbytes, len(data))
            data += chunk
        return Span(MemorySource(aligned_copy(as_bytes(data)), self.name), 0, nbytes)


def _parse(schema: Any, cursor: Cursor) -> Any:
    try:
        return schema.parse_stream(cursor)
    except cs.ConstructError as error:
        raise cursor.error or MalformedError("record-complete", str(error)) from None


def _slot(record: Any) -> Slot:
    if record.dtype not in DTYPE_SINCE:
        cause = f"is reserved for {record.dtype}" if isinstance(record.dtype, str) else "is unknown"
        raise UnsupportedError(
            "type-known", f"the dtype code {int(record.dtype)} {cause}; readable are 0 to 9"
        )
    dtype, shape = DTYPES[record.dtype], tuple(record.shape)
    limits.check_shape(shape)
    if (needed := dtype.nbytes(math.prod(shape))) != record.byte_length:
        message = f"it declares {record.byte_length:,} bytes, and {dtype.name} of shape {list(shape)} needs {needed:,}"
        raise InvalidError("payload-length", message)
    return Slot(dtype, shape, record.data)


def parse_tensor(cursor: Cursor) -> Slot:
    return _slot(_parse(schemas.TensorRecord, cursor))


class ParsedLayer(NamedTuple):
    version: Version
    weight: Stored
    bias: Slot | None


def parse_layer(cursor: Cursor, findings: Findings, name: str | None = None) -> ParsedLayer:
    # Taken in three steps, since what follows another version's word or an unknown kind cannot be judged.
    word = _parse(schemas.LayerRecord.version, cursor)
    version = (word.major, word.minor, word.patch)
    check_readable(version, findings)
    family = family_of(_parse(schemas.LayerRecord.kind, cursor))
    body, layout = _parse(schemas.LAYER_BODIES[family], cursor), LAYOUTS[family]
    if layout.flat:
        slots = {WEIGHT: Slot(U8, (body.data.nbytes,), body.data)}
    else:
        arrays = {array: body[array] for array in layout.arrays}
        slots = {
            key: Slot(F32, (), got) if isinstance(got, Span) else _slot(got)
            for key, got in arrays.items()
        }
    weight = resolve(family, {field: body[field] for field in layout.fields}, slots, name)
    bias = _slot(body.bias) if body.has_bias else None
    if bias is not None:
        check_bias(weight, bias.shape)
    return ParsedLayer(version, weight, bias)
