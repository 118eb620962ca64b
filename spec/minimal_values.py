"""The values of elements and layers, for minimal_reader.py. Arrays of values are flat."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Parts = dict[str, Any]  # A layer's fields as numbers, and its arrays as tensors.

ORDER = "<"  # on any machine
PLAIN = {f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "UI" for size in (1, 2, 4, 8)}
PLAIN |= {"BOOL": "u1", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "f4"}
# The bits of the exponent and of the mantissa, the bias, and the codes that are NaN.
SMALL_FLOATS = {
    "F8_E5M2": (5, 2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3": (4, 3, 7, [0x7F, 0xFF]),
    "F8_E4M3FNUZ": (4, 3, 8, [0x80]),
    "F8_E5M2FNUZ": (5, 2, 16, [0x80]),
    "F6_E2M3": (2, 3, 1, []),
    "F6_E3M2": (3, 2, 3, []),
    "F4": (2, 1, 1, []),
}
BITS = {
    **{dtype: 8 * int(code[1]) for dtype, code in PLAIN.items()},
    **{dtype: 1 + e + m for dtype, (e, m, _, _) in SMALL_FLOATS.items()},
    "C64": 64,
    "BF16": 16,
    "F8_E8M0": 8,
}
# The parts of each kind in the order of a record. One without a form is an array of any dtype.
KINDS = [
    "dtype:U32 shape:shape weight",
    "weight",
    "weight scales zeros shape:shape bits:U8 group_size:U32 axis:U8 optimization_steps:U32 round_zeros:U8 "
    "channel_wise:U8",
    "weight dequant_w_scale dequant_x_scale quant_scale dtype:U32",
    "weight scales biases bits:U8 group_size:U8",
    "num_blocks:U32 shape:shape weight",
    "weight scales",
]
GGML, UNQUANT, HQQ, FP8, AFQ, F8Q8, MXFP4 = range(7)


class Tensor(NamedTuple):
    """Little-endian elements of `dtype`. Those of a quantized type are its decoded values."""

    dtype: str
    shape: list[int]
    data: bytes
    quantized: str = ""


class RefusalError(Exception):
    """The argument is the rule that the model breaks."""


def need(condition: object, rule: str) -> None:
    """Refuse the model unless the condition holds."""
    if not condition:
        raise RefusalError(rule)


# safetensors.md and quantization.md


def stream(data: bytes, bits: int) -> Array:
    """Unsigned codes of up to 8 bits, from the lowest bit of the first byte on."""
    digits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").reshape(-1, bits)
    return np.packbits(digits, axis=1, bitorder="little").ravel()


def elements(dtype: str, data: bytes) -> Array:
    """Dense elements. A type that numpy lacks is widened to float32, and a C64 is two of those."""
    if dtype in PLAIN:
        return np.frombuffer(data, ORDER + PLAIN[dtype])
    if dtype == "BF16":
        return (elements("U16", data).astype(np.uint32) << 16).view(np.float32)
    code = np.arange(1 << BITS[dtype])
    if dtype == "F8_E8M0":
        table = np.where(code == 255, np.nan, 2.0 ** (code - 127))
    else:
        e_bits, m_bits, bias, nans = SMALL_FLOATS[dtype]
        e, m = (code >> m_bits) % (1 << e_bits), code % (1 << m_bits) / (1 << m_bits)
        table = np.where(e == 0, m * 2.0 ** (1 - bias), (1 + m) * 2.0 ** (e - bias))
        if dtype == "F8_E5M2":
            table[e == 31] = np.inf
        table[len(code) // 2 :] *= -1
        table[nans] = np.nan
    return table.astype(np.float32)[stream(data, BITS[dtype])]


def floats(dtype: str, data: bytes) -> Array:
    """Dense elements as float32."""
    return elements(dtype, data).astype(np.float32)


class Blocks:
    """Blocks of `size` values. Each method gives one row of float32 for a block."""

    def __init__(self, data: bytes, size: int, length: int) -> None:
        self.bytes = np.frombuffer(data, np.uint8).reshape(-1, length)
        self.size = size

    def number(self, at: int, dtype: str = "F16", count: int = 1) -> Array:
        """Whole elements, from byte `at` on."""
        return floats(dtype, self.bytes[:, at : at + count * BITS[dtype] // 8].tobytes()).reshape(
            -1, count
        )

    def field(self, at: int, bits: int, width: int, count: int = 0) -> Array:
        """A bit field, with an item for each value unless `count` is given."""
        i, k = np.arange(count or self.size), 8 // bits
        codes = self.bytes[:, at + i // (width * k) * width + i % width] >> (
            bits * (i // width % k)
        )
        return (codes & ((1 << bits) - 1)).astype(np.float32)

    def scaled(self, at: int, groups: Array) -> Array:
        """The F16 at `at` times the number of each value's group."""
        return np.repeat(self.number(at) * groups, self.size // groups.shape[1], axis=1)

    def q45k(self, q: Array) -> Array:
        """The values of q4k and q5k, which share their 6-bit scales."""
        low, high = self.bytes[:, 4:12], self.bytes[:, 12:16]
        sc = np.hstack([low[:, :4] & 63, (high & 15) + 16 * (low[:, :4] >> 6)])
        mn = np.hstack([low[:, 4:] & 63, (high >> 4) + 16 * (low[:, 4:] >> 6)])
        return np.asarray(self.scaled(0, sc) * q - self.scaled(2, mn))

    def q2k(self) -> Array:
        """The values of q2k."""
        head = self.bytes[:, :16]
        return np.asarray(
            self.scaled(80, head & 15) * self.field(16, 2, 32) - self.scaled(82, head >> 4)
        )

    def q3k(self) -> Array:
        """The values of q3k."""
        sc = self.field(96, 4, 8, 16) + 16 * self.field(104, 2, 4, 16) - 32
        return np.asarray(
            self.scaled(108, sc) * (self.field(32, 2, 32) + 4 * self.field(0, 1, 32) - 4)
        )

    def q6k(self) -> Array:
        """The values of q6k."""
        q = self.field(0, 4, 64) + 16 * self.field(128, 2, 32) - 32
        return np.asarray(self.scaled(208, self.number(192, "I8", 16)) * q)


GGML_DENSE = {0: "F32", 1: "F16", 30: "BF16"}
# The type, the values and the bytes of a block, and the decoder.
GGML_BLOCKS: dict[int, tuple[str, int, int, Callable[[Blocks], Array]]] = {
    2: ("q4_0", 32, 18, lambda b: b.number(0) * (b.field(2, 4, 16) - 8)),
    3: ("q4_1", 32, 20, lambda b: b.number(0) * b.field(4, 4, 16) + b.number(2)),
    6: ("q5_0", 32, 22, lambda b: b.number(0) * (b.field(6, 4, 16) + 16 * b.field(2, 1, 1) - 16)),
    7: (
        "q5_1",
        32,
        24,
        lambda b: b.number(0) * (b.field(8, 4, 16) + 16 * b.field(4, 1, 1)) + b.number(2),
    ),
    8: ("q8_0", 32, 34, lambda b: b.number(0) * b.number(2, "I8", 32)),
    9: ("q8_1", 32, 36, lambda b: b.number(0) * b.number(4, "I8", 32)),
    10: ("q2k", 256, 84, Blocks.q2k),
    11: ("q3k", 256, 110, Blocks.q3k),
    12: ("q4k", 256, 144, lambda b: b.q45k(b.field(16, 4, 32))),
    13: ("q5k", 256, 176, lambda b: b.q45k(b.field(48, 4, 32) + 16 * b.field(16, 1, 32))),
    14: ("q6k", 256, 210, Blocks.q6k),
    15: ("q8k", 256, 292, lambda b: b.number(0, "F32") * b.number(4, "I8", 256)),
}


def afq_values(data: bytes, scales: Array, biases: Array, bits: int, group: int) -> Array:
    """The values of an AFQ weight."""
    return np.ravel(stream(data, bits).reshape(-1, group) * scales[:, None] + biases[:, None])


def hqq_values(words: Array, scales: Array, zeros: Array, bits: int, group: int) -> Array:
    """The values of an HQQ weight with axis 0."""
    k = 10 if bits == 3 else 8 // bits
    shifts = bits * np.arange(k - 1, -1, -1)
    codes = (words >> shifts[:, None]).ravel()[: group * len(scales)] & ((1 << bits) - 1)
    return np.ravel((codes.reshape(group, len(scales)).astype(np.float32) - zeros) * scales)


def f8q8_values(data: bytes, count: int) -> Array:
    """The values of an F8Q8 weight, without those that fill its last block."""
    blocks = Blocks(data, 32, 33)
    return np.ravel(blocks.number(1, "I8", 32) * (blocks.number(0, "F8_E4M3") / np.float32(416)))[
        :count
    ]


def mxfp4_values(data: bytes, exponents: bytes) -> Array:
    """The values of an MXFP4 weight, whose codes are those of F4."""
    scales = (elements("U8", exponents).astype(np.uint32) << 23).view(np.float32)
    return np.ravel(elements("F4", data).reshape(-1, 32) * scales[:, None])


# layers.md


def parts_of(kind: int) -> dict[str, str]:
    """The form of each part of a kind."""
    need(kind < len(KINDS), "type-known")
    return {name: form for name, _, form in (part.partition(":") for part in KINDS[kind].split())}


def expect(array: Tensor, dtype: str, shape: list[int]) -> None:
    """Check one array of a layer."""
    need((array.dtype, array.shape) == (dtype, shape), "layer-parts")


def scale_pair(scales: Tensor, offsets: Tensor, shape: list[int]) -> tuple[Array, Array]:
    """The two numbers of each group of AFQ or HQQ."""
    need(scales.dtype in ("F32", "F16", "BF16"), "layer-parts")
    expect(scales, scales.dtype, shape)
    expect(offsets, scales.dtype, shape)
    return floats(scales.dtype, scales.data), floats(scales.dtype, offsets.data)


def payload(weight: Tensor, length: int) -> bytes:
    """The blocks of a GGML or F8Q8 layer."""
    need(weight.dtype == "U8", "layer-parts")
    need(len(weight.data) == length, "payload-length")
    return weight.data


def decoded(name: str, shape: list[int], numbers: Array) -> Tensor:
    """A quantized weight. Adding 0 turns -0 into +0, as the listing wants."""
    return Tensor("F32", shape, (numbers + np.float32(0)).astype("<f4").tobytes(), name)


def ggml(weight: Tensor, dtype: int, shape: list[int]) -> Tensor:
    """Decode kind 0."""
    if dense := GGML_DENSE.get(dtype):
        return Tensor(dense, shape, payload(weight, prod(shape) * BITS[dense] // 8))
    need(dtype in GGML_BLOCKS, "type-known")
    name, size, length, decoder = GGML_BLOCKS[dtype]
    need(shape and shape[-1] % size == 0, "layer-shape")
    return decoded(
        name, shape, decoder(Blocks(payload(weight, prod(shape) // size * length), size, length))
    )


def hqq(
    weight: Tensor, shape: list[int], bits: int, group_size: int, axis: int, **parts: Tensor
) -> Tensor:
    """Decode kind 2."""
    need(bits in (1, 2, 3, 4, 8) and axis in (0, 1), "type-known")
    need(
        group_size and prod(shape) % group_size == 0 and (bits == 3 or group_size * bits % 8 == 0),
        "layer-shape",
    )
    need(axis == 0, "hqq-axis")
    groups = prod(shape) // group_size
    dtype, rows = ("I32", -(-group_size // 10)) if bits == 3 else ("U8", group_size * bits // 8)
    expect(weight, dtype, [rows, groups])
    pair = scale_pair(parts["scales"], parts["zeros"], [1, groups])
    return decoded(
        f"hqq{bits}", shape, hqq_values(elements(dtype, weight.data), *pair, bits, group_size)
    )


def fp8(weight: Tensor, dtype: int, **scales: Tensor) -> Tensor:
    """Decode kind 3."""
    need(dtype == 9, "type-known")
    expect(weight, "F8_E4M3", weight.shape)
    for scale in scales.values():
        expect(scale, "F32", [])
    codes = floats("F8_E4M3", weight.data)
    return decoded("fp8", weight.shape, codes * floats("F32", scales["dequant_w_scale"].data))


def afq(weight: Tensor, scales: Tensor, biases: Tensor, bits: int, group_size: int) -> Tensor:
    """Decode kind 4."""
    need(bits in (2, 3, 4, 6, 8) and group_size in (32, 64, 128), "type-known")
    need(len(scales.shape) >= 2, "layer-shape")
    outer, inputs = scales.shape[:-1], scales.shape[-1] * group_size
    expect(weight, "U32", [*outer, inputs * bits // 32])
    pair = scale_pair(scales, biases, scales.shape)
    return decoded(f"afq{bits}", [*outer, inputs], afq_values(weight.data, *pair, bits, group_size))


def f8q8(weight: Tensor, num_blocks: int, shape: list[int]) -> Tensor:
    """Decode kind 5."""
    need(num_blocks == -(-prod(shape) // 32), "payload-length")
    return decoded("f8q8", shape, f8q8_values(payload(weight, 33 * num_blocks), prod(shape)))


def mxfp4(weight: Tensor, scales: Tensor) -> Tensor:
    """Decode kind 6."""
    need(weight.shape and weight.shape[-1] % 16 == 0, "layer-shape")
    outer, inputs = weight.shape[:-1], weight.shape[-1] * 2
    expect(weight, "U8", weight.shape)
    expect(scales, "U8", [*outer, inputs // 32])
    return decoded("mxfp4", [*outer, inputs], mxfp4_values(weight.data, scales.data))


def layer(key: str, kind: int, parts: Parts, bias: Tensor | None) -> dict[str, Tensor]:
    """The tensors of one layer."""
    decoders: dict[int, Any] = {GGML: ggml, HQQ: hqq, FP8: fp8, AFQ: afq, F8Q8: f8q8, MXFP4: mxfp4}
    weight = parts["weight"] if kind == UNQUANT else decoders[kind](**parts)
    if bias is None:
        return {f"{key}.weight": weight}
    need(
        bias.shape == weight.shape[:-1] or (kind == UNQUANT and bias.shape == weight.shape[:1]),
        "bias-shape",
    )
    return {f"{key}.weight": weight, f"{key}.bias": bias}
