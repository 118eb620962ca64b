"""Choosing the scale, and the offset, of a group of values.

A group runs along axis 0, so numpy treats the other axes as the kernels treat vector lanes. `kernels/fit.h` makes the
same float32 operations in the same order, and that is why the bytes are equal: change the two together.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from uqff.quant import floats
from uqff.quant.dtypes import F16, DType
from uqff.storage.buffers import Array

ZERO = np.float32(0)
"""Added to a result, this turns -0.0 into 0.0. The sign of a computed zero differs between machines."""

HALF_LEAST_F16 = np.float32(2**-25)
"""Added to a scale, this makes it round up where F16 is subnormal and rounding down would clip much of the range."""


class ScaleOverflowError(Exception):
    """A scale does not fit the type that stores it. The codec words the refusal."""


def finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ScaleOverflowError
    return values


def stored(scales: Array, dtype: DType) -> Array:
    return finite(floats.rounded(scales, dtype))


def stored_step(scales: Array, dtype: DType) -> Array:
    """As `stored`, for a step whose multiples must reach the largest value."""
    return stored(scales + np.copysign(HALF_LEAST_F16, scales) if dtype == F16 else scales, dtype)


def inverse(d: Array) -> Array:
    """1/d, or 0 where that is not finite."""
    g = 1 / d
    return np.where(np.isfinite(g), g, ZERO)


def round_away(v: Array) -> Array:
    """Round halves away from zero. The constant is the float just below one half."""
    result: Array = np.trunc(v + np.copysign(np.float32(0.49999997), v))
    return result


def signed_peak(x: Array) -> Array:
    """The first value of the largest magnitude."""
    result: Array = np.take_along_axis(x, np.abs(x).argmax(0)[None], 0)[0] + ZERO
    return result


def total(terms: Array, w: Array | None = None) -> Array:
    """The sum in index order. numpy adds row by row, except that it would add a single column pairwise."""
    terms = np.ascontiguousarray(terms if w is None else w * terms)
    result: Array = terms.sum(0) if terms.size > len(terms) else terms.cumsum(0)[-1]
    return result


def _nearest(t: Array, low: Array | int, high: Array | int) -> Array:
    """Clamp and round, in place."""
    np.maximum(t, low, out=t)
    np.minimum(t, high, out=t)
    result: Array = np.rint(t, out=t)
    return result


def codes(x: Array, scale: Array, low: int, high: int) -> Array:
    return _nearest(x * inverse(scale), low, high)


def error(x: Array, w: Array | None, scale: Array, low: int, high: int) -> Array:
    """The squared error of the best codes for this scale."""
    r = codes(x, scale, low, high)
    r *= scale
    r -= x
    r *= r
    return total(r, w)


class Best:
    """For each group, the values that came with the least cost so far."""

    def __init__(self, *defaults: Array) -> None:
        self.cost = np.full_like(defaults[0], np.inf)
        self.values: tuple[Array, ...] = defaults

    def offer(self, cost: Array, *values: Array) -> None:
        better = cost < self.cost
        self.cost = np.where(better, cost, self.cost)
        self.values = tuple(
            np.where(better, new, old) for new, old in zip(values, self.values, strict=True)
        )


def symmetric(
    x: Array,
    w: Array | None,
    levels: tuple[int, int],
    peak: Array,
    unit: Array,
    snap: Callable[[Array], Array],
    trials: Iterable[Array],
) -> Array:
    """The best factor for values coded as `code * (factor * unit)`. `snap` gives the nearest factor that can be stored.

    A trial is a pair: the level that `peak` lands on, and an amount by which the factor is then moved away from zero.
    Level 0 stands for the least-squares factor of the best codes so far.
    """
    gain = inverse(unit)
    best = Best(snap(peak * gain / levels[0]))
    for level, nudge in trials:
        if level:
            factor = peak * gain / level
        else:
            q = codes(x, best.values[0] * unit, *levels)
            wq = q if w is None else w * q
            factor = total(wq * x) * inverse(total(wq * q)) * gain
        factor = snap(factor + np.copysign(np.float32(1), factor) * nudge)
        best.offer(error(x, w, factor * unit, *levels), factor)
    result: Array = best.values[0] + ZERO
    return result


class Line(NamedTuple):
    """A least-squares line from codes to values. It passes through the weighted means of both."""

    scale: Array
    mean_code: Array
    mean: Array
    code_variance: Array


def affine(x: Array, w: Array | None, top: int, low: Array, trials: Iterable[Array]) -> Line:
    """The best line for codes from 0 to `top`, starting from the one that runs from `low` to the largest value.

    A trial is a pair `a, b`: what that first line puts at the position t gets the code nearest to a * t + b. Where `a`
    is 0, the codes come from the best line so far. One pass gives both the line through the codes and its error.
    """
    step = finite(x.max(0) - low) / top
    weight = np.full_like(step, len(x)) if w is None else total(w)
    share = 1 / weight
    u = (x - low) * inverse(step)
    centre = total(u, w) * share
    u -= centre
    best = Best(np.ones_like(step), centre, np.zeros_like(step))
    for a, b in trials:
        gain, middle = (a, centre * a + b) if a else (1 / best.values[0], best.values[1])
        # Codes count from the one at the mean. Else a few heavy weights would cancel every digit of the variance.
        base = np.rint(middle)
        q = u * gain
        q += middle - base
        q = _nearest(q, -base, top - base)
        wq = q if w is None else w * q
        sum_q, covariance = total(wq), total(wq * u)
        mean_q = sum_q * share
        variance = total(wq * q) - sum_q * mean_q
        slope = covariance / variance
        sound = (slope > 0.125) & (slope < 2)
        best.offer(
            np.where(sound, -slope * covariance, np.inf), slope, mean_q + base, variance * share
        )
    return Line(best.values[0] * step, best.values[1], low + centre * step, best.values[2])


def scale_and_offset(
    x: Array, w: Array | None, top: int, trials: Iterable[Array], dtype: DType
) -> tuple[Array, Array, Array]:
    """Codes, scale and offset for values coded as `code * scale + offset`, with both parameters stored as `dtype`."""
    low = x.min(0)
    line = affine(x, w, top, low, trials)
    scale = stored_step(line.scale + ZERO, dtype)
    # With no usable scale, the whole group becomes the point of its range that is nearest to zero.
    offset = np.where(
        inverse(scale) > 0, line.mean - line.mean_code * scale, np.clip(ZERO, low, x.max(0))
    )
    offset = stored(offset + ZERO, dtype)
    finite(scale * top + offset)
    return codes(finite(x - offset), scale, 0, top), scale, offset
