"""What a layer's fields mean. UQFF 0.x and 1.x store the same fields and arrays, under the same names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from uqff import limits
from uqff.core.plan import PartOf
from uqff.core.view import Stored, View
from uqff.errors import InvalidError, UnsupportedError
from uqff.quant.afq import Afq
from uqff.quant.codec import Codec, Family, Shape
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.dtypes import BF16, F16, F32, U8, U32, DType
from uqff.quant.f8q8 import F8q8
from uqff.quant.fp8 import Fp8
from uqff.quant.ggml import GGML_TYPES, Ggml
from uqff.quant.hqq import Hqq
from uqff.quant.mxfp4 import Mxfp4
from uqff.storage.source import Span

WEIGHT = "weight"
"""What files call a layer's main payload."""


class Slot(NamedTuple):
    """An array as a file declares it."""

    dtype: DType
    shape: Shape
    span: Span

    def view(self, name: str | None = None) -> Stored:
        return Stored(self.shape, Dense(self.dtype), {"data": self.span}, name)


Fields: TypeAlias = Mapping[str, Any]
Slots: TypeAlias = Mapping[str, Slot]


def _one_of(value: int, allowed: tuple[int, ...], what: str) -> int:
    if value not in allowed:
        raise UnsupportedError(
            "type-known", f"{what} is {value}; known are {', '.join(map(str, allowed))}"
        )
    return value


def _scale_dtype(slots: Slots) -> DType:
    if (dtype := slots["scales"].dtype) not in (F32, F16, BF16):
        raise InvalidError("layer-parts", f"its scales are {dtype.name}, not f32, f16 or bf16")
    return dtype


def _widened(shape: Shape, factor: int) -> Shape:
    if not shape:
        raise InvalidError("layer-parts", "an array that must have rows is a scalar")
    return (*shape[:-1], shape[-1] * factor)


def ggml_codec(code: int) -> Codec:
    _one_of(code, tuple(sorted([*GGML_TYPES, *GGML_DENSE])), "the GGML type code")
    return GGML_TYPES.get(code) or Dense(GGML_DENSE[code], Family.GGML)


def _hqq(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    if not fields["group_size"]:
        raise InvalidError("layer-shape", "its HQQ group size is 0")
    limits.GROUP_SIZE.check(fields["group_size"])
    codec = Hqq(
        _one_of(fields["bits"], (1, 2, 3, 4, 8), "HQQ's bit width"),
        fields["group_size"],
        _scale_dtype(slots),
        _one_of(fields["axis"], (0, 1), "HQQ's axis"),
        fields["optimization_steps"],
        bool(fields["round_zeros"]),
        bool(fields["channel_wise"]),
    )
    return codec, tuple(fields["shape"])


def _afq(fields: Fields, slots: Slots) -> tuple[Codec, Shape]:
    bits = _one_of(fields["bits"], (2, 3, 4, 6, 8), "AFQ's bit width")
    group_size = _one_of(fields["group_size"], (32, 64, 128), "AFQ's group size")
    return Afq(bits, group_size, _scale_dtype(slots)), _widened(slots["scales"].shape, group_size)


@dataclass(frozen=True, slots=True)
class Layout:
    fields: Mapping[
        str, DType
    ]  # integers, with their width in 1.x; "shape" is a vector and the others are scalars
    arrays: tuple[str, ...]
    resolve: Callable[[Fields, Slots], tuple[Codec, Shape]]
    flat: bool = False  # whether the main payload is a plain run of bytes


LAYOUTS = {
    Family.GGML: Layout(
        {"dtype": U32, "shape": U32},
        (WEIGHT,),
        lambda fields, _: (ggml_codec(fields["dtype"]), tuple(fields["shape"])),
        flat=True,
    ),
    Family.UNQUANT: Layout(
        {}, (WEIGHT,), lambda _, slots: (Dense(slots[WEIGHT].dtype), slots[WEIGHT].shape)
    ),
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
        _hqq,
    ),
    Family.FP8: Layout(
        {"dtype": U32},
        (WEIGHT, "dequant_w_scale", "dequant_x_scale", "quant_scale"),
        lambda fields, slots: (
            Fp8(_one_of(fields["dtype"], (9,), "FP8's dtype code")),
            slots[WEIGHT].shape,
        ),
    ),
    Family.AFQ: Layout({"bits": U8, "group_size": U8}, (WEIGHT, "scales", "biases"), _afq),
    Family.F8Q8: Layout(
        {"num_blocks": U32, "shape": U32},
        (WEIGHT,),
        lambda fields, _: (F8q8(), tuple(fields["shape"])),
        flat=True,
    ),
    Family.MXFP4: Layout(
        {}, (WEIGHT, "scales"), lambda _, slots: (Mxfp4(), _widened(slots[WEIGHT].shape, 2))
    ),
}


def family_of(kind: int) -> Family:
    return Family(_one_of(kind, tuple(Family), "the layer kind"))


def resolve(family: Family, fields: Fields, slots: Slots, name: str | None = None) -> Stored:
    """Make a layer's weight, having checked that every array is what its type and shape need."""
    layout = LAYOUTS[family]
    codec, shape = layout.resolve(fields, slots)
    limits.check_shape(shape)
    if cause := codec.find_misfit(shape):
        raise InvalidError(
            "layer-shape", f"{codec.name} cannot hold the shape {list(shape)}: {cause}"
        )
    spans = {}
    for array, (part_name, part) in zip(layout.arrays, codec.parts(shape).items(), strict=True):
        slot, needs = slots[array], f"{codec.name} of shape {list(shape)} needs"
        if layout.flat and slot.dtype == U8:
            if slot.span.nbytes != part.nbytes:
                message = f"its payload has {slot.span.nbytes:,} bytes, and {needs} {part.nbytes:,}"
                raise InvalidError("payload-length", message)
        elif layout.flat or (slot.dtype, slot.shape) != (part.dtype, part.shape):
            expected = "u8" if layout.flat else f"{part.dtype.name} {list(part.shape)}"
            found = f"{slot.dtype.name} {list(slot.shape)}"
            raise InvalidError(
                "layer-parts", f"its {array} array is {found}, and {needs} {expected}"
            )
        spans[part_name] = slot.span
    view = Stored(shape, codec, spans, name)
    if fields.get("num_blocks", view.block_count) != view.block_count:
        message = (
            f"it declares {fields['num_blocks']:,} blocks, and its shape needs {view.block_count:,}"
        )
        raise InvalidError("payload-length", message)
    return view


def check_bias(weight: View, bias: Shape) -> None:
    # A norm or a convolution is no layer to the engine, but a saved model may have them.
    is_other = weight.codec.family == Family.UNQUANT and bias == weight.shape[:1]
    if bias != weight.shape[:-1] and not is_other:
        message = f"its bias has the shape {list(bias)}, and a weight of {list(weight.shape)} needs one for each row"
        raise InvalidError("bias-shape", message)


def ggml_code(codec: Codec) -> int | None:
    """GGML's code for a type that a UQFF layer of that family can hold."""
    if isinstance(codec, Dense):
        return next((code for code, dtype in GGML_DENSE.items() if dtype == codec.dtype), None)
    return codec.code if isinstance(codec, Ggml) else None


def fields_of(weight: View) -> dict[str, Any]:
    """The inverse of `resolve`, for the integers."""
    codec = weight.codec
    if not is_storable(codec):
        raise UnsupportedError(
            "type-known", f"UQFF has no layer of the type {codec.name}", tensor=weight.name
        )
    derived: dict[str, Any] = {
        "shape": list(weight.shape),
        "num_blocks": weight.block_count,
        "dtype": codec.dtype_code if isinstance(codec, Fp8) else ggml_code(codec),
    }
    names = LAYOUTS[codec.family].fields
    fields: dict[str, Any] = {
        name: derived[name] if name in derived else int(getattr(codec, name)) for name in names
    }
    for name, value in fields.items():
        check_u32(
            max(value, default=0) if name == "shape" else value, f"the field {name}", weight.name
        )
    return fields


def is_storable(codec: Codec) -> bool:
    """Whether a UQFF layer can hold the type. GGUF has some that it cannot."""
    return isinstance(codec, Dense | Ggml | Hqq | Fp8 | Afq | F8q8 | Mxfp4)


def check_u32(value: Any, what: str, tensor: str | None) -> None:
    limits.Limit("fits-u32", what, 2**32 - 1).check(value, tensor=tensor)


def arrays_of(weight: View) -> dict[str, tuple[DType, Shape, PartOf]]:
    """The inverse of `resolve`, for the arrays."""
    layout = LAYOUTS[weight.codec.family]
    return {
        array: (
            *((U8, (part.nbytes,)) if layout.flat else (part.dtype, part.shape)),
            PartOf(weight, name),
        )
        for array, (name, part) in zip(layout.arrays, weight.parts.items(), strict=True)
    }
