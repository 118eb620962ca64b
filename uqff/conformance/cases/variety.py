"""The layers with which both UQFF 0.x and 1.x are tried.

The two store the same fields, so they can hold the same weights and have the same faults.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from uqff.conformance.cases.blocks import BLOCK_TYPES, GGML_CODES
from uqff.conformance.cases.case import Case, Files, Refusal, expect_refusal
from uqff.conformance.cases.layers import (
    Layer,
    draw_afq,
    draw_f8q8,
    draw_fp8,
    draw_ggml,
    draw_hqq,
    draw_mxfp4,
    make_unquant,
    pack_shape,
    wrap_bytes,
)
from uqff.conformance.cases.packing import Entry, draw_entry, pack_entry, pack_scalar, set_top_byte

_WIDE = "The {} is right but for its highest byte."


class SoundLayers(NamedTuple):
    """The makings of a valid case, before they are packed as one version or another."""

    name: str
    description: str
    layers: Sequence[Layer]
    rule: str = "layer-values"

    @property
    def features(self) -> list[str]:
        features = list(dict.fromkeys(layer.feature for layer in self.layers))
        tensors = [tensor for layer in self.layers for tensor in (layer.weight, layer.bias)]
        if any(isinstance(tensor, Entry) and tensor.dtype.startswith("F8") for tensor in tensors):
            features.append("float8")
        if self.rule.startswith("limit-"):
            features.append("limits")
        return features

    @property
    def details(self) -> list[str]:
        return [layer.detail for layer in self.layers]


class FaultyLayer(NamedTuple):
    """The makings of a case that must be refused, before the layer is packed."""

    verdict: Refusal
    rule: str
    name: str
    description: str
    layer: Layer
    also: Mapping[str, Refusal] | None = None

    def make_case(self, files: Files) -> Case:
        """Make the case, given the files that hold the layer."""
        details = [self.layer.detail]
        if self.rule == "hqq-axis":  # such a layer can be listed, and only decoding it fails
            details.append("payloads")
        return expect_refusal(
            self.verdict,
            self.rule,
            self.name,
            self.description,
            files,
            also=self.also,
            features=[self.layer.feature],
            details=details,
        )


def draw_one_of_each_kind() -> list[Layer]:
    """Draw a small layer of each kind, in the order of the kinds' codes."""
    return [
        draw_ggml("q8_0", (2, 32)),
        make_unquant(draw_entry("F16", (2, 3))),
        draw_hqq(4, (2, 64)),
        draw_fp8((2, 5)),
        draw_afq(4, (2, 64)),
        draw_f8q8((2, 32)),
        draw_mxfp4((2, 32)),
    ]


def draw_examples() -> list[Layer]:
    """Draw the layers that spec/records.md and spec/container.md show byte by byte."""
    plain = make_unquant(pack_entry("F16", (1, 2), [1, -2]))
    return [
        draw_ggml("q4_0", (1, 32)),
        replace(plain, bias=pack_entry("F32", (1,), [0.5])),
        draw_hqq(4, (2, 4), 4),
        draw_fp8((1, 4)),
        draw_afq(2, (1, 32), 32),
        draw_f8q8((1, 32)),
        draw_mxfp4((1, 32)),
    ]


def _generate_types() -> Iterator[SoundLayers]:
    for type in GGML_CODES:
        row_length = min(2 * BLOCK_TYPES[type].block_size, 256) if type in BLOCK_TYPES else 6
        layer = draw_ggml(type, (2, row_length))
        yield SoundLayers(f"ggml-{type}", f"Two rows of {type}.", [layer])
    for bits in (1, 2, 3, 4, 8):
        layers = [
            draw_hqq(bits, (6, 32)),
            draw_hqq(bits, (3, 32), 16, "F16"),
            draw_hqq(bits, (2, 24), 8, "BF16"),
        ]
        description = "Groups of 64, 16 and 8, with f32, f16 and bf16 scales."
        yield SoundLayers(f"hqq{bits}", description, layers)
    for bits in (2, 3, 4, 6, 8):
        layers = [
            draw_afq(bits, (2, 128)),
            draw_afq(bits, (2, 64), 32, "F16"),
            draw_afq(bits, (2, 128), 128, "BF16"),
        ]
        description = "Groups of 64, 32 and 128, with f32, f16 and bf16 scales."
        yield SoundLayers(f"afq{bits}", description, layers)

    other_scales = {"dequant_x_scale": pack_scalar("F32", 2), "quant_scale": pack_scalar("F32", 3)}
    layers = [draw_fp8((8, 32)), draw_fp8((3, 5)).change(**other_scales)]
    yield SoundLayers("fp8", "Only dequant_w_scale takes part in decoding.", layers)
    layers = [draw_f8q8((2, 64)), draw_f8q8((3, 23))]
    yield SoundLayers("f8q8", "Whole blocks, then blocks that cross rows and are padded.", layers)
    yield SoundLayers("mxfp4", "Two rows of two blocks.", [draw_mxfp4((2, 64))])


def _generate_biases() -> Iterator[SoundLayers]:
    layers = [layer.add_bias() for layer in draw_one_of_each_kind()]
    yield SoundLayers("biases", "Every kind with a bias.", layers, "bias-shape")

    for layer in layers:
        description = "A layer with a bias, and then one without."
        pair = [layer, replace(layer, bias=None)]
        yield SoundLayers(f"bias-{layer.feature}", description, pair, "bias-shape")
    layers = [draw_ggml("q8_0", (2, 32)).add_bias(dtype) for dtype in ("F16", "BF16")]
    description = "A quantized layer's bias keeps its own dtype."
    yield SoundLayers("narrow-biases-ggml", description, layers, "bias-shape")

    plain = make_unquant(draw_entry("F16", (2, 3)))
    layers = [plain.add_bias(dtype) for dtype in ("F16", "BF16", "F8_E4M3")]
    yield SoundLayers("narrow-biases", "A bias keeps its own dtype.", layers, "bias-shape")

    layers = [
        replace(make_unquant(draw_entry("F32", shape)), bias=draw_entry("F32", (3,)))
        for shape in ((3,), (3, 1, 2, 2))
    ]
    yield SoundLayers("norm-and-convolution", "A bias for each first index.", layers, "bias-shape")


def _generate_shapes() -> Iterator[SoundLayers]:
    stacks = [
        draw_ggml("q4_0", (3, 2, 32)).add_bias(),
        make_unquant(draw_entry("BF16", (3, 2, 4))).add_bias(),
        draw_afq(3, (3, 2, 64)).add_bias(),
        draw_mxfp4((3, 2, 32)).add_bias(),
    ]
    yield SoundLayers("experts", "Stacks of three experts.", stacks, "layer-shape")
    other_stacks = [draw_hqq(4, (3, 2, 32)), draw_fp8((3, 2, 5)), draw_f8q8((3, 2, 16))]
    for stack in (*stacks, *other_stacks):
        name = f"experts-{stack.feature}"
        yield SoundLayers(name, "A stack of three experts.", [stack], "layer-shape")

    layers = [
        draw_ggml("q8_0", (0, 32)),
        make_unquant(draw_entry("F32", (3, 0))),
        make_unquant(draw_entry("F32", ())),
    ]
    description = "No rows, no columns, and no dimensions."
    yield SoundLayers("empty-and-scalar", description, layers, "layer-shape")

    layer = draw_f8q8((*[1] * 31, 64))
    yield SoundLayers("at-limit-rank", "32 dimensions.", [layer], "limit-rank")
    layer = draw_hqq(8, (0, 1), 65_536)
    description = "A group of 65,536, in an empty weight."
    yield SoundLayers("at-limit-group", description, [layer], "limit-group")


def generate_sound_layers() -> Iterator[SoundLayers]:
    """Yield layers of every type, with and without biases, in usual and unusual shapes."""
    yield from _generate_types()
    yield from _generate_biases()
    yield from _generate_shapes()


def _resize_payload(layer: Layer, nbytes: int) -> Layer:
    """Cut the bytes of the weight short, or lengthen them by repeating them."""
    repeated = layer.parts["weight"].data * 2
    return layer.change(weight=wrap_bytes(repeated[:nbytes]))


def _change_top_byte(layer: Layer, field: str) -> Layer:
    """Damage the highest byte of a U32 field, or of the first size of the field `shape`."""
    part = layer.parts[field]
    return layer.change(**{field: part._replace(data=set_top_byte(part.data, end=4))})


def _retype(layer: Layer, array: str, dtype: str) -> Layer:
    """Give one array of a layer another dtype, and keep its shape."""
    return layer.change(**{array: draw_entry(dtype, layer.parts[array].shape)})


def _generate_unknown_types() -> Iterator[FaultyLayer]:
    q8_0, _, hqq4, fp8, afq4, _, _ = draw_one_of_each_kind()
    u8, u32 = partial(pack_scalar, "U8"), partial(pack_scalar, "U32")

    fault = partial(FaultyLayer, "unsupported", "type-known")
    yield fault("ggml-code-4", "GGML has retired the code 4.", q8_0.change(dtype=u32(4)))
    layer = draw_ggml("q4_0", (2, 32)).change(dtype=u32(20))
    yield fault("ggml-code-20", "IQ4_NL is a type of GGUF only.", layer)
    yield fault("ggml-code-wide", _WIDE.format("type's code"), _change_top_byte(q8_0, "dtype"))
    yield fault("hqq-5-bits", "HQQ has no 5 bits.", hqq4.change(bits=u8(5)))
    yield fault("hqq-axis-2", "HQQ has no axis 2.", hqq4.change(axis=u8(2)))
    yield fault("fp8-dtype-4", "FP8's dtype is not 9.", fp8.change(dtype=u32(4)))
    yield fault("fp8-dtype-wide", _WIDE.format("dtype"), _change_top_byte(fp8, "dtype"))
    yield fault("afq-40-bits", "An MXFP4 variant of mistral.rs.", afq4.change(bits=u8(40)))
    yield fault("afq-5-bits", "MLX has 5 bits, and UQFF has not.", draw_afq(5, (2, 64)))
    yield fault("afq-group-16", "AFQ has no groups of 16.", draw_afq(4, (2, 64), 16))

    fault = partial(FaultyLayer, "unsupported", "hqq-axis")
    column = draw_entry("F32", (2, 1))
    layer = hqq4.change(axis=u8(1), weight=draw_entry("U8", (1, 64)), scales=column, zeros=column)
    yield fault("hqq-axis-1", "HQQ with its groups along the rows.", layer)
    description = "The axis is 1, and the arrays have the shapes of axis 0."
    yield fault("hqq-axis-only", description, hqq4.change(axis=u8(1)), {"layer-parts": "invalid"})


def _generate_wrong_sizes() -> Iterator[FaultyLayer]:
    q8_0, _, hqq4, _, _, f8q8, mxfp4 = draw_one_of_each_kind()

    fault = partial(FaultyLayer, "invalid", "payload-length")
    yield fault("ggml-block-missing", "The payload is a block short.", _resize_payload(q8_0, 34))
    yield fault("ggml-block-spare", "The payload is a block too long.", _resize_payload(q8_0, 102))
    layer = _resize_payload(draw_ggml("f16", (2, 3)), 14)
    yield fault("ggml-element-spare", "Seven f16 elements for a shape of six.", layer)
    yield fault("ggml-size-wide", _WIDE.format("first size"), _change_top_byte(q8_0, "shape"))
    layer = draw_f8q8((3, 32)).change(shape=pack_shape(2, 32))
    yield fault("f8q8-block-spare", "Three blocks for a shape of two.", layer)
    layer = f8q8.change(shape=pack_shape(3, 32))
    yield fault("f8q8-block-missing", "Two blocks for a shape of three.", layer)

    fault = partial(FaultyLayer, "invalid", "layer-shape")
    layer = q8_0.change(shape=pack_shape(4, 16))
    yield fault("ggml-split-block", "Rows of 16 hold no blocks of 32.", layer)
    layer = draw_ggml("q8_0", (0, 32)).change(shape=pack_shape())
    yield fault("ggml-scalar", "A scalar holds no block.", layer, {"payload-length": "invalid"})
    layer = hqq4.change(group_size=pack_scalar("U32", 0))
    yield fault("hqq-group-0", "HQQ's group size is 0.", layer)
    layer = hqq4.change(shape=pack_shape(2, 65))
    yield fault("hqq-split-group", "130 values make no groups of 64.", layer)
    also: dict[str, Refusal] = {"layer-parts": "invalid"}
    layer = draw_hqq(4, (2, 3), group_size=3).change(weight=draw_entry("U8", (1, 2)))
    yield fault("hqq-split-byte", "Groups of three 4-bit codes fill no bytes.", layer, also)
    layer = _change_top_byte(hqq4, "group_size")
    description = _WIDE.format("group size")
    yield fault("hqq-group-wide", description, layer, also | {"limit-group": "limit"})
    yield fault("afq-vector", "AFQ needs two dimensions.", draw_afq(4, (64,)))
    layer = mxfp4.change(weight=draw_entry("U8", (2, 24)))
    yield fault("mxfp4-split-block", "Rows of 48 hold no blocks of 32.", layer)
    layer = mxfp4.change(weight=draw_entry("U8", ()), scales=draw_entry("U8", ()))
    yield fault("mxfp4-scalar", "A scalar holds no block.", layer, also)

    layer = f8q8.change(shape=pack_shape(*[1] * 32, 64))
    yield FaultyLayer("limit", "limit-rank", "over-limit-rank", "33 dimensions.", layer)
    layer = draw_hqq(8, (0, 1), 65_537)
    yield FaultyLayer("limit", "limit-group", "over-limit-group", "A group of 65,537.", layer)


def _generate_wrong_arrays() -> Iterator[FaultyLayer]:
    _, _, hqq4, fp8, afq4, _, mxfp4 = draw_one_of_each_kind()
    fault = partial(FaultyLayer, "invalid", "layer-parts")

    layer = hqq4.change(zeros=draw_entry("F32", (1, 3)))
    yield fault("hqq-zeros-shape", "There is one zero too many.", layer)
    layer = hqq4.change(scales=draw_entry("F32", (2, 1)))
    yield fault("hqq-scales-shape", "The scales are a column.", layer)
    layer = hqq4.change(weight=draw_entry("U8", (2, 32)))
    yield fault("hqq-weight-shape", "The words are transposed.", layer)
    layer = _retype(draw_hqq(3, (2, 64)), "weight", "U32")
    yield fault("hqq3-weight-dtype", "The words are U32.", layer)
    layer = _retype(hqq4, "zeros", "F16")
    yield fault("hqq-zeros-dtype", "Scales and zeros differ in dtype.", layer)
    layer = _retype(_retype(hqq4, "scales", "F64"), "zeros", "F64")
    yield fault("hqq-scales-f64", "Scales and zeros are F64.", layer)

    layer = fp8.change(weight=fp8.parts["weight"]._replace(dtype="U8"))
    yield fault("fp8-weight-dtype", "The codes are U8.", layer)

    layer = _retype(afq4, "biases", "F16")
    yield fault("afq-biases-dtype", "Scales and biases differ in dtype.", layer)
    layer = afq4.change(biases=draw_entry("F32", (1, 2)))
    yield fault("afq-biases-shape", "Scales and biases differ in shape.", layer)
    layer = _retype(_retype(afq4, "scales", "F64"), "biases", "F64")
    yield fault("afq-scales-f64", "Scales and biases are F64.", layer)
    layer = draw_afq(8, (2, 64)).change(bits=pack_scalar("U8", 4))
    yield fault("afq-weight-shape", "8-bit codes under a width of 4.", layer)
    yield fault("afq-weight-dtype", "The codes are I32.", _retype(afq4, "weight", "I32"))

    layer = mxfp4.change(scales=draw_entry("U8", (1, 1)))
    yield fault("mxfp4-scales-shape", "A row has no scale.", layer)
    layer = mxfp4.change(weight=mxfp4.parts["weight"]._replace(dtype="F8_E4M3"))
    yield fault("mxfp4-weight-dtype", "The codes are F8_E4M3.", layer)


def _generate_wrong_biases() -> Iterator[FaultyLayer]:
    fault = partial(FaultyLayer, "invalid", "bias-shape")
    layer = replace(make_unquant(draw_entry("F16", (2, 3))), bias=draw_entry("F32", (3,)))
    yield fault("bias-per-column", "The bias has the length of a row.", layer)
    layer = replace(draw_ggml("q8_0", (2, 32)), bias=draw_entry("F32", (1, 2)))
    yield fault("bias-matrix", "The bias has the right elements, and a dimension too many.", layer)
    layer = replace(draw_ggml("q8_0", (3, 2, 32)), bias=draw_entry("F32", (3,)))
    yield fault("bias-per-expert", "A quantized stack has one bias for each expert.", layer)


def generate_faulty_layers() -> Iterator[FaultyLayer]:
    """Yield layers that each break one rule of spec/layers.md."""
    yield from _generate_unknown_types()
    yield from _generate_wrong_sizes()
    yield from _generate_wrong_arrays()
    yield from _generate_wrong_biases()
