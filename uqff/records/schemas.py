"""The byte layout of the records of UQFF 0.1.0 to 0.2.0, as `construct` schemas.

Each schema both parses and builds. One set serves every version, because a new version only added
kinds and dtypes, and never changed a field. What the fields mean is in `families`.
"""

from typing import Any

import construct as cs

from uqff import limits


class Payload(cs.Construct):  # type: ignore[misc]
    """A run of bytes that may be very long. `length` computes its length from the other fields.

    On an ordinary stream this acts like `construct.Bytes`. Our own streams have `take_payload` or
    `put_payload`, and then only a reference to the bytes is passed, so that none are read.
    """

    def __init__(self, length: Any) -> None:
        super().__init__()
        self.length = length

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        if hasattr(stream, "take_payload"):
            return stream.take_payload(self.length(context))
        return cs.stream_read(stream, self.length(context), path)

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        if hasattr(stream, "put_payload"):
            stream.put_payload(obj)
        else:
            cs.stream_write(stream, bytes(obj), self.length(context), path)
        return obj


# mistral.rs writes one u32: major << 16 | minor << 8 | patch. So its unused top byte is read as a
# part of the major.
VersionWord = cs.Struct(
    "patch" / cs.Int8ul,
    "minor" / cs.Int8ul,
    "major" / cs.Int16ul,
)

DTypeCode = cs.Enum(
    cs.Int32ul,
    u8=0,
    u32=1,
    i32=2,
    i64=3,
    f16=4,
    bf16=5,
    f32=6,
    f64=7,
    i16=8,
    f8_e4m3=9,
    f6_e2m3=10,
    f6_e3m2=11,
    f4=12,
    f8_e8m0=13,
)

# A rank is only a claim, so it is checked before any dimension is read.
_Rank = cs.Renamed(cs.Int32ul, newparsed=lambda rank, _: limits.RANK.check(rank))

Shape = cs.PrefixedArray(_Rank, cs.Int32ul)  # outermost first

TensorRecord = cs.Struct(
    "byte_length" / cs.Int32ul,
    "dtype" / DTypeCode,
    "shape" / Shape,
    "data" / Payload(cs.this.byte_length),
)

_HAS_BIAS = "has_bias" / cs.Flag
_BIAS = "bias" / cs.If(cs.this.has_bias, TensorRecord)

GgmlLayer = cs.Struct(
    "data_length" / cs.Int32ul,
    _HAS_BIAS,
    "dtype" / cs.Int32ul,  # GGML's code, not a DTypeCode
    "shape" / Shape,
    "data" / Payload(cs.this.data_length),
    _BIAS,
)

UnquantLayer = cs.Struct(
    _HAS_BIAS,
    "weight" / TensorRecord,
    _BIAS,
)

HqqLayer = cs.Struct(
    _HAS_BIAS,
    "weight" / TensorRecord,
    "scales" / TensorRecord,
    "zeros" / TensorRecord,
    "shape" / Shape,
    "bits" / cs.Int8ul,
    "group_size" / cs.Int32ul,
    "axis" / cs.Int8ul,
    "optimization_steps" / cs.Int32ul,
    "round_zeros" / cs.Flag,
    "channel_wise" / cs.Flag,
    _BIAS,
)

# This stays bytes, because a trip through a Python float would change the bits of a NaN.
_F32 = Payload(lambda _: 4)

Fp8Layer = cs.Struct(
    _HAS_BIAS,
    "weight" / TensorRecord,
    "dequant_w_scale" / _F32,
    "dequant_x_scale" / _F32,
    "quant_scale" / _F32,
    "dtype" / cs.Int32ul,
    _BIAS,
)

AfqLayer = cs.Struct(
    _HAS_BIAS,
    "weight" / TensorRecord,
    "scales" / TensorRecord,
    "biases" / TensorRecord,
    "bits" / cs.Int8ul,
    "group_size" / cs.Int8ul,
    _BIAS,
)

F8q8Layer = cs.Struct(
    _HAS_BIAS,
    "num_blocks" / cs.Int32ul,
    "shape" / Shape,
    "data" / Payload(cs.this.num_blocks * 33),  # a block is a scale and 32 values, a byte each
    _BIAS,
)

Mxfp4Layer = cs.Struct(
    _HAS_BIAS,
    "weight" / TensorRecord,
    "scales" / TensorRecord,
    _BIAS,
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

LayerRecord = cs.Struct(
    "version" / VersionWord,
    "kind" / cs.Int8ul,
    "body" / cs.Switch(cs.this.kind, LAYER_BODIES, default=cs.Error),
)
