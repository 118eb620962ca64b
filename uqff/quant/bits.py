"""The two ways in which small integers are packed into bytes.

In a *stream*, each value follows the one before it, with the lowest bit first. AFQ and MXFP4 do so.

In *planes*, the bytes are taken in runs of `width`. The first `width` values of a run lie in the
lowest bits of its bytes, the next `width` values in the bits above those, and so on. The GGML types
do so, because one shift and one mask then unpack a whole vector of values.

Every array here has one row for each block.
"""

import math

import numpy as np

from uqff.storage.buffers import Array


def unpack_planes(data: Array, bits: int, width: int) -> Array:
    """Unpack values of `bits` bits from runs of `width` bytes."""
    runs = data.reshape(len(data), -1, 1, width)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values: Array = (runs >> shifts) & ((1 << bits) - 1)
    return values.reshape(len(data), -1)


def pack_planes(values: Array, bits: int, width: int) -> Array:
    """Pack the lowest `bits` bits of each value into runs of `width` bytes."""
    plane_count = 8 // bits
    planes = (values & ((1 << bits) - 1)).reshape(len(values), -1, plane_count, width)
    packed: Array = planes[:, :, 0].copy()
    for index in range(1, plane_count):
        packed |= planes[:, :, index] << (index * bits)
    return packed.reshape(len(values), -1)


def unpack_stream(data: Array, bits: int) -> Array:
    """Unpack values of `bits` bits from a stream of bytes."""
    return _regroup_bits(data, 8, bits)


def pack_stream(values: Array, bits: int) -> Array:
    """Pack values of `bits` bits into a stream of bytes."""
    return _regroup_bits(values, bits, 8)


def _regroup_bits(fields: Array, old_bits: int, new_bits: int) -> Array:
    """Cut a stream that is given as fields of `old_bits` into fields of `new_bits`."""
    # Both kinds of field end together after this many bits, which is at most 24.
    word_bits = math.lcm(old_bits, new_bits)
    old_per_word, new_per_word = word_bits // old_bits, word_bits // new_bits
    old_fields = fields.reshape(-1, old_per_word)
    words = np.zeros(len(old_fields), np.uint32)
    for index in range(old_per_word):
        words |= old_fields[:, index].astype(np.uint32) << (index * old_bits)
    new_fields = np.empty((len(words), new_per_word), np.uint8)
    for index in range(new_per_word):
        new_fields[:, index] = (words >> (index * new_bits)) & ((1 << new_bits) - 1)
    return new_fields.reshape(len(fields), -1)
