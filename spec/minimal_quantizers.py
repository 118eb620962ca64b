"""The plainest quantizer for each type of quantization.md. Part of minimal_writer.py.

Each takes its scales from the extremes of a block and rounds to the nearest code, without any
search. Short names such as `d` and `q` are those of the page.
"""

import numpy as np
from minimal_values import BITS, Array, require, tabulate_small_float

GROUP_SIZE = 64  # for AFQ and HQQ


def round_codes(values: Array, scales: Array, lowest: int, highest: int) -> Array:
    """Divide values by their scales and round them to codes. A scale of 0 gives the code 0."""
    quotients = np.where(scales == 0, 0, values / scales)
    return np.clip(np.rint(quotients), lowest, highest).astype(np.int64)


def find_peaks(values: Array) -> Array:
    """Return the value of the greatest magnitude along the last axis, with its sign."""
    return np.take_along_axis(values, np.abs(values).argmax(axis=-1, keepdims=True), axis=-1)


def narrow_scales(scales: Array) -> Array:
    """Round scales to the F16 that will be stored, so that codes are chosen for those."""
    narrowed = scales.astype("<f2")
    require(np.isfinite(narrowed).all(), "scale-in-range")
    return narrowed


def round_to_small_float(values: Array, dtype: str) -> Array:
    """Return the code of the nearest number in a float type of 8 bits or fewer."""
    sign_bit = 2 ** BITS[dtype] // 2
    magnitudes = tabulate_small_float(dtype)[:sign_bit]
    codes = np.nanargmin(np.abs(np.abs(values)[..., None] - magnitudes), axis=-1)
    signed_codes: Array = np.where(values < 0, codes + sign_bit, codes)
    return signed_codes


def pack_stream(codes: Array, bits: int) -> bytes:
    """Pack unsigned codes into one stream of bits, starting at the lowest of the first byte."""
    single_bits = (codes.reshape(-1, 1) >> np.arange(bits)) & 1
    return np.packbits(single_bits, bitorder="little").tobytes()


def pack_field(codes: Array, bits: int, width: int) -> Array:
    """Pack the low `bits` of each block's codes as the page's `field(at, bits, width)`."""
    items_per_byte = 8 // bits
    runs = (codes % 2**bits).reshape(len(codes), -1, items_per_byte, width)
    shifted = runs << (bits * np.arange(items_per_byte))[:, None]
    return np.asarray(shifted.sum(axis=2), np.uint8)


def join_fields(*fields: Array) -> bytes:
    """Make blocks from their fields, each of which has one item on its first axis per block."""
    columns = [np.ascontiguousarray(field).reshape(len(field), -1) for field in fields]
    return np.hstack([column.view(np.uint8) for column in columns]).tobytes()


def quantize_signed(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Return an F16 scale and signed codes for each block. The peak gets the lowest code."""
    half = 2**bits // 2
    d = narrow_scales(find_peaks(blocks) / -half)
    return d, round_codes(blocks, d, -half, half - 1)


def quantize_with_offset(blocks: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return an F16 scale, an F16 offset and unsigned codes for each block."""
    highest = 2**bits - 1
    m = narrow_scales(blocks.min(axis=1, keepdims=True))
    d = narrow_scales(np.ptp(blocks, axis=1, keepdims=True) / highest)
    return d, m, round_codes(blocks - m, d, 0, highest)


def encode_q4_0(blocks: Array) -> bytes:
    d, q = quantize_signed(blocks, 4)
    return join_fields(d, pack_field(q + 8, 4, 16))


def encode_q4_1(blocks: Array) -> bytes:
    d, m, q = quantize_with_offset(blocks, 4)
    return join_fields(d, m, pack_field(q, 4, 16))


def encode_q5_0(blocks: Array) -> bytes:
    d, signed_codes = quantize_signed(blocks, 5)
    q = signed_codes + 16
    return join_fields(d, pack_field(q >> 4, 1, 1), pack_field(q, 4, 16))


def encode_q5_1(blocks: Array) -> bytes:
    d, m, q = quantize_with_offset(blocks, 5)
    return join_fields(d, m, pack_field(q >> 4, 1, 1), pack_field(q, 4, 16))


def encode_q8_0(blocks: Array) -> bytes:
    d, q = quantize_signed(blocks, 8)
    return join_fields(d, q.astype(np.int8))


def encode_q8_1(blocks: Array) -> bytes:
    d, q = quantize_signed(blocks, 8)
    return join_fields(d, narrow_scales(d * q.sum(axis=1, keepdims=True)), q.astype(np.int8))


def encode_q8k(blocks: Array) -> bytes:
    d = (find_peaks(blocks) / -128).astype("<f4")
    q = round_codes(blocks, d, -128, 127)
    sums = q.reshape(len(q), 16, 16).sum(axis=2)
    return join_fields(d, q.astype(np.int8), sums.astype("<i2"))


def quantize_signed_groups(blocks: Array, bits: int, scale_bits: int) -> tuple[Array, Array, Array]:
    """Quantize to q3k or q6k. Return `d`, the signed scale of each group, and signed codes."""
    half = 2**bits // 2
    groups = blocks.reshape(len(blocks), 16, 16)
    d, scales = quantize_signed(find_peaks(groups).squeeze(axis=2) / -half, scale_bits)
    q = round_codes(groups, (d * scales)[..., None], -half, half - 1)
    return d, scales, q.reshape(blocks.shape)


def encode_q3k(blocks: Array) -> bytes:
    d, signed_scales, signed_codes = quantize_signed_groups(blocks, 3, 6)
    scales, q = signed_scales + 32, signed_codes + 4
    codes = pack_field(q >> 2, 1, 32), pack_field(q, 2, 32)
    return join_fields(*codes, pack_field(scales, 4, 8), pack_field(scales >> 4, 2, 4), d)


def encode_q6k(blocks: Array) -> bytes:
    d, scales, signed_codes = quantize_signed_groups(blocks, 6, 8)
    q = signed_codes + 32
    return join_fields(pack_field(q, 4, 64), pack_field(q >> 4, 2, 32), scales.astype(np.int8), d)


def quantize_unsigned(numbers: Array, highest: int) -> tuple[Array, Array]:
    """Return an F16 scale and codes for each row of numbers, none of which is negative."""
    d = narrow_scales(numbers.max(axis=1, keepdims=True) / highest)
    return d, round_codes(numbers, d, 0, highest)


def quantize_offset_groups(groups: Array, highest_code: int, highest_scale: int) -> list[Array]:
    """Quantize to q2k, q4k or q5k. Return `d`, `dmin`, the groups' scales and offsets, and `q`."""
    depths = -groups.min(axis=2, initial=0)  # how far each group reaches below zero
    d, scales = quantize_unsigned((groups.max(axis=2) + depths) / highest_code, highest_scale)
    dmin, offsets = quantize_unsigned(depths, highest_scale)
    raised = groups + (dmin * offsets)[..., None]
    q = round_codes(raised, (d * scales)[..., None], 0, highest_code)
    return [d, dmin, scales, offsets, q]


def encode_q2k(blocks: Array) -> bytes:
    d, dmin, scales, offsets, q = quantize_offset_groups(blocks.reshape(-1, 16, 16), 3, 15)
    return join_fields((scales + (offsets << 4)).astype(np.uint8), pack_field(q, 2, 32), d, dmin)


def pack_six_bit_scales(scales: Array, offsets: Array) -> Array:
    """Pack the eight scales and eight offsets of each q4k or q5k block into twelve bytes."""
    first = scales[:, :4] + 64 * (scales[:, 4:] >> 4)
    second = offsets[:, :4] + 64 * (offsets[:, 4:] >> 4)
    third = (scales[:, 4:] & 15) + 16 * (offsets[:, 4:] & 15)
    return np.hstack([first, second, third]).astype(np.uint8)


def encode_q4k(blocks: Array) -> bytes:
    d, dmin, scales, offsets, q = quantize_offset_groups(blocks.reshape(-1, 8, 32), 15, 63)
    return join_fields(d, dmin, pack_six_bit_scales(scales, offsets), pack_field(q, 4, 32))


def encode_q5k(blocks: Array) -> bytes:
    d, dmin, scales, offsets, q = quantize_offset_groups(blocks.reshape(-1, 8, 32), 31, 63)
    codes = pack_field(q >> 4, 1, 32), pack_field(q, 4, 32)
    return join_fields(d, dmin, pack_six_bit_scales(scales, offsets), *codes)


# The code, the block size and the encoder of each GGML type.
GGML_ENCODERS = {
    "q4_0": (2, 32, encode_q4_0),
    "q4_1": (3, 32, encode_q4_1),
    "q5_0": (6, 32, encode_q5_0),
    "q5_1": (7, 32, encode_q5_1),
    "q8_0": (8, 32, encode_q8_0),
    "q8_1": (9, 32, encode_q8_1),
    "q2k": (10, 256, encode_q2k),
    "q3k": (11, 256, encode_q3k),
    "q4k": (12, 256, encode_q4k),
    "q5k": (13, 256, encode_q5k),
    "q6k": (14, 256, encode_q6k),
    "q8k": (15, 256, encode_q8k),
}


def encode_ggml(values: Array, row_length: int, type: str) -> tuple[int, bytes]:
    """Return the code of a GGML type, and the blocks that hold these values."""
    code, block_size, encode = GGML_ENCODERS[type]
    require(not row_length % block_size, "layer-shape")
    return code, encode(values.reshape(-1, block_size))


def encode_afq(values: Array, bits: int) -> tuple[bytes, Array, Array]:
    """Return the stream of codes, and the scale and the bias of each group."""
    groups, highest = values.reshape(-1, GROUP_SIZE), 2**bits - 1
    biases = groups.min(axis=1, keepdims=True)
    scales = np.ptp(groups, axis=1, keepdims=True) / highest
    return pack_stream(round_codes(groups - biases, scales, 0, highest), bits), scales, biases


def encode_hqq(values: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return the words for 4 or 8 bits, and the scale and the zero point of each column."""
    matrix, highest = values.reshape(GROUP_SIZE, -1), 2**bits - 1
    lowest_values = matrix.min(axis=0, keepdims=True)
    scales = np.ptp(matrix, axis=0, keepdims=True) / highest
    q = round_codes(matrix - lowest_values, scales, 0, highest)
    scales[scales == 0] = 1  # a column of equal values is held by its zero point alone
    if bits == 4:
        upper_rows, lower_rows = np.split(q, 2)
        q = (upper_rows << 4) + lower_rows
    return q, scales, -lowest_values / scales


def encode_fp8(values: Array) -> tuple[Array, float]:
    """Return the E4M3 codes, and the one scale that they are multiplied by."""
    scale = float(np.abs(values).max()) / 448 or 1.0
    return round_to_small_float(values / scale, "F8_E4M3"), scale


def encode_f8q8(values: Array) -> bytes:
    blocks = np.append(values, np.zeros(-values.size % 32)).reshape(-1, 32)
    scale_codes = round_to_small_float(416 * np.abs(find_peaks(blocks)) / 127, "F8_E4M3")
    scales = tabulate_small_float("F8_E4M3")[scale_codes] / 416
    q = round_codes(blocks, scales, -127, 127)
    return join_fields(scale_codes.astype(np.uint8), q.astype(np.int8))


def quantize_mxfp4(values: Array) -> tuple[Array, Array]:
    """Return the byte that scales each block, and the block's codes."""
    blocks = values.reshape(-1, 32)
    exponents = np.clip(np.ceil(np.log2(np.abs(find_peaks(blocks)) / 6)) + 127, 1, 254)
    return exponents.astype(np.uint8), round_to_small_float(blocks / 2 ** (exponents - 127), "F4")
