"""Parsing records into views.

The fields of a record are read and checked. Its payloads are passed over, and only their positions
are kept, so that parsing costs the same for a layer of any size.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from uqff import limits
from uqff.core.model import Version
from uqff.core.view import Stored
from uqff.errors import Findings, UnsupportedError, locate_errors
from uqff.quant.dtypes import DTYPES, F32, U8
from uqff.records.cursors import Cursor
from uqff.records.families import (
    LAYOUTS,
    WEIGHT,
    Layout,
    Slot,
    check_bias,
    find_family,
    make_weight,
)
from uqff.records.fitting import check_payload_length
from uqff.records.schemas import LAYER_BODIES, LayerRecord, TensorRecord
from uqff.records.versions import DTYPE_SINCE, check_readable
from uqff.storage.source import Span


def _list_offsets(cursor: Cursor) -> dict[str, int]:
    """Return where each parsed field starts, by its path. A shape starts with its rank."""
    return {field.path.removesuffix(".rank"): field.offset for field in cursor.fields}


def _make_slot(record: Any, offsets: Mapping[str, int], prefix: str) -> Slot:
    """Check the fields of a parsed tensor record, whose paths start with `prefix`."""
    if record.dtype not in DTYPE_SINCE:
        # construct gives a name for a code that the schema lists, and a number for any other.
        cause = f"is reserved for {record.dtype}" if isinstance(record.dtype, str) else "is unknown"
        message = f"the dtype code {int(record.dtype)} {cause}; readable are 0 to 9"
        raise UnsupportedError("type-known", message, offset=offsets[f"{prefix}dtype"])
    dtype, shape = DTYPES[record.dtype], tuple(record.shape)
    with locate_errors(offset=offsets[f"{prefix}shape"]):
        limits.check_shape(shape)
    with locate_errors(offset=offsets[f"{prefix}byte_length"]):
        check_payload_length(dtype, shape, record.byte_length)
    return Slot(dtype, shape, record.data)


def parse_tensor(cursor: Cursor) -> Slot:
    """Parse the tensor record at the cursor, and move past it."""
    record = cursor.parse(TensorRecord)
    return _make_slot(record, _list_offsets(cursor), prefix="")


class ParsedLayer(NamedTuple):
    """A layer record whose payloads have not been read."""

    version: Version
    weight: Stored
    bias: Slot | None


def _make_weight_slots(body: Any, layout: Layout, offsets: Mapping[str, int]) -> dict[str, Slot]:
    if layout.flat:
        return {WEIGHT: Slot(U8, (body.data.nbytes,), body.data)}
    slots = {}
    for name in layout.arrays:
        array = body[name]
        if isinstance(array, Span):  # one of FP8's scales, which are bare floats
            slots[name] = Slot(F32, (), array)
        else:
            slots[name] = _make_slot(array, offsets, f"{name}.")
    return slots


def parse_layer(cursor: Cursor, findings: Findings, name: str | None = None) -> ParsedLayer:
    """Parse the layer record at the cursor, and move past it. `name` is given to its weight."""
    # The version and the kind are each checked before going on, because the bytes that follow an
    # unknown one cannot be judged.
    word = cursor.parse(LayerRecord.version)
    version = (word.major, word.minor, word.patch)
    with locate_errors(offset=cursor.fields[-1].offset):
        check_readable(version, findings)
    with locate_errors(offset=cursor.position):
        family = find_family(cursor.parse(LayerRecord.kind))
    body = cursor.parse(LAYER_BODIES[family])

    layout, offsets = LAYOUTS[family], _list_offsets(cursor)
    fields = {field: body[field] for field in layout.fields}
    weight = make_weight(family, fields, _make_weight_slots(body, layout, offsets), name, offsets)
    if not body.has_bias:
        return ParsedLayer(version, weight, None)
    bias = _make_slot(body.bias, offsets, "bias.")
    with locate_errors(offset=offsets["bias.shape"]):
        check_bias(weight, bias.shape)
    return ParsedLayer(version, weight, bias)
