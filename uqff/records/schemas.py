"""The byte layout of the records of UQFF 0.1.0 to 0.2.0, as `construct` schemas.

Each schema both parses and builds. One set serves every version, because a new version only added
kinds and dtypes, and never changed a field. What the fields mean is in `families`.

Building computes every length and count, and refuses data that does not fit its shape.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import construct as cs

from uqff import limits
from uqff.quant.codec import Family
from uqff.records.fields import Field, Payload, Record, measure_payload
from uqff.records.fitting import DTYPE_NAMES, check_layer_values, check_tensor_values

_F8Q8_BLOCK_NBYTES = 33  # a scale and 32 values, a byte each


def _count_data(name: str, what: str, unit_nbytes: int = 1) -> Field:
    """Make the field that says how long the field `data` is."""
    count = cs.Rebuild(cs.Int32ul, lambda this: measure_payload(this.data) // unit_nbytes)
    return Field(name, count, f"u32. The number of {what} in `data`. Building computes it.")


# mistral.rs writes one u32: major << 16 | minor << 8 | patch. So its unused top byte is read as a
# part of the major.
VersionWord = Record(
    "The version of a layer record.",
    Field("patch", cs.Int8ul, "u8."),
    Field("minor", cs.Int8ul, "u8. It is 1 or 2 in the known versions."),
    Field("major", cs.Int16ul, "u16. It is 0 in every record."),
)

DTypeCode = cs.Enum(cs.Int32ul, **{name: code for code, name in enumerate(DTYPE_NAMES)})
DTypeCode.__doc__ = "\n".join(
    [
        "The element type of a tensor record: a little-endian u32, which parses to a name.\n",
        *(f"    {code}: {name}" for code, name in enumerate(DTYPE_NAMES)),
        "\nThe codes from 10 on are only reserved. `build` takes a name or a code.",
    ]
)

# A rank is only a claim, so it is checked before any dimension is read.
_Rank = cs.Renamed(cs.Int32ul, newparsed=lambda rank, _: limits.RANK.check(rank))

Shape = cs.FocusedSeq(
    "dims",
    Field("rank", cs.Rebuild(_Rank, cs.len_(cs.this.dims)), "u32."),
    Field("dims", cs.Array(cs.this.rank, cs.Int32ul), "A u32 for each axis, outermost first."),
)
_SHAPE = Field(
    "shape", Shape, "A u32 rank, then a u32 for each axis, outermost first. It parses to a list."
)

TensorRecord = Record(
    "An array of plain elements.",
    _count_data("byte_length", "bytes"),
    Field("dtype", DTypeCode, 'u32. A `DTypeCode`, such as "f32".'),
    _SHAPE,
    Field("data", Payload(cs.this.byte_length), "The elements, in row-major order."),
    check=check_tensor_values,
)


def _hold_tensor(name: str, meaning: str) -> Field:
    return Field(name, TensorRecord, f"A `TensorRecord`. {meaning}")


def _check_as(family: Family) -> Callable[[Mapping[str, Any]], None]:
    return partial(check_layer_values, family)


_HAS_BIAS = Field(
    "has_bias",
    cs.Default(cs.Flag, lambda this: this.get("bias") is not None),
    "u8, which parses to a bool. Building computes it if it is left out.",
)
_BIAS = Field(
    "bias",
    cs.If(cs.this.has_bias, TensorRecord),
    "A `TensorRecord` with a value for each row, if `has_bias`. Otherwise None.",
)
_BIAS.flagbuildnone = True  # so that `build` may be called without it

GgmlLayer = Record(
    "The body of a layer of kind 0, whose weight is in one of GGML's types.",
    _count_data("data_length", "bytes"),
    _HAS_BIAS,
    Field("dtype", cs.Int32ul, "u32. GGML's code for the type, and not a `DTypeCode`."),
    _SHAPE,
    Field("data", Payload(cs.this.data_length), "The blocks."),
    _BIAS,
    check=_check_as(Family.GGML),
)

UnquantLayer = Record(
    "The body of a layer of kind 1, whose weight is not quantized.",
    _HAS_BIAS,
    _hold_tensor("weight", "The values."),
    _BIAS,
    check=_check_as(Family.UNQUANT),
)

HqqLayer = Record(
    "The body of a layer of kind 2, whose weight is in HQQ.",
    _HAS_BIAS,
    _hold_tensor("weight", "The packed codes."),
    _hold_tensor("scales", "A scale for each group."),
    _hold_tensor("zeros", "A zero point for each group."),
    _SHAPE,
    Field("bits", cs.Int8ul, "u8. The width of a code."),
    Field("group_size", cs.Int32ul, "u32. How many values share a scale."),
    Field("axis", cs.Int8ul, "u8. The axis along which the groups run."),
    Field("optimization_steps", cs.Int32ul, "u32. How many steps the quantizer took."),
    Field("round_zeros", cs.Flag, "u8, a bool. Whether it rounded the zero points."),
    Field("channel_wise", cs.Flag, "u8, a bool. Whether it quantized by channel."),
    _BIAS,
    check=_check_as(Family.HQQ),
)

# This stays bytes, because a trip through a Python float would change the bits of a NaN.
_F32 = Payload(lambda _: 4)

Fp8Layer = Record(
    "The body of a layer of kind 3, whose weight is in FP8 with one scale.",
    _HAS_BIAS,
    _hold_tensor("weight", "The E4M3 codes."),
    Field("dequant_w_scale", _F32, "The 4 bytes of an f32, by which each code is multiplied."),
    Field("dequant_x_scale", _F32, "The 4 bytes of an f32, which only a GPU uses."),
    Field("quant_scale", _F32, "The 4 bytes of an f32, which only a GPU uses."),
    Field("dtype", cs.Int32ul, "u32. It is 9, the code of E4M3."),
    _BIAS,
    check=_check_as(Family.FP8),
)

AfqLayer = Record(
    "The body of a layer of kind 4, whose weight is in AFQ, the affine quantization of MLX.",
    _HAS_BIAS,
    _hold_tensor("weight", "The codes, packed into u32 words."),
    _hold_tensor("scales", "A scale for each group."),
    _hold_tensor("biases", "An offset for each group."),
    Field("bits", cs.Int8ul, "u8. The width of a code."),
    Field("group_size", cs.Int8ul, "u8. How many values share a scale."),
    _BIAS,
    check=_check_as(Family.AFQ),
)

F8q8Layer = Record(
    "The body of a layer of kind 5, whose weight is in F8Q8.",
    _HAS_BIAS,
    _count_data("num_blocks", "blocks", _F8Q8_BLOCK_NBYTES),
    _SHAPE,
    Field(
        "data",
        Payload(cs.this.num_blocks * _F8Q8_BLOCK_NBYTES),
        "The blocks. Each is an E4M3 scale and 32 signed bytes.",
    ),
    _BIAS,
    check=_check_as(Family.F8Q8),
)

Mxfp4Layer = Record(
    "The body of a layer of kind 6, whose weight is in MXFP4.",
    _HAS_BIAS,
    _hold_tensor("weight", "Two codes in each byte."),
    _hold_tensor("scales", "An exponent for each 32 values."),
    _BIAS,
    check=_check_as(Family.MXFP4),
)

LAYER_BODIES = {
    0: GgmlLayer,
    1: UnquantLayer,
    2: HqqLayer,
    3: Fp8Layer,
    4: AfqLayer,
    5: F8q8Layer,
    6: Mxfp4Layer,
}
"""The schema of a layer's body, by the layer's kind."""

LayerRecord = Record(
    "A weight of any kind, with its bias if it has one.",
    Field("version", VersionWord, "A `VersionWord`."),
    Field("kind", cs.Int8ul, "u8. It chooses the schema of the body."),
    Field(
        "body",
        cs.Switch(cs.this.kind, LAYER_BODIES, default=cs.Error),
        "For the kinds 0 to 6: a `GgmlLayer`, `UnquantLayer`, `HqqLayer`, `Fp8Layer`, `AfqLayer`, "
        "`F8q8Layer` or `Mxfp4Layer`.",
    ),
)
