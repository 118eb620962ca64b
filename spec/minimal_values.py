"""The numbers that bytes stand for, after safetensors.md and quantization.md.

This is the lowest part of minimal_reader.py. Short names such as `d` and `q` are those of the
pages. Arrays of values are flat.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]


class Tensor(NamedTuple):
    """Little-endian elements of `dtype`. Those of a quantized tensor are its decoded values."""

    dtype: str
    shape: list[int]
    data: bytes
    quantized_type: str = ""


class RefusalError(Exception):
    """The input breaks a rule, whose ID is the argument."""


def require(condition: object, rule: str) -> None:
    """Refuse the input unless the condition holds."""
    if not condition:
        raise RefusalError(rule)


class SmallFloat(NamedTuple):
    """The layout of a float type of 8 bits or fewer."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    nans: list[int]


# The dtypes that numpy has. A C64 is read as two F32.
NUMPY_DTYPES = {
    "BOOL": "<u1",
    "U8": "<u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<f4",
}
SMALL_FLOATS = {
    "F8_E5M2": SmallFloat(5, 2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3": SmallFloat(4, 3, 7, [0x7F, 0xFF]),
    "F8_E4M3FNUZ": SmallFloat(4, 3, 8, [0x80]),
    "F8_E5M2FNUZ": SmallFloat(5, 2, 16, [0x80]),
    "F6_E2M3": SmallFloat(2, 3, 1, []),
    "F6_E3M2": SmallFloat(3, 2, 3, []),
    "F4": SmallFloat(2, 1, 1, []),
}
BITS = {dtype: 8 * np.dtype(code).itemsize for dtype, code in NUMPY_DTYPES.items()}
BITS |= {dtype: 1 + row.exponent_bits + row.mantissa_bits for dtype, row in SMALL_FLOATS.items()}
BITS |= {"C64": 64, "BF16": 16, "F8_E8M0": 8}


def read_stream(data: bytes, bits: int) -> Array:
    """Read unsigned codes of up to 8 bits, starting at the lowest bit of the first byte."""
    single_bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    return np.packbits(single_bits.reshape(-1, bits), axis=1, bitorder="little").ravel()


def tabulate_small_float(dtype: str) -> Array:
    """Return the value of every code of a float type of 8 bits or fewer."""
    codes = np.arange(2 ** BITS[dtype])
    if dtype == "F8_E8M0":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    exponent_bits, mantissa_bits, bias, nans = SMALL_FLOATS[dtype]
    exponents = (codes >> mantissa_bits) % 2**exponent_bits
    fractions = codes % 2**mantissa_bits / 2**mantissa_bits
    subnormals = fractions * 2.0 ** (1 - bias)
    normals = (1 + fractions) * 2.0 ** (exponents - bias)
    values: Array = np.where(exponents == 0, subnormals, normals)
    if dtype == "F8_E5M2":
        values[exponents == 31] = np.inf
    values[len(codes) // 2 :] *= -1  # the upper half has the sign bit
    values[nans] = np.nan
    return values


def read_elements(dtype: str, data: bytes) -> Array:
    """Read dense elements. A float type that numpy lacks is widened to float32."""
    if dtype in NUMPY_DTYPES:
        return np.frombuffer(data, NUMPY_DTYPES[dtype])
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    values: Array = tabulate_small_float(dtype)[read_stream(data, BITS[dtype])]
    return values.astype(np.float32)


def read_floats(dtype: str, data: bytes) -> Array:
    """Read dense elements as float32."""
    return read_elements(dtype, data).astype(np.float32)


class Blocks:
    """The blocks of a tensor. Each method gives float32 numbers, in one row for each block."""

    def __init__(self, data: bytes, block_size: int, block_nbytes: int) -> None:
        self.bytes = np.frombuffer(data, np.uint8).reshape(-1, block_nbytes)
        self.block_size = block_size

    def read_numbers(self, dtype: str, start: int, count: int = 1) -> Floats:
        """Read whole elements, from the byte `start` on."""
        data = self.bytes[:, start : start + count * BITS[dtype] // 8].tobytes()
        return read_floats(dtype, data).reshape(-1, count)

    def read_field(self, start: int, bits: int, width: int, count: int | None = None) -> Floats:
        """Read the pages' `field(start, bits, width)`: one item for each value, or `count`."""
        index = np.arange(count or self.block_size)
        items_per_byte = 8 // bits
        run, index_in_run = np.divmod(index, width * items_per_byte)
        level, byte_in_run = np.divmod(index_in_run, width)
        shifted = self.bytes[:, start + run * width + byte_in_run] >> (bits * level)
        return np.asarray(shifted % 2**bits, np.float32)

    def spread(self, group_numbers: Array) -> Floats:
        """Repeat the number of each group for every value in that group."""
        return np.repeat(group_numbers, self.block_size // group_numbers.shape[1], axis=1)


def decode_q4_0(blocks: Blocks) -> Array:
    return blocks.read_numbers("F16", 0) * (blocks.read_field(2, 4, 16) - 8)


def decode_q4_1(blocks: Blocks) -> Array:
    d, m = blocks.read_numbers("F16", 0), blocks.read_numbers("F16", 2)
    return d * blocks.read_field(4, 4, 16) + m


def decode_q5_0(blocks: Blocks) -> Array:
    q = blocks.read_field(6, 4, 16) + 16 * blocks.read_field(2, 1, 1) - 16
    return blocks.read_numbers("F16", 0) * q


def decode_q5_1(blocks: Blocks) -> Array:
    d, m = blocks.read_numbers("F16", 0), blocks.read_numbers("F16", 2)
    q = blocks.read_field(8, 4, 16) + 16 * blocks.read_field(4, 1, 1)
    return d * q + m


def decode_q8_0(blocks: Blocks) -> Array:
    return blocks.read_numbers("F16", 0) * blocks.read_numbers("I8", 2, 32)


def decode_q8_1(blocks: Blocks) -> Array:
    return blocks.read_numbers("F16", 0) * blocks.read_numbers("I8", 4, 32)


def decode_q2k(blocks: Blocks) -> Array:
    d, dmin = blocks.read_numbers("F16", 80), blocks.read_numbers("F16", 82)
    scales, offsets = blocks.bytes[:, :16] & 15, blocks.bytes[:, :16] >> 4
    return blocks.spread(d * scales) * blocks.read_field(16, 2, 32) - blocks.spread(dmin * offsets)


def decode_q3k(blocks: Blocks) -> Array:
    scales = blocks.read_field(96, 4, 8, 16) + 16 * blocks.read_field(104, 2, 4, 16) - 32
    q = blocks.read_field(32, 2, 32) + 4 * blocks.read_field(0, 1, 32) - 4
    return blocks.spread(blocks.read_numbers("F16", 108) * scales) * q


def apply_six_bit_scales(blocks: Blocks, q: Floats) -> Array:
    """Turn the codes of q4k or q5k into values. The two types store their scales alike."""
    d, dmin = blocks.read_numbers("F16", 0), blocks.read_numbers("F16", 2)
    first, second, third = blocks.bytes[:, 4:8], blocks.bytes[:, 8:12], blocks.bytes[:, 12:16]
    scales = np.hstack([first & 63, (third & 15) + 16 * (first >> 6)])
    offsets = np.hstack([second & 63, (third >> 4) + 16 * (second >> 6)])
    return blocks.spread(d * scales) * q - blocks.spread(dmin * offsets)


def decode_q4k(blocks: Blocks) -> Array:
    return apply_six_bit_scales(blocks, blocks.read_field(16, 4, 32))


def decode_q5k(blocks: Blocks) -> Array:
    q = blocks.read_field(48, 4, 32) + 16 * blocks.read_field(16, 1, 32)
    return apply_six_bit_scales(blocks, q)


def decode_q6k(blocks: Blocks) -> Array:
    d, scales = blocks.read_numbers("F16", 208), blocks.read_numbers("I8", 192, 16)
    q = blocks.read_field(0, 4, 64) + 16 * blocks.read_field(128, 2, 32) - 32
    return blocks.spread(d * scales) * q


def decode_q8k(blocks: Blocks) -> Array:
    return blocks.read_numbers("F32", 0) * blocks.read_numbers("I8", 4, 256)


class BlockType(NamedTuple):
    """A row of the table of GGML types."""

    name: str
    block_size: int
    block_nbytes: int
    decode: Callable[[Blocks], Array]


GGML_BLOCK_TYPES = {
    2: BlockType("q4_0", 32, 18, decode_q4_0),
    3: BlockType("q4_1", 32, 20, decode_q4_1),
    6: BlockType("q5_0", 32, 22, decode_q5_0),
    7: BlockType("q5_1", 32, 24, decode_q5_1),
    8: BlockType("q8_0", 32, 34, decode_q8_0),
    9: BlockType("q8_1", 32, 36, decode_q8_1),
    10: BlockType("q2k", 256, 84, decode_q2k),
    11: BlockType("q3k", 256, 110, decode_q3k),
    12: BlockType("q4k", 256, 144, decode_q4k),
    13: BlockType("q5k", 256, 176, decode_q5k),
    14: BlockType("q6k", 256, 210, decode_q6k),
    15: BlockType("q8k", 256, 292, decode_q8k),
}


def decode_afq(weight: Tensor, scales: Tensor, biases: Tensor, bits: int, group_size: int) -> Array:
    q = read_stream(weight.data, bits).reshape(-1, group_size)
    group_scales = read_floats(scales.dtype, scales.data)[:, None]
    group_biases = read_floats(biases.dtype, biases.data)[:, None]
    return np.ravel(q * group_scales + group_biases)


def decode_hqq(weight: Tensor, scales: Tensor, zeros: Tensor, bits: int, group_size: int) -> Array:
    column_scales = read_floats(scales.dtype, scales.data)
    column_zeros = read_floats(zeros.dtype, zeros.data)
    codes_per_word = 10 if bits == 3 else 8 // bits
    # The highest bits of all the words hold the first rows, and the next bits the next rows.
    shifts = bits * np.arange(codes_per_word)[::-1, None]
    codes = np.ravel(read_elements(weight.dtype, weight.data) >> shifts) % 2**bits
    q = codes[: group_size * len(column_scales)].reshape(group_size, len(column_scales))
    return np.ravel((q.astype(np.float32) - column_zeros) * column_scales)


def decode_fp8(weight: Tensor, scale: Tensor) -> Array:
    return read_floats("F8_E4M3", weight.data) * read_floats("F32", scale.data)


def decode_f8q8(data: bytes) -> Array:
    """Decode whole blocks, with the zeros that fill up the last one."""
    blocks = Blocks(data, 32, 33)
    scales = blocks.read_numbers("F8_E4M3", 0) / np.float32(416)
    return np.ravel(blocks.read_numbers("I8", 1, 32) * scales)


def decode_mxfp4(weight: Tensor, exponents: Tensor) -> Array:
    scales = (read_elements("U8", exponents.data).astype(np.uint32) << 23).view(np.float32)
    return np.ravel(read_floats("F4", weight.data).reshape(-1, 32) * scales[:, None])
