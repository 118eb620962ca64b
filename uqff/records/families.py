"""What the contents of a UQFF layer mean, in every version of the format.

A layer belongs to a *family* of types, such as GGML or AFQ. The family fixes which integer *fields*
and which *arrays* the layer has. UQFF 0.x and 1.x store these in different ways but under the same
names, so both readers end in `make_weight`, and both writers start from its inverses,
`list_fields` and `list_arrays`.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from uqff import limits
from uqff.core.plan import PartOf
from uqff.core.view import Stored, View
from uqff.errors import InvalidError, UnsupportedError, locate_errors
from uqff.quant.afq import Afq
from uqff.quant.codec import Codec, Family, Part, Shape
from uqff.quant.dense import DATA, GGML_DENSE, Dense
from uqff.quant.dtypes import BF16, DTYPES, F16, F32, U8, U32, DType
from uqff.quant.f8q8 import F8q8
from uqff.quant.fp8 import Fp8
from uqff.quant.ggml import GGML_TYPES, Ggml
from uqff.quant.hqq import Hqq
from uqff.quant.mxfp4 import Mxfp4
from uqff.storage.source import Span

WEIGHT = "weight"
"""The name of the array that holds a layer's main payload."""

_GGML_CODES = tuple(sorted([*GGML_TYPES, *GGML_DENSE]))
_F8_E4M3_CODE = 9


_DENSE_CODECS = {name: Dense(dtype) for name, dtype in DTYPES.items()}  # Many views share each.


class Slot(NamedTuple):
    """An array in a file: the dtype and shape that the file declares, and where its bytes are."""

    dtype: DType
    shape: Shape
    span: Span

    def view(self, name: str | None = None) -> Stored:
        """View the array as a dense tensor."""
        return Stored(self.shape, _DENSE_CODECS[self.dtype.name], {DATA: self.span}, name)


class LayerArray(NamedTuple):
    """An array that is to be written: the dtype and shape to declare, and where its bytes are."""

    dtype: DType
    shape: Shape
    payload: PartOf


class Fields(dict[str, Any]):
    """A layer's integer fields by name. `offsets` says where in the file each lies, if known."""

    def __init__(self, values: Mapping[str, Any], offsets: Mapping[str, int]) -> None:
        super().__init__(values)
        self.offsets = offsets

    def locate_errors(self, name: str) -> AbstractContextManager[None]:
        """Return a context that blames one field for the errors raised within it."""
        return locate_errors(offset=self.offsets.get(name))

    def check_known(self, name: str, known: tuple[int, ...], what: str) -> None:
        """Check that a field has one of the known values."""
        with self.locate_errors(name):
            _check_known(self[name], known, what)


Slots: TypeAlias = Mapping[str, Slot]


def _check_known(value: int, known: tuple[int, ...], what: str) -> None:
    if value not in known:
        message = f"{what} is {value}; known are {', '.join(map(str, known))}"
        raise UnsupportedError("type-known", message)


def _find_scale_dtype(slots: Slots) -> DType:
    dtype = slots["scales"].dtype
    if dtype not in (F32, F16, BF16):
        raise InvalidError("layer-parts", f"its scales are {dtype.name}, not f32, f16 or bf16")
    return dtype


def _widen_rows(shape: Shape, factor: int) -> Shape:
    if not shape:
        raise InvalidError("layer-parts", "an array that must have rows is a scalar")
    return (*shape[:-1], shape[-1] * factor)


# Each of the following functions finds the codec and the shape of one family's weight.


def _identify_ggml(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    code = fields["dtype"]
    fields.check_known("dtype", _GGML_CODES, "the GGML type code")
    codec = GGML_TYPES.get(code) or Dense(GGML_DENSE[code], Family.GGML)
    return codec, tuple(fields["shape"])


def _identify_unquant(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    return Dense(slots[WEIGHT].dtype), slots[WEIGHT].shape


def _identify_hqq(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    with fields.locate_errors("group_size"):
        if not fields["group_size"]:
            raise InvalidError("layer-shape", "its HQQ group size is 0")
        limits.GROUP_SIZE.check(fields["group_size"])
    fields.check_known("bits", (1, 2, 3, 4, 8), "HQQ's bit width")
    scale_dtype = _find_scale_dtype(slots)
    fields.check_known("axis", (0, 1), "HQQ's axis")
    codec = Hqq(
        fields["bits"],
        fields["group_size"],
        scale_dtype,
        fields["axis"],
        fields["optimization_steps"],
        bool(fields["round_zeros"]),
        bool(fields["channel_wise"]),
    )
    return codec, tuple(fields["shape"])


def _identify_fp8(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    fields.check_known("dtype", (_F8_E4M3_CODE,), "FP8's dtype code")
    return Fp8(fields["dtype"]), slots[WEIGHT].shape


def _identify_afq(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    bits, group_size = fields["bits"], fields["group_size"]
    fields.check_known("bits", (2, 3, 4, 6, 8), "AFQ's bit width")
    fields.check_known("group_size", (32, 64, 128), "AFQ's group size")
    codec = Afq(bits, group_size, _find_scale_dtype(slots))
    return codec, _widen_rows(slots["scales"].shape, group_size)  # each group has one scale


def _identify_f8q8(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    return F8q8(), tuple(fields["shape"])


def _identify_mxfp4(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    return Mxfp4(), _widen_rows(slots[WEIGHT].shape, 2)  # each byte has two values


@dataclass(frozen=True, slots=True)
class Layout:
    """What the layers of one family consist of.

    Attributes:
        fields: The integer fields, each with the dtype that it has in UQFF 1.x. The field "shape"
            is a vector, and all others are scalars.
        arrays: The names of the arrays, in the order of the codec's parts.
        identify: Finds the weight's codec and shape from the fields and arrays.
        flat: Whether the only array is a plain run of bytes, without a dtype or shape of its own.
    """

    fields: Mapping[str, DType]
    arrays: tuple[str, ...]
    identify: Callable[[Fields, Slots], tuple[Codec, Shape]]
    flat: bool = False


LAYOUTS = {
    Family.GGML: Layout({"dtype": U32, "shape": U32}, (WEIGHT,), _identify_ggml, flat=True),
    Family.UNQUANT: Layout({}, (WEIGHT,), _identify_unquant),
    Family.HQQ: Layout(
        {
            "shape": U32,
            "bits": U8,
            "group_size": U32,
            "axis": U8,
            "optimization_steps": U32,
            "round_zeros": U8,
            "channel_wise": U8,
        },
        (WEIGHT, "scales", "zeros"),
        _identify_hqq,
    ),
    Family.FP8: Layout(
        {"dtype": U32}, (WEIGHT, "dequant_w_scale", "dequant_x_scale", "quant_scale"), _identify_fp8
    ),
    Family.AFQ: Layout({"bits": U8, "group_size": U8}, (WEIGHT, "scales", "biases"), _identify_afq),
    Family.F8Q8: Layout({"num_blocks": U32, "shape": U32}, (WEIGHT,), _identify_f8q8, flat=True),
    Family.MXFP4: Layout({}, (WEIGHT, "scales"), _identify_mxfp4),
}


def find_family(kind: int) -> Family:
    """Return the family that a file means by this layer kind."""
    _check_known(kind, tuple(Family), "the layer kind")
    return Family(kind)


def _check_array(name: str, slot: Slot, part: Part, flat: bool, weight: str) -> None:
    """Check that an array is what the codec's part needs. `weight` is described for messages."""
    if flat and slot.dtype == U8:
        if slot.span.nbytes != part.nbytes:
            message = (
                f"its payload has {slot.span.nbytes:,} bytes, and {weight} needs {part.nbytes:,}"
            )
            raise InvalidError("payload-length", message)
    elif flat or slot.dtype != part.dtype or slot.shape != part.shape:
        found = f"{slot.dtype.name} {list(slot.shape)}"
        needed = "u8" if flat else f"{part.dtype.name} {list(part.shape)}"
        message = f"its {name} array is {found}, and {weight} needs {needed}"
        raise InvalidError("layer-parts", message)


def make_weight(
    family: Family,
    values: Mapping[str, Any],
    slots: Slots,
    name: str | None = None,
    offsets: Mapping[str, int] | None = None,
) -> Stored:
    """Make the view of a layer's weight, after checking each array against its type and shape.

    `values` are the layer's fields, and `offsets` their places in the file, for errors.
    """
    layout, fields = LAYOUTS[family], Fields(values, offsets or {})
    codec, shape = layout.identify(fields, slots)
    with fields.locate_errors("shape"):
        limits.check_shape(shape)
        if cause := codec.find_misfit(shape):
            message = f"{codec.name} cannot hold the shape {list(shape)}: {cause}"
            raise InvalidError("layer-shape", message)

    description = f"{codec.name} of shape {list(shape)}"
    spans = {}
    for array, (part_name, part) in zip(layout.arrays, codec.parts(shape).items(), strict=True):
        with fields.locate_errors("shape"):
            _check_array(array, slots[array], part, layout.flat, description)
        spans[part_name] = slots[array].span
    weight = Stored(shape, codec, spans, name)

    declared_blocks = fields.get("num_blocks")
    if declared_blocks is not None and declared_blocks != weight.block_count:
        message = (
            f"it declares {declared_blocks:,} blocks, and its shape needs {weight.block_count:,}"
        )
        raise InvalidError("payload-length", message, offset=fields.offsets.get("num_blocks"))
    return weight


def check_bias(weight: View, bias: Shape) -> None:
    """Check that a bias of this shape has one value for each row of the weight."""
    if bias == weight.shape[:-1]:
        return
    # The bias of a norm or a convolution runs along the first axis. mistral.rs does not store
    # these as layers, but a model that was saved through our library may.
    if weight.codec.family == Family.UNQUANT and bias == weight.shape[:1]:
        return
    message = (
        f"its bias has the shape {list(bias)}, "
        f"and a weight of {list(weight.shape)} needs one for each row"
    )
    raise InvalidError("bias-shape", message)


def is_storable(codec: Codec) -> bool:
    """Tell whether a UQFF layer can hold the type. GGUF has some types that it cannot."""
    return isinstance(codec, Dense | Ggml | Hqq | Fp8 | Afq | F8q8 | Mxfp4)


def check_u32(value: Any, what: str, tensor: str | None) -> None:
    """Refuse a number that is too large for the 32 bits that UQFF has for it."""
    limits.Limit("fits-u32", what, 2**32 - 1).check(value, tensor=tensor)


def _find_dtype_code(codec: Codec) -> int | None:
    """Return the field `dtype`. FP8 has a tensor record's code there, and GGML has its own."""
    if isinstance(codec, Fp8):
        return codec.dtype_code
    if isinstance(codec, Dense):
        return next((code for code, dtype in GGML_DENSE.items() if dtype == codec.dtype), None)
    return codec.code if isinstance(codec, Ggml) else None


def _compute_field(weight: View, name: str) -> Any:
    if name == "shape":
        return list(weight.shape)
    if name == "num_blocks":
        return weight.block_count
    if name == "dtype":
        return _find_dtype_code(weight.codec)
    return int(getattr(weight.codec, name))  # the other fields are named as the codec's settings


def list_fields(weight: View) -> dict[str, Any]:
    """Return the integer fields of the layer that stores this weight."""
    codec = weight.codec
    if not is_storable(codec):
        message = f"UQFF has no layer of the type {codec.name}"
        raise UnsupportedError("type-known", message, tensor=weight.name)
    fields = {name: _compute_field(weight, name) for name in LAYOUTS[codec.family].fields}
    for name, value in fields.items():
        largest = max(value, default=0) if name == "shape" else value
        check_u32(largest, f"the field {name}", weight.name)
    return fields


def list_arrays(weight: View) -> dict[str, LayerArray]:
    """Return the arrays of the layer that stores this weight."""
    layout = LAYOUTS[weight.codec.family]
    arrays = {}
    for name, (part_name, part) in zip(layout.arrays, weight.parts.items(), strict=True):
        payload = PartOf(weight, part_name)
        if layout.flat:
            arrays[name] = LayerArray(U8, (part.nbytes,), payload)
        else:
            arrays[name] = LayerArray(part.dtype, part.shape, payload)
    return arrays
