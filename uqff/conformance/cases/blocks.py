"""GGML blocks, packed from chosen codes and scales.

The values of a block follow from the formulas of spec/quantization.md, and are never read back
from its bytes. As on that page, `d` is a block's scale and `m` or `dmin` that of its offset.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from uqff.conformance.cases.packing import Decoded, Entry, Shape, draw_entry, draw_integers

_LARGEST_F16 = 65504
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Block(NamedTuple):
    """The bytes of one block, and the values that they stand for."""

    data: bytes
    values: list[float]


def pack_bit_field(codes: Sequence[int], *, low_bit: int = 0, bits: int, width: int) -> bytes:
    """Pack `bits` bits of each code, from `low_bit` up, as the specification's `field` has them.

    The bytes form runs of `width`. A run holds `width` codes in the lowest bits of its bytes, the
    next `width` codes in the bits above, and so on.
    """
    codes_per_byte = 8 // bits
    data = bytearray(len(codes) // codes_per_byte)
    for index, code in enumerate(codes):
        run, index_in_run = divmod(index, width * codes_per_byte)
        level, byte_in_run = divmod(index_in_run, width)
        field = (code >> low_bit) % (1 << bits)
        data[run * width + byte_in_run] |= field << (bits * level)
    return bytes(data)


def _pack_f16(*numbers: float) -> bytes:
    return struct.pack(f"<{len(numbers)}e", *numbers)


def _pack_i8(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}b", *numbers)


def _pack_small_codes(codes: Sequence[int], bits: int) -> bytes:
    """Pack the codes of a q4 or q5 block of 32 values. Fifth bits come before the others."""
    fifth_bits = pack_bit_field(codes, low_bit=4, bits=1, width=1) if bits == 5 else b""
    return fifth_bits + pack_bit_field(codes, bits=4, width=16)


def _draw_centered_block(seed: str, d: float, _: float, *, bits: int) -> Block:
    """Draw a block of q4_0 or q5_0, in which the middle code stands for zero."""
    codes = draw_integers(seed, 32, 0, (1 << bits) - 1)
    middle = 1 << (bits - 1)
    values = [d * (code - middle) for code in codes]
    return Block(_pack_f16(d) + _pack_small_codes(codes, bits), values)


def _draw_offset_block(seed: str, d: float, m: float, *, bits: int) -> Block:
    """Draw a block of q4_1 or q5_1."""
    codes = draw_integers(seed, 32, 0, (1 << bits) - 1)
    values = [d * code + m for code in codes]
    return Block(_pack_f16(d, m) + _pack_small_codes(codes, bits), values)


def _draw_q8_0(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 32, -128, 127)
    return Block(_pack_f16(d) + _pack_i8(codes), [d * code for code in codes])


def _draw_q8_1(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 32, -128, 127)
    total = max(-_LARGEST_F16, min(d * sum(codes), _LARGEST_F16))
    return Block(_pack_f16(d, total) + _pack_i8(codes), [d * code for code in codes])


def _draw_q2k(seed: str, d: float, dmin: float) -> Block:
    codes = draw_integers(seed, 256, 0, 3)
    nibbles = draw_integers(f"{seed} scales", 32, 0, 15)
    scales, offsets = nibbles[:16], nibbles[16:]
    fields = [
        pack_bit_field(nibbles, bits=4, width=16),
        pack_bit_field(codes, bits=2, width=32),
        _pack_f16(d, dmin),
    ]
    values = [d * scales[i // 16] * code - dmin * offsets[i // 16] for i, code in enumerate(codes)]
    return Block(b"".join(fields), values)


def _draw_q3k(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 256, 0, 7)
    scales = draw_integers(f"{seed} scales", 16, 0, 63)
    fields = [
        pack_bit_field(codes, low_bit=2, bits=1, width=32),
        pack_bit_field(codes, bits=2, width=32),
        pack_bit_field(scales, bits=4, width=8),
        pack_bit_field(scales, low_bit=4, bits=2, width=4),
        _pack_f16(d),
    ]
    values = [d * (scales[i // 16] - 32) * (code - 4) for i, code in enumerate(codes)]
    return Block(b"".join(fields), values)


def _pack_six_bit_scales(scales: Sequence[int], offsets: Sequence[int]) -> bytes:
    """Pack the eight scales and eight offsets of q4k or q5k into twelve bytes.

    The first four of each are stored whole, under the top two bits of the last four. The low
    halves of the last four share the remaining bytes.
    """
    first_scales = [scales[j] | (scales[j + 4] >> 4) << 6 for j in range(4)]
    first_offsets = [offsets[j] | (offsets[j + 4] >> 4) << 6 for j in range(4)]
    low_halves = pack_bit_field([*scales[4:], *offsets[4:]], bits=4, width=4)
    return bytes(first_scales + first_offsets) + low_halves


def _draw_q4k_or_q5k(seed: str, d: float, dmin: float, *, bits: int) -> Block:
    codes = draw_integers(seed, 256, 0, (1 << bits) - 1)
    scales = draw_integers(f"{seed} scales", 8, 0, 63)
    offsets = draw_integers(f"{seed} offsets", 8, 0, 63)
    fields = [
        _pack_f16(d, dmin),
        _pack_six_bit_scales(scales, offsets),
        pack_bit_field(codes, low_bit=4, bits=1, width=32) if bits == 5 else b"",
        pack_bit_field(codes, bits=4, width=32),
    ]
    values = [d * scales[i // 32] * code - dmin * offsets[i // 32] for i, code in enumerate(codes)]
    return Block(b"".join(fields), values)


def _draw_q6k(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 256, 0, 63)
    scales = draw_integers(f"{seed} scales", 16, -128, 127)
    fields = [
        pack_bit_field(codes, bits=4, width=64),
        pack_bit_field(codes, low_bit=4, bits=2, width=32),
        _pack_i8(scales),
        _pack_f16(d),
    ]
    values = [d * scales[i // 16] * (code - 32) for i, code in enumerate(codes)]
    return Block(b"".join(fields), values)


def _draw_q8k(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 256, -127, 127)
    sums = [sum(codes[start : start + 16]) for start in range(0, 256, 16)]
    data = struct.pack("<f", d) + _pack_i8(codes) + struct.pack("<16h", *sums)
    return Block(data, [d * code for code in codes])


def _draw_iq4_nl(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 32, 0, 15)
    data = _pack_f16(d) + pack_bit_field(codes, bits=4, width=16)
    return Block(data, [d * _IQ4_LEVELS[code] for code in codes])


def _draw_iq4_xs(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 256, 0, 15)
    scales = draw_integers(f"{seed} scales", 8, 0, 63)
    fields = [
        _pack_f16(d),
        pack_bit_field(scales, low_bit=4, bits=2, width=1),
        pack_bit_field(scales, bits=4, width=1),
        pack_bit_field(codes, bits=4, width=16),
    ]
    values = [d * (scales[i // 32] - 32) * _IQ4_LEVELS[code] for i, code in enumerate(codes)]
    return Block(b"".join(fields), values)


def _draw_q2_0(seed: str, d: float, _: float) -> Block:
    codes = draw_integers(seed, 64, 0, 3)
    data = _pack_f16(d) + pack_bit_field(codes, bits=2, width=1)
    return Block(data, [d * (code - 1) for code in codes])


class BlockType(NamedTuple):
    """A GGML type. `draw` makes one block from a seed and the block's two scales."""

    code: int
    block_size: int
    draw: Callable[[str, float, float], Block]


BLOCK_TYPES = {
    "q4_0": BlockType(2, 32, partial(_draw_centered_block, bits=4)),
    "q4_1": BlockType(3, 32, partial(_draw_offset_block, bits=4)),
    "q5_0": BlockType(6, 32, partial(_draw_centered_block, bits=5)),
    "q5_1": BlockType(7, 32, partial(_draw_offset_block, bits=5)),
    "q8_0": BlockType(8, 32, _draw_q8_0),
    "q8_1": BlockType(9, 32, _draw_q8_1),
    "q2k": BlockType(10, 256, _draw_q2k),
    "q3k": BlockType(11, 256, _draw_q3k),
    "q4k": BlockType(12, 256, partial(_draw_q4k_or_q5k, bits=4)),
    "q5k": BlockType(13, 256, partial(_draw_q4k_or_q5k, bits=5)),
    "q6k": BlockType(14, 256, _draw_q6k),
    "q8k": BlockType(15, 256, _draw_q8k),
}
GGUF_ONLY_BLOCK_TYPES = {
    "iq4_nl": BlockType(20, 32, _draw_iq4_nl),
    "iq4_xs": BlockType(23, 256, _draw_iq4_xs),
    "q2_0": BlockType(42, 64, _draw_q2_0),
}
GGML_CODES = {"f32": 0, "f16": 1, "bf16": 30}
GGML_CODES |= {type: block_type.code for type, block_type in BLOCK_TYPES.items()}


def _draw_scales(type: str, seed: str) -> tuple[float, float]:
    """Draw a block's two scales, so that they use every byte of the floats that hold them."""
    if type == "q8k":  # the one type whose scale is an F32
        (mantissa,) = draw_integers(f"{seed} d", 1, 1 << 23, (1 << 24) - 1)
        return math.ldexp(mantissa, -31), 0
    fractions = draw_integers(f"{seed} d", 2, -1023, 1023)
    d, m = (math.copysign(1024 + abs(fraction), fraction) * 2**-18 for fraction in fractions)
    return d, m


def draw_ggml_payload(
    type: str, shape: Shape, seed: str = "", scales: Sequence[tuple[float, float]] = ()
) -> tuple[bytes, Decoded | Entry]:
    """Return the payload of a tensor of a GGML type, and what it stands for.

    `scales` holds the two scales of each block. Without it they are drawn too.
    """
    block_type = BLOCK_TYPES.get(type) or GGUF_ONLY_BLOCK_TYPES.get(type)
    if block_type is None:
        entry = draw_entry(type.upper(), shape, seed)
        return entry.data, entry
    blocks = []
    for number in range(math.prod(shape) // block_type.block_size):
        block_seed = f"{type} {seed} {number}"
        d, m = scales[number] if scales else _draw_scales(type, block_seed)
        blocks.append(block_type.draw(block_seed, d, m))
    values = [value for block in blocks for value in block.values]
    return b"".join(block.data for block in blocks), Decoded(type, shape, values)
