"""The numbers of minimal_reader.py: elements, quantized blocks, and the kinds of layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MALFORMED, INVALID, UNSUPPORTED = "malformed", "invalid", "unsupported"

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]


class RefusalError(Exception):
    """Its arguments are the verdict and the rule."""


def require(condition: object, verdict: str, rule: str) -> None:
    if not condition:
        raise RefusalError(verdict, rule)


# safetensors.md: elements

PLAIN = {"BOOL": "u1", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4", "U64": "u8"}
PLAIN |= {"I64": "i8", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "f4"}
# Bits of the exponent and of the mantissa, the bias, and the codes that are NaN.
SMALL = {
    "F8_E5M2": (5, 2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3": (4, 3, 7, [0x7F, 0xFF]),
    "F8_E4M3FNUZ": (4, 3, 8, [0x80]),
    "F8_E5M2FNUZ": (5, 2, 16, [0x80]),
    "F6_E2M3": (2, 3, 1, []),
    "F6_E3M2": (3, 2, 3, []),
    "F4": (2, 1, 1, []),
}
BITS = {name: 8 * int(code[1]) for name, code in PLAIN.items()} | {"C64": 64, "BF16": 16, "F8_E8M0": 8}
BITS |= {name: 1 + row[0] + row[1] for name, row in SMALL.items()}


def read(data: bytes, code: str) -> Array:
    return np.frombuffer(data, "<" + code)


def stream(data: bytes, bits: int) -> Array:
    digits = np.unpackbits(read(data, "u1"), bitorder="little").reshape(-1, bits)
    return np.asarray(digits @ (1 << np.arange(bits)))


def numbers(dtype: str, data: bytes) -> Array:
    if dtype in PLAIN:
        return read(data, PLAIN[dtype])
    if dtype == "BF16":
        return (read(data, "u2").astype(np.uint32) << 16).view(np.float32)
    codes = stream(data, BITS[dtype])
    if dtype == "F8_E8M0":
        return np.asarray(np.where(codes == 255, np.nan, 2.0 ** (codes - 127)), np.float32)
    exponent_bits, mantissa_bits, bias, nans = SMALL[dtype]
    e, m = codes >> mantissa_bits & 2**exponent_bits - 1, (codes & 2**mantissa_bits - 1) / 2**mantissa_bits
    size = np.where(e == 0, m * 2.0 ** (1 - bias), (1 + m) * 2.0 ** (e - bias))
    size[(e == 31) & (dtype == "F8_E5M2")] = np.inf
    size[np.isin(codes, nans)] = np.nan
    return np.asarray(np.where(codes >> exponent_bits + mantissa_bits, -size, size), np.float32)


class Tensor(NamedTuple):
    dtype: str
    shape: Shape
    data: bytes
    quantized: str | None = None  # the type that was decoded to give these F32

    def floats(self) -> Array:
        return numbers(self.dtype, self.data).astype(np.float32).reshape(self.shape)


# quantization.md

GGML_DENSE = {0: "F32", 1: "F16", 30: "BF16"}
GGML = {2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20), 6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34)}
GGML |= {9: ("q8_1", 32, 36), 10: ("q2k", 256, 84), 11: ("q3k", 256, 110), 12: ("q4k", 256, 144)}
GGML |= {13: ("q5k", 256, 176), 14: ("q6k", 256, 210), 15: ("q8k", 256, 292)}


def decode_block(type: str, size: int, block: bytes) -> Array:
    b = read(block, "u1").astype(int)

    def field(at: int, bits: int, width: int, count: int = size) -> Any:
        i, k = np.arange(count), 8 // bits
        return (b[at + i // (width * k) * width + i % width] >> bits * (i // width % k) & 2**bits - 1).astype("f4")

    def get(code: str, at: int, count: int = 1) -> Any:
        return read(block[at : at + count * int(code[1])], code).astype("f4")

    def each(groups: Array) -> Any:
        return np.repeat(groups, size // len(groups)).astype("f4")

    def k_affine(q: Array) -> Any:
        sc = np.concatenate([b[4:8] & 63, (b[12:16] & 15) + 16 * (b[4:8] >> 6)])
        mn = np.concatenate([b[8:12] & 63, (b[12:16] >> 4) + 16 * (b[8:12] >> 6)])
        return get("f2", 0) * each(sc) * q - get("f2", 2) * each(mn)

    def k_signed(d: int, sc: Array, q: Array) -> Any:
        return get("f2", d) * each(sc) * q

    formulas: dict[str, Callable[[], Array]] = {
        "q4_0": lambda: get("f2", 0) * (field(2, 4, 16) - 8),
        "q4_1": lambda: get("f2", 0) * field(4, 4, 16) + get("f2", 2),
        "q5_0": lambda: get("f2", 0) * (field(6, 4, 16) + 16 * field(2, 1, 1) - 16),
        "q5_1": lambda: get("f2", 0) * (field(8, 4, 16) + 16 * field(4, 1, 1)) + get("f2", 2),
        "q8_0": lambda: get("f2", 0) * get("i1", 2, 32),
        "q8_1": lambda: get("f2", 0) * get("i1", 4, 32),
        "q2k": lambda: get("f2", 80) * each(b[:16] & 15) * field(16, 2, 32) - get("f2", 82) * each(b[:16] >> 4),
        "q3k": lambda: k_signed(
            108, field(96, 4, 8, 16) + 16 * field(104, 2, 4, 16) - 32, field(32, 2, 32) + 4 * field(0, 1, 32) - 4
        ),
        "q4k": lambda: k_affine(field(16, 4, 32)),
        "q5k": lambda: k_affine(field(48, 4, 32) + 16 * field(16, 1, 32)),
        "q6k": lambda: k_signed(208, get("i1", 192, 16), field(0, 4, 64) + 16 * field(128, 2, 32) - 32),
        "q8k": lambda: get("f4", 0) * get("i1", 4, 256),
    }
    return formulas[type]()


# layers.md. A layer is a dict of its fields, as integers, and its arrays.

Layer = dict[str, Any]


def decoded(type: str, shape: Shape, values: Any) -> Tensor:
    return Tensor("F32", shape, (np.asarray(values, np.float32) + np.float32(0)).astype("<f4").tobytes(), type)


def blocks_of(layer: Layer, count: int, nbytes: int) -> list[bytes]:
    data = layer["weight"].data
    require(layer["weight"].dtype == "U8", INVALID, "layer-parts")
    require(len(data) == count * nbytes and layer.get("num_blocks", count) == count, INVALID, "payload-length")
    return [data[at * nbytes : (at + 1) * nbytes] for at in range(count)]


def check_arrays(layer: Layer, dtypes: str, shape: Shape, *names: str) -> None:
    dtype = layer[names[0]].dtype
    require(
        dtype in dtypes.split() and all(layer[name][:2] == (dtype, shape) for name in names), INVALID, "layer-parts"
    )


def ggml(layer: Layer) -> Tensor:
    code, shape = layer["dtype"], layer["shape"]
    if dtype := GGML_DENSE.get(code):
        return Tensor(dtype, shape, b"".join(blocks_of(layer, math.prod(shape), BITS[dtype] // 8)))
    require(code in GGML, UNSUPPORTED, "type-known")
    type, size, nbytes = GGML[code]
    require(shape and shape[-1] % size == 0, INVALID, "layer-shape")
    blocks = blocks_of(layer, math.prod(shape) // size, nbytes)
    return decoded(type, shape, [decode_block(type, size, block) for block in blocks])


def hqq(layer: Layer) -> Tensor:
    bits, group, shape = layer["bits"], layer["group_size"], layer["shape"]
    require(bits in (1, 2, 3, 4, 8) and layer["axis"] in (0, 1), UNSUPPORTED, "type-known")
    require(layer["axis"] == 0, UNSUPPORTED, "hqq-axis")
    require(group and math.prod(shape) % group == 0 and (bits == 3 or group * bits % 8 == 0), INVALID, "layer-shape")
    k, columns = 10 if bits == 3 else 8 // bits, math.prod(shape) // group
    lanes, r = -(-group // k), np.arange(group)
    check_arrays(layer, "I32" if bits == 3 else "U8", (lanes, columns), "weight")
    check_arrays(layer, "F32 F16 BF16", (1, columns), "scales", "zeros")
    words = numbers(layer["weight"].dtype, layer["weight"].data).reshape(lanes, columns)
    q = (words[r % lanes] >> bits * (k - 1 - r // lanes)[:, None] & 2**bits - 1).astype("f4")
    return decoded(f"hqq{bits}", shape, (q - layer["zeros"].floats()) * layer["scales"].floats())


def fp8(layer: Layer) -> Tensor:
    require(layer["dtype"] == 9, UNSUPPORTED, "type-known")
    check_arrays(layer, "F8_E4M3", layer["weight"].shape, "weight")
    check_arrays(layer, "F32", (), "dequant_w_scale", "dequant_x_scale", "quant_scale")
    return decoded("fp8", layer["weight"].shape, layer["weight"].floats() * layer["dequant_w_scale"].floats())


def afq(layer: Layer) -> Tensor:
    bits, group, groups = layer["bits"], layer["group_size"], layer["scales"].shape
    require(bits in (2, 3, 4, 6, 8) and group in (32, 64, 128), UNSUPPORTED, "type-known")
    require(len(groups) >= 2, INVALID, "layer-shape")
    check_arrays(layer, "U32", (*groups[:-1], groups[-1] * group * bits // 32), "weight")
    check_arrays(layer, "F32 F16 BF16", groups, "scales", "biases")
    q = stream(layer["weight"].data, bits).reshape(*groups, group).astype("f4")
    values = q * layer["scales"].floats()[..., None] + layer["biases"].floats()[..., None]
    return decoded(f"afq{bits}", (*groups[:-1], groups[-1] * group), values)


def f8q8(layer: Layer) -> Tensor:
    count = math.prod(layer["shape"])
    blocks = blocks_of(layer, -(-count // 32), 33)
    values = [read(block[1:], "i1") * (numbers("F8_E4M3", block[:1]) / np.float32(416)) for block in blocks]
    return decoded("f8q8", layer["shape"], np.ravel(values)[:count])


def mxfp4(layer: Layer) -> Tensor:
    packed = layer["weight"].shape
    require(packed and packed[-1] % 16 == 0, INVALID, "layer-shape")
    check_arrays(layer, "U8", packed, "weight")
    check_arrays(layer, "U8", (*packed[:-1], packed[-1] // 16), "scales")
    scales = (read(layer["scales"].data, "u1").astype(np.uint32) << 23).view(np.float32)
    values = numbers("F4", layer["weight"].data).reshape(-1, 32) * scales[:, None]
    return decoded("mxfp4", (*packed[:-1], packed[-1] * 2), values)


def layer_tensors(key: str, kind: int, layer: Layer, bias: Tensor | None) -> dict[str, Tensor]:
    weight = layer["weight"] if kind == 1 else {0: ggml, 2: hqq, 3: fp8, 4: afq, 5: f8q8, 6: mxfp4}[kind](layer)
    shapes = [weight.shape[:-1], *([weight.shape[:1]] if kind == 1 else [])]
    require(bias is None or bias.shape in shapes, INVALID, "bias-shape")
    return {f"{key}.weight": weight} | ({} if bias is None else {f"{key}.bias": bias})
