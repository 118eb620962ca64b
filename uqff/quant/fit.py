"""Choosing scales for groups of values."""

import numpy as np

from uqff.storage.buffers import Array


def inverse(d: Array) -> Array:
    """1/d, or 0 where that is not finite."""
    g = 1 / d
    return np.where(np.isfinite(g), g, np.float32(0))


def round_away(v: Array) -> Array:
    """Round halves away from zero. The constant is the float just below one half."""
    result: Array = np.trunc(v + np.copysign(np.float32(0.49999997), v))
    return result


def signed_peak(x: Array) -> Array:
    """The first element of the largest magnitude along the last axis, which is kept."""
    return np.take_along_axis(x, np.abs(x).argmax(-1)[..., None], -1) + np.float32(0)
