"""Building the bytes of records from views.

A record comes back as a list of pieces. Its fields are bytes, but each payload is only a reference
to a part of a view. So the length of a record is known before any weight is read.
"""

from typing import Any

from uqff import limits
from uqff.core.model import Version
from uqff.core.plan import PartOf, Piece, measure_piece
from uqff.core.view import View
from uqff.errors import ArgumentError, UnsupportedError
from uqff.quant.codec import Family
from uqff.quant.dense import DATA
from uqff.records.families import (
    LAYOUTS,
    WEIGHT,
    LayerArray,
    check_bias,
    check_u32,
    list_arrays,
    list_fields,
)
from uqff.records.schemas import LayerRecord, TensorRecord
from uqff.records.versions import DEFAULT, DTYPE_SINCE, KIND_SINCE, NEWEST, VERSIONS, format_version


class _PieceCollector:
    """A stream for construct to build into, which keeps what it is given as pieces."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def write(self, data: bytes) -> int:
        if self.pieces and isinstance(self.pieces[-1], bytes):
            self.pieces[-1] += data
        else:
            self.pieces.append(data)
        return len(data)

    def put_payload(self, payload: PartOf) -> None:
        self.pieces.append(payload)


def _build_pieces(schema: Any, fields: dict[str, Any]) -> list[Piece]:
    collector = _PieceCollector()
    schema.build_stream(fields, collector)
    return collector.pieces


def _check_version_holds(
    version: Version, what: str, since: Version | None, tensor: str | None
) -> None:
    """Check that `version` has `what`, which came with the version `since`, or never if None."""
    if since is None:
        raise UnsupportedError("type-known", f"no UQFF record holds {what}", tensor=tensor)
    if since > version:
        message = (
            f"UQFF {format_version(version)} lacks {what}, which came with {format_version(since)}"
        )
        raise UnsupportedError("version-holds", message, tensor=tensor)


def _describe_array(array: LayerArray, version: Version) -> dict[str, Any]:
    """Return the fields of the tensor record for an array."""
    dtype, shape, payload = array
    tensor = payload.view.name
    _check_version_holds(version, f"the dtype {dtype.name}", DTYPE_SINCE.get(dtype.name), tensor)
    limits.check_shape(shape)
    check_u32(max(shape, default=0), "a dimension", tensor)
    check_u32(measure_piece(payload), "the size in bytes", tensor)
    return {"dtype": dtype.name, "shape": list(shape), "data": payload}


def _describe_dense_view(view: View, version: Version) -> dict[str, Any]:
    if not view.is_dense:
        raise TypeError(f"a tensor record holds plain elements, not {view.codec.name}")
    return _describe_array(LayerArray(view.dtype, view.shape, PartOf(view, DATA)), version)


def build_tensor_record(view: View) -> list[Piece]:
    """Build the tensor record of a dense view."""
    return _build_pieces(TensorRecord, _describe_dense_view(view, NEWEST))


def find_lowest_version(weight: View) -> Version:
    """Return the lowest version, from 0.1.2 up, that can hold a layer with this weight.

    Only the layer's kind matters, since 0.1.2 has every dtype that a record can have.
    """
    return max(DEFAULT, KIND_SINCE[weight.codec.family])


def _check_writable(version: Version) -> None:
    """Take any 0.x from 0.1.0 up, so that a record with a newer minor can be written back."""
    fits_version_word = all(0 <= number < 256 for number in version)
    if version[0] != 0 or version < VERSIONS[0] or not fits_version_word:
        known = ", ".join(map(format_version, VERSIONS))
        raise ArgumentError(f"records have the versions {known}, not {format_version(version)}")


def _describe_weight(weight: View, version: Version) -> dict[str, Any]:
    """Return the fields of a layer's body, apart from its bias."""
    family = weight.codec.family
    body = list_fields(weight)
    _check_version_holds(version, f"the type {weight.codec.name}", KIND_SINCE[family], weight.name)
    limits.check_shape(weight.shape)
    for name, array in list_arrays(weight).items():
        if LAYOUTS[family].flat:
            check_u32(measure_piece(array.payload), "the size in bytes", weight.name)
            body["data"] = array.payload
        elif family == Family.FP8 and name != WEIGHT:
            body[name] = array.payload  # FP8's scales are bare floats, not tensor records
        else:
            body[name] = _describe_array(array, version)
    return body


def build_layer_record(weight: View, bias: View | None, version: Version) -> list[Piece]:
    """Build a layer record of the given version."""
    _check_writable(version)
    body = _describe_weight(weight, version)
    if bias is not None:
        check_bias(weight, bias.shape)
        body["bias"] = _describe_dense_view(bias, version)
    major, minor, patch = version
    record = {
        "version": {"major": major, "minor": minor, "patch": patch},
        "kind": int(weight.codec.family),
        "body": body,
    }
    return _build_pieces(LayerRecord, record)
