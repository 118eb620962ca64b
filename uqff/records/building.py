"""From views to record bytes. Payloads stay references, so a record's layout is known before any weight is read."""

from typing import Any

from uqff import limits
from uqff.core.model import Version
from uqff.core.plan import PartOf, Piece, measure_piece
from uqff.core.view import View
from uqff.errors import ArgumentError, UnsupportedError
from uqff.quant.codec import Family, Shape
from uqff.quant.dense import DATA
from uqff.quant.dtypes import DType
from uqff.records import schemas
from uqff.records.families import LAYOUTS, WEIGHT, arrays_of, check_bias, check_u32, fields_of
from uqff.records.versions import DEFAULT, DTYPE_SINCE, KIND_SINCE, NEWEST, VERSIONS, format_version


class _Pieces:
    """A stream that keeps what is built as pieces."""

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


def _build(schema: Any, value: dict[str, Any]) -> list[Piece]:
    stream = _Pieces()
    schema.build_stream(value, stream)
    return stream.pieces


def _require(since: Version | None, version: Version, what: str, tensor: str | None) -> None:
    if since is None:
        raise UnsupportedError("type-known", f"no UQFF record holds {what}", tensor=tensor)
    if since > version:
        message = (
            f"UQFF {format_version(version)} lacks {what}, which came with {format_version(since)}"
        )
        raise UnsupportedError("version-holds", message, tensor=tensor)


def _tensor(dtype: DType, shape: Shape, payload: PartOf, version: Version) -> dict[str, Any]:
    name = payload.view.name
    _require(DTYPE_SINCE.get(dtype.name), version, f"the dtype {dtype.name}", name)
    limits.check_shape(shape)
    check_u32(max(shape, default=0), "a dimension", name)
    check_u32(measure_piece(payload), "the size in bytes", name)
    return {
        "byte_length": measure_piece(payload),
        "dtype": dtype.name,
        "shape": list(shape),
        "data": payload,
    }


def _dense(view: View, version: Version) -> dict[str, Any]:
    if not view.is_dense:
        raise TypeError(f"a tensor record holds plain elements, not {view.codec.name}")
    return _tensor(view.dtype, view.shape, PartOf(view, DATA), version)


def tensor_pieces(view: View) -> list[Piece]:
    return _build(schemas.TensorRecord, _dense(view, NEWEST))


def lowest_version(weight: View) -> Version:
    """The lowest version, from 0.1.2 up, that holds the layer. Every dtype that a record can have is in 0.1.2."""
    return max(DEFAULT, KIND_SINCE[weight.codec.family])


def layer_pieces(weight: View, bias: View | None, version: Version) -> list[Piece]:
    if version[0] != 0 or version < VERSIONS[0] or not all(0 <= number < 256 for number in version):
        raise ArgumentError(
            f"records have the versions {', '.join(map(format_version, VERSIONS))}, not {format_version(version)}"
        )
    family = weight.codec.family
    body = fields_of(weight)
    _require(KIND_SINCE[family], version, f"the type {weight.codec.name}", weight.name)
    limits.check_shape(weight.shape)
    for array, (dtype, shape, payload) in arrays_of(weight).items():
        if LAYOUTS[family].flat:
            check_u32(measure_piece(payload), "the size in bytes", weight.name)
            body |= {"data_length": measure_piece(payload), "data": payload}
        else:
            inline = family == Family.FP8 and array != WEIGHT
            body[array] = payload if inline else _tensor(dtype, shape, payload, version)
    if bias is not None:
        check_bias(weight, bias.shape)
    body |= {"has_bias": bias is not None, "bias": None if bias is None else _dense(bias, version)}
    word = dict(zip(("major", "minor", "patch"), version, strict=True))
    return _build(schemas.LayerRecord, {"version": word, "kind": int(family), "body": body})
