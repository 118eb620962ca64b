"""The layers that both generations of UQFF are tried with: they store the same fields, and share their faults."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from uqff.conformance.cases.blocks import BLOCK_TYPES, GGML_CODES
from uqff.conformance.cases.case import Refusal
from uqff.conformance.cases.layers import (
    Layer,
    afq,
    f8q8,
    fp8,
    ggml,
    hqq,
    mxfp4,
    shape_entry,
    unquant,
)
from uqff.conformance.cases.packing import Entry, dense, scalar


class Sound(NamedTuple):
    name: str
    description: str
    layers: list[Layer]
    rule: str = "layer-values"


class Faulty(NamedTuple):
    name: str
    description: str
    layer: Layer
    verdict: Refusal
    rule: str


def one_of_each_kind() -> list[Layer]:
    return [
        ggml("q8_0", (2, 32)),
        unquant(dense("F16", (2, 3))),
        hqq(4, (2, 64)),
        fp8((2, 5)),
        afq(4, (2, 64)),
        f8q8((2, 32)),
        mxfp4((2, 32)),
    ]


def sound_layers() -> Iterator[Sound]:
    for type in GGML_CODES:
        size = BLOCK_TYPES[type].size if type in BLOCK_TYPES else 3
        yield Sound(
            f"ggml-{type}",
            f"Two rows of {type}.",
            [ggml(type, (2, size if size == 256 else 2 * size))],
        )
    for bits in (1, 2, 3, 4, 8):
        layers = [hqq(bits, (6, 32)), hqq(bits, (3, 32), 16, "F16"), hqq(bits, (2, 24), 8, "BF16")]
        yield Sound(f"hqq{bits}", "Groups of 64, 16 and 8, with f32, f16 and bf16 scales.", layers)
    for bits in (2, 3, 4, 6, 8):
        layers = [
            afq(bits, (2, 128)),
            afq(bits, (2, 64), 32, "F16"),
            afq(bits, (2, 128), 128, "BF16"),
        ]
        yield Sound(
            f"afq{bits}", "Groups of 64, 32 and 128, with f32, f16 and bf16 scales.", layers
        )
    apart = fp8((3, 5)).but(dequant_x_scale=scalar("F32", 2), quant_scale=scalar("F32", 3))
    yield Sound("fp8", "Only dequant_w_scale takes part in decoding.", [fp8((8, 32)), apart])
    yield Sound(
        "f8q8",
        "Whole blocks, then blocks that cross rows and are padded.",
        [f8q8((2, 64)), f8q8((3, 23))],
    )
    yield Sound("mxfp4", "Two rows of two blocks.", [mxfp4((2, 64))])
    each = one_of_each_kind()
    yield Sound(
        "biases", "Every kind with a bias.", [layer.biased() for layer in each], "bias-shape"
    )
    narrow = [each[1].biased(dtype) for dtype in ("F16", "BF16", "F8_E4M3")]
    yield Sound("narrow-biases", "A bias keeps its own dtype.", narrow, "bias-shape")
    others = [
        replace(unquant(dense("F32", shape)), bias=dense("F32", (3,)))
        for shape in ((3,), (3, 1, 2, 2))
    ]
    yield Sound("norm-and-convolution", "A bias for each first index.", others, "bias-shape")
    stacks = [
        ggml("q4_0", (3, 2, 32)),
        unquant(dense("BF16", (3, 2, 4))),
        afq(3, (3, 2, 64)),
        mxfp4((3, 2, 32)),
    ]
    yield Sound(
        "experts", "Stacks of three experts.", [layer.biased() for layer in stacks], "layer-shape"
    )
    empty = [ggml("q8_0", (0, 32)), unquant(dense("F32", (3, 0))), unquant(dense("F32", ()))]
    yield Sound("empty-and-scalar", "No rows, no columns, and no dimensions.", empty, "layer-shape")


def _resized(layer: Layer, nbytes: int) -> Layer:
    data = (layer.parts["weight"].data * 2)[:nbytes]
    return layer.but(weight=Entry("U8", (nbytes,), data))


def faulty_layers() -> Iterator[Faulty]:
    q8, plain, hqq4, fp, afq4, blocks, mx = one_of_each_kind()
    columns = dense("F32", (2, 1))
    sideways = hqq4.but(
        axis=scalar("U8", 1), weight=dense("U8", (1, 64)), scales=columns, zeros=columns
    )
    faults: dict[tuple[Refusal, str], list[tuple[str, str, Layer]]] = {
        ("unsupported", "type-known"): [
            ("ggml-code-4", "GGML has retired the code 4.", q8.but(dtype=scalar("U32", 4))),
            (
                "ggml-code-20",
                "IQ4_NL is a type of GGUF only.",
                ggml("q4_0", (2, 32)).but(dtype=scalar("U32", 20)),
            ),
            ("hqq-5-bits", "HQQ has no 5 bits.", hqq4.but(bits=scalar("U8", 5))),
            ("fp8-dtype-4", "FP8's dtype is not 9.", fp.but(dtype=scalar("U32", 4))),
            (
                "afq-40-bits",
                "The engine's mark for an MXFP4 variant.",
                afq4.but(bits=scalar("U8", 40)),
            ),
            ("afq-group-16", "AFQ has no groups of 16.", afq(4, (2, 64), 16)),
        ],
        ("unsupported", "hqq-axis"): [
            ("hqq-axis-1", "HQQ with its groups along the rows.", sideways)
        ],
        ("invalid", "payload-length"): [
            ("ggml-block-missing", "The payload is a block short.", _resized(q8, 34)),
            ("ggml-block-spare", "The payload is a block too long.", _resized(q8, 102)),
            (
                "f8q8-block-spare",
                "Three blocks for a shape of two.",
                f8q8((3, 32)).but(shape=shape_entry(2, 32)),
            ),
        ],
        ("invalid", "layer-shape"): [
            (
                "ggml-split-block",
                "Rows of 16 hold no blocks of 32.",
                q8.but(shape=shape_entry(4, 16)),
            ),
            ("hqq-group-0", "HQQ's group size is 0.", hqq4.but(group_size=scalar("U32", 0))),
            (
                "hqq-split-group",
                "130 values make no groups of 64.",
                hqq4.but(shape=shape_entry(2, 65)),
            ),
            ("afq-vector", "AFQ needs two dimensions.", afq(4, (64,))),
        ],
        ("invalid", "layer-parts"): [
            (
                "hqq-zeros-shape",
                "There is one zero too many.",
                hqq4.but(zeros=dense("F32", (1, 3))),
            ),
            (
                "fp8-weight-dtype",
                "The codes are U8.",
                fp.but(weight=fp.parts["weight"]._replace(dtype="U8")),
            ),
            (
                "afq-biases-dtype",
                "Scales and biases differ in dtype.",
                afq4.but(biases=dense("F16", (2, 1))),
            ),
            (
                "afq-weight-shape",
                "8-bit codes under a width of 4.",
                afq(8, (2, 64)).but(bits=scalar("U8", 4)),
            ),
            ("mxfp4-scales-shape", "A row has no scale.", mx.but(scales=dense("U8", (1, 1)))),
        ],
        ("invalid", "bias-shape"): [
            (
                "bias-per-column",
                "The bias has the length of a row.",
                replace(plain, bias=dense("F32", (3,))),
            ),
        ],
        ("limit", "limit-rank"): [
            ("over-limit-rank", "33 dimensions.", blocks.but(shape=shape_entry(*[1] * 32, 64))),
        ],
        ("limit", "limit-group"): [
            ("over-limit-group", "A group of 65,537.", hqq(8, (0, 1), 65_537))
        ],
    }
    for (verdict, rule), rows in faults.items():
        yield from (Faulty(*row, verdict, rule) for row in rows)


def layers_at_limits() -> Iterator[Sound]:
    yield Sound("at-limit-rank", "32 dimensions.", [f8q8((*[1] * 31, 64))], "limit-rank")
    yield Sound(
        "at-limit-group",
        "A group of 65,536, in an empty weight.",
        [hqq(8, (0, 1), 65_536)],
        "limit-group",
    )


def features_of(layers: list[Layer], rule: str = "") -> list[str]:
    tensors = [
        tensor
        for layer in layers
        for tensor in (layer.weight, layer.bias)
        if isinstance(tensor, Entry)
    ]
    float8 = ["float8"] * any(tensor.dtype.startswith("F8") for tensor in tensors)
    return [
        *dict.fromkeys(layer.feature for layer in layers),
        *float8,
        *["limits"] * rule.startswith("limit-"),
    ]
