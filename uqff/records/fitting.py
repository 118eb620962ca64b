"""Checking that the values given to a schema's `build` fit together.

A type code that we do not know is let through, since nothing can be said of its size.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from uqff.errors import InvalidError, UnsupportedError
from uqff.quant.codec import Family, Shape
from uqff.quant.dtypes import DTYPES, F32, U8, DType
from uqff.records.families import LAYOUTS, WEIGHT, Slot, check_bias, make_weight
from uqff.records.fields import measure_payload
from uqff.storage.buffers import allocate
from uqff.storage.source import MemorySource, Span

DTYPE_NAMES = (
    *("u8", "u32", "i32", "i64", "f16", "bf16", "f32", "f64", "i16", "f8_e4m3"),
    *("f6_e2m3", "f6_e3m2", "f4", "f8_e8m0"),
)
"""The dtypes of a tensor record, in the order of their codes. The last four are only reserved."""

_NOWHERE = MemorySource(allocate(0))  # the checks need the lengths of payloads, not their bytes


def check_payload_length(dtype: DType, shape: Shape, nbytes: int) -> None:
    """Check that a tensor record's payload has the length that its dtype and shape call for."""
    needed = dtype.nbytes(math.prod(shape))
    if nbytes != needed:
        message = (
            f"its payload has {nbytes:,} bytes, "
            f"and {dtype.name} of shape {list(shape)} needs {needed:,}"
        )
        raise InvalidError("payload-length", message)


def _make_slot(dtype: DType, shape: Shape, payload: Any) -> Slot:
    return Slot(dtype, shape, Span(_NOWHERE, 0, measure_payload(payload)))


def _make_record_slot(record: Mapping[str, Any]) -> Slot:
    """Describe a tensor record, whose dtype may be given by its name or by its code."""
    names_by_code = dict(enumerate(DTYPE_NAMES))
    name = names_by_code.get(record["dtype"], record["dtype"])
    if name not in DTYPE_NAMES:
        raise UnsupportedError("type-known", f"the dtype {name!r} is unknown")
    return _make_slot(DTYPES[name], tuple(record["shape"]), record["data"])


def check_tensor_values(record: Mapping[str, Any]) -> None:
    """Refuse a tensor record whose data does not fit its dtype and shape."""
    with contextlib.suppress(UnsupportedError):
        dtype, shape, span = _make_record_slot(record)
        check_payload_length(dtype, shape, span.nbytes)


def _make_weight_slots(family: Family, body: Mapping[str, Any]) -> dict[str, Slot]:
    layout = LAYOUTS[family]
    if layout.flat:
        return {WEIGHT: _make_slot(U8, (measure_payload(body["data"]),), body["data"])}
    slots = {}
    for name in layout.arrays:
        if isinstance(body[name], Mapping):
            slots[name] = _make_record_slot(body[name])
        else:  # one of FP8's scales, which are bare floats
            slots[name] = _make_slot(F32, (), body[name])
        check_payload_length(slots[name].dtype, slots[name].shape, slots[name].span.nbytes)
    return slots


def check_layer_values(family: Family, body: Mapping[str, Any]) -> None:
    """Refuse a layer whose arrays or bias do not fit its type and shape."""
    bias = body.get("bias")
    if body.get("has_bias") and bias is None:
        raise InvalidError("bias-shape", "has_bias is set, and no bias is given")
    # The count of blocks is computed while building, so any that is given does not matter.
    fields = {name: body[name] for name in LAYOUTS[family].fields if name != "num_blocks"}
    with contextlib.suppress(UnsupportedError):
        weight = make_weight(family, fields, _make_weight_slots(family, body))
        if bias is not None and body.get("has_bias", True):
            check_bias(weight, tuple(bias["shape"]))
