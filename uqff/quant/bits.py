"""The two ways in which small integers are packed into bytes. Every array here has one row for each block."""

import math

import numpy as np

from uqff.storage.buffers import Array


def unpack_planes(data: Array, bits: int, width: int) -> Array:
    """Read runs of `width` bytes: a run's first `width` values lie in its lowest bits, the next ones above them."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values: Array = (data.reshape(len(data), -1, 1, width) >> shifts) & ((1 << bits) - 1)
    return values.reshape(len(data), -1)


def pack_planes(values: Array, bits: int, width: int) -> Array:
    """The inverse of `unpack_planes`, for the lowest `bits` bits of each value."""
    planes = (values & ((1 << bits) - 1)).reshape(len(values), -1, 8 // bits, width)
    packed: Array = planes[:, :, 0].copy()
    for index in range(1, 8 // bits):
        packed |= planes[:, :, index] << index * bits
    return packed.reshape(len(values), -1)


def _regroup(fields: Array, old: int, new: int) -> Array:
    period = math.lcm(old, new)
    groups = fields.reshape(-1, period // old)
    words = np.zeros(len(groups), np.uint32)
    for index in range(period // old):
        words |= groups[:, index].astype(np.uint32) << index * old
    result = np.empty((len(words), period // new), np.uint8)
    for index in range(period // new):
        result[:, index] = words >> index * new & ((1 << new) - 1)
    return result.reshape(len(fields), -1)


def unpack_stream(data: Array, bits: int) -> Array:
    """Read a stream of values with the lowest bit first."""
    return _regroup(data, 8, bits)


def pack_stream(values: Array, bits: int) -> Array:
    return _regroup(values, bits, 8)
