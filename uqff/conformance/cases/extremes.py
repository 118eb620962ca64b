"""Layers whose scales, codes and sizes lie at the ends of their ranges.

Random blocks have middling scales and tiny shapes. With those alone, a reader would pass that
flushes subnormals to zero, takes a byte for unsigned, or reads only half of a size.
"""

from collections.abc import Iterator
from dataclasses import replace

from uqff.conformance.cases.blocks import BLOCK_TYPES
from uqff.conformance.cases.layers import (
    FINITE_E4M3_CODES,
    draw_afq,
    draw_f8q8,
    draw_ggml,
    draw_hqq,
    draw_mxfp4,
    make_f8q8,
    make_fp8,
    make_mxfp4,
    make_unquant,
)
from uqff.conformance.cases.packing import draw_entry, pack_scalar
from uqff.conformance.cases.variety import SoundLayers

WIDE_SIZE = 0x8142_0300
"""A size that is negative as an i32, and has a different number in each byte."""

_LEAST_SUBNORMALS = {"F16": 2.0**-24, "BF16": 2.0**-133, "F32": 2.0**-149}

MXFP4_EXPONENTS = (1, 2, 126, 127, 128, 129, 200, 252)
"""Bytes that scale MXFP4 blocks. With the first, the value 0.5 becomes a subnormal float32."""


def choose_extreme_scales(type: str) -> list[tuple[float, float]]:
    """Return the two scales of four GGML blocks: two subnormal ones, a zero, and a large one."""
    least = _LEAST_SUBNORMALS["F32" if type == "q8k" else "F16"]
    return [(1023 * least, -least), (-least, 1023 * least), (0, -0.375), (-65504, 32768)]


def _generate_scale_layers() -> Iterator[SoundLayers]:
    for type, block_type in BLOCK_TYPES.items():
        layer = draw_ggml(type, (4, block_type.block_size), scales=choose_extreme_scales(type))
        yield SoundLayers(f"ggml-{type}-scales", "Subnormal, zero and huge scales.", [layer])

    description = "Subnormal, negative and zero scales, in each of the three dtypes."
    scales = {dtype: [least, -4 * least, 0, -64] for dtype, least in _LEAST_SUBNORMALS.items()}
    for bits in (4, 8):
        layers = [draw_hqq(bits, (2, 16), 8, dtype, scales[dtype]) for dtype in scales]
        yield SoundLayers(f"hqq{bits}-scales", description, layers)
        layers = [draw_afq(bits, (2, 64), 32, dtype, scales[dtype]) for dtype in scales]
        yield SoundLayers(f"afq{bits}-scales", description, layers)
    layers = [
        draw_hqq(4, (2, 64), 64, dtype, scales=[1, 64], zeros=[3 * least, -least])
        for dtype, least in _LEAST_SUBNORMALS.items()
    ]
    yield SoundLayers("hqq4-zeros", "Subnormal zero points, in each of the three dtypes.", layers)

    layers = [make_fp8((2, 127), FINITE_E4M3_CODES, scale) for scale in (-0.75, 3 * 2.0**-140)]
    description = "Every finite code, under a negative scale and under a subnormal one."
    yield SoundLayers("fp8-scales", description, layers)

    scale_codes = [0x01, 0x07, 0x08, 0x00, 0x7E, 0x81, 0xB9, 0xFE]
    layer = make_f8q8((8, 32), range(-128, 128), scale_codes)
    description = "Every code, under subnormal, zero, huge and negative scales."
    yield SoundLayers("f8q8-scales", description, [layer])

    layer = make_mxfp4((8, 32), [*range(16)] * 16, MXFP4_EXPONENTS)
    yield SoundLayers("mxfp4-scales", "Every code, under scales from 2^-126 to 2^125.", [layer])
    # Under an infinite scale the code for zero would give a NaN, whose bits differ by machine.
    layer = make_mxfp4((2, 32), [1, 7, 9, 15] * 16, [0, 255])
    yield SoundLayers("mxfp4-scale-ends", "The byte 0 gives zero, and 255 infinity.", [layer])


def _generate_field_layers() -> Iterator[SoundLayers]:
    layer = draw_hqq(4, (2, 64)).change(
        optimization_steps=pack_scalar("U32", WIDE_SIZE),
        round_zeros=pack_scalar("U8", 1),
        channel_wise=pack_scalar("U8", 0),
    )
    description = "round_zeros is set, and the zeros are still used as they are stored."
    yield SoundLayers("hqq-ignored-fields", description, [layer])

    layers = [draw_hqq(8, (2, 260), 260), draw_hqq(8, (3, 3), 3)]
    yield SoundLayers("hqq-odd-groups", "Groups of 260 and of 3.", layers, "layer-shape")
    layers = [draw_hqq(3, (2, 20), 20), draw_hqq(3, (2, 11), 11)]
    description = "Groups of 20, which fill their words, and of 11, which leave nine codes spare."
    yield SoundLayers("hqq3-odd-groups", description, layers, "layer-shape")

    layers = [draw_f8q8((1, 33)), draw_f8q8((1, 31))]
    description = "One value more than a block, and one fewer."
    yield SoundLayers("f8q8-last-block", description, layers, "payload-length")


def _generate_size_layers() -> Iterator[SoundLayers]:
    empty_layers = [
        draw_ggml("q8_0", (0, WIDE_SIZE)),
        make_unquant(draw_entry("F32", (0, WIDE_SIZE))),
        draw_hqq(4, (0, WIDE_SIZE)),
        make_fp8((0, WIDE_SIZE), [], 1),
        draw_afq(8, (0, WIDE_SIZE)),
        draw_f8q8((0, WIDE_SIZE)),
        draw_mxfp4((0, WIDE_SIZE)),
    ]
    for layer in empty_layers:
        description = f"An empty weight with {WIDE_SIZE:,} columns, which takes all of a u32."
        yield SoundLayers(f"wide-size-{layer.feature}", description, [layer], "layer-shape")

    # A reader may have a single type of a family, and then gets none of the cases above.
    for type in ("q4_0", "q4k"):
        description = f"An empty weight with {WIDE_SIZE:,} columns, and one of over 255 bytes."
        pair = [draw_ggml(type, (0, WIDE_SIZE)), draw_ggml(type, (2, 256))]
        yield SoundLayers(f"wide-size-{type}", description, pair, "layer-shape")
    description = "A weight of over 255 bytes."
    yield SoundLayers("afq4-long", description, [draw_afq(4, (2, 320))], "payload-length")

    layer = draw_f8q8((257, 32))
    yield SoundLayers("f8q8-many-blocks", "257 rows and blocks.", [layer], "payload-length")
    # The payloads are mostly zeros, so that they take next to no room in a repository.
    row = draw_entry("F32", (1, 64))
    weight = row._replace(shape=(258, 64), data=row.data + bytes(256 * len(row.data)) + row.data)
    layer = replace(make_unquant(weight), bias=draw_entry("F32", (258,)))
    description = "A payload of more than 65,535 bytes, with a bias after it."
    yield SoundLayers("long-payload", description, [layer], "payload-length")


def generate_sound_layers() -> Iterator[SoundLayers]:
    """Yield layers that both UQFF 0.x and 1.x are tried with."""
    yield from _generate_scale_layers()
    yield from _generate_field_layers()
    yield from _generate_size_layers()
