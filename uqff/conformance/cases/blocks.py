"""GGML blocks, packed from chosen codes and scales. Their values follow from the formulas, not from the bytes."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from uqff.conformance.cases.packing import Decoded, Entry, Shape, dense, draw

Block: TypeAlias = tuple[
    bytes, list[float]
]  # the values are exact as float64, and are rounded once


def _plane(codes: Sequence[int], low_bit: int, bits: int, width: int) -> bytes:
    """Some bits of each code. A run of `width` bytes takes `width` codes in its lowest bits, the next above them."""
    share = 8 // bits
    data = bytearray(len(codes) // share)
    for at, code in enumerate(codes):
        field = code >> low_bit & (1 << bits) - 1
        data[at // (width * share) * width + at % width] |= field << bits * (at // width % share)
    return bytes(data)


def _halves(seed: str) -> list[float]:
    """Two f16 numbers of either sign that use both of their bytes."""
    return [
        (abs(code) + 1024) * math.copysign(2**-18, code)
        for code in draw(f"{seed} d", 2, -1023, 1023)
    ]


def _f16(*numbers: float) -> bytes:
    return struct.pack(f"<{len(numbers)}e", *numbers)


def _i8(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}b", *numbers)


def _simple(bits: int, has_offset: bool, seed: str) -> Block:
    (d, m), q = _halves(seed), draw(seed, 32, 0, (1 << bits) - 1)
    codes = (_plane(q, 4, 1, 1) if bits == 5 else b"") + _plane(q, 0, 4, 16)
    if has_offset:
        return _f16(d, m) + codes, [d * code + m for code in q]
    return _f16(d) + codes, [d * (code - (1 << bits - 1)) for code in q]


def _q8(has_sum: bool, seed: str) -> Block:
    d, q = _halves(seed)[0], draw(seed, 32, -128, 127)
    return _f16(*[d, d * sum(q)][: 1 + has_sum]) + _i8(q), [d * code for code in q]


def _q2k(seed: str) -> Block:
    (d, dmin), q, pairs = _halves(seed), draw(seed, 256, 0, 3), draw(f"{seed} scales", 32, 0, 15)
    values = [d * pairs[at // 16] * code - dmin * pairs[16 + at // 16] for at, code in enumerate(q)]
    return _plane(pairs, 0, 4, 16) + _plane(q, 0, 2, 32) + _f16(d, dmin), values


def _q3k(seed: str) -> Block:
    d, q, scales = _halves(seed)[0], draw(seed, 256, 0, 7), draw(f"{seed} scales", 16, 0, 63)
    data = (
        _plane(q, 2, 1, 32)
        + _plane(q, 0, 2, 32)
        + _plane(scales, 0, 4, 8)
        + _plane(scales, 4, 2, 4)
        + _f16(d)
    )
    return data, [d * (scales[at // 16] - 32) * (code - 4) for at, code in enumerate(q)]


def _q45k(bits: int, seed: str) -> Block:
    (d, dmin), q = _halves(seed), draw(seed, 256, 0, (1 << bits) - 1)
    scales, offsets = draw(f"{seed} scales", 8, 0, 63), draw(f"{seed} offsets", 8, 0, 63)
    packed = [six[j] | six[j + 4] >> 4 << 6 for six in (scales, offsets) for j in range(4)]
    packed += [scales[j] & 15 | (offsets[j] & 15) << 4 for j in range(4, 8)]
    data = (
        _f16(d, dmin)
        + bytes(packed)
        + (_plane(q, 4, 1, 32) if bits == 5 else b"")
        + _plane(q, 0, 4, 32)
    )
    return data, [
        d * scales[at // 32] * code - dmin * offsets[at // 32] for at, code in enumerate(q)
    ]


def _q6k(seed: str) -> Block:
    d, q, scales = _halves(seed)[0], draw(seed, 256, 0, 63), draw(f"{seed} scales", 16, -128, 127)
    data = _plane(q, 0, 4, 64) + _plane(q, 4, 2, 32) + _i8(scales) + _f16(d)
    return data, [d * scales[at // 16] * (code - 32) for at, code in enumerate(q)]


def _q8k(seed: str) -> Block:
    d, q = draw(f"{seed} d", 1, 1 << 23, (1 << 24) - 1)[0] * 2**-31, draw(seed, 256, -127, 127)
    sums = struct.pack("<16h", *(sum(q[at : at + 16]) for at in range(0, 256, 16)))
    return struct.pack("<f", d) + _i8(q) + sums, [d * code for code in q]


class BlockType(NamedTuple):
    code: int
    size: int
    pack: Callable[[str], Block]


BLOCK_TYPES = {
    "q4_0": BlockType(2, 32, partial(_simple, 4, False)),
    "q4_1": BlockType(3, 32, partial(_simple, 4, True)),
    "q5_0": BlockType(6, 32, partial(_simple, 5, False)),
    "q5_1": BlockType(7, 32, partial(_simple, 5, True)),
    "q8_0": BlockType(8, 32, partial(_q8, False)),
    "q8_1": BlockType(9, 32, partial(_q8, True)),
    "q2k": BlockType(10, 256, _q2k),
    "q3k": BlockType(11, 256, _q3k),
    "q4k": BlockType(12, 256, partial(_q45k, 4)),
    "q5k": BlockType(13, 256, partial(_q45k, 5)),
    "q6k": BlockType(14, 256, _q6k),
    "q8k": BlockType(15, 256, _q8k),
}
GGML_CODES = {"f32": 0, "f16": 1, "bf16": 30} | {
    name: row.code for name, row in BLOCK_TYPES.items()
}


def ggml_blocks(type: str, shape: Shape, seed: str = "") -> tuple[bytes, Decoded | Entry]:
    """The payload of a tensor of any type in `GGML_CODES`, and what it stands for."""
    if type not in BLOCK_TYPES:
        plain = dense(type.upper(), shape, seed)
        return plain.data, plain
    _, size, pack = BLOCK_TYPES[type]
    blocks = [pack(f"{type} {seed} {number}") for number in range(math.prod(shape) // size)]
    values = np.array([values for _, values in blocks], np.float64).astype(np.float32)
    return b"".join(data for data, _ in blocks), Decoded(type, shape, values)
