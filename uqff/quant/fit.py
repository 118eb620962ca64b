"""The searches that choose the scale, and the offset, of a group of values.

Every function works on many groups at once. In the values `x`, their weights `w` and their codes
`q`, a group runs along axis 0, so numpy treats the other axes as the C kernels treat the lanes of
a vector. `w` is None when all values count alike. `searches.py` lists the trials that a search
makes.

`kernels/fit.h` makes the same float32 operations in the same order, and that is why numpy and C
give equal bytes. Change the two together, and do not reorder any arithmetic in only one.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from uqff.quant import floats
from uqff.quant.dtypes import F16, DType
from uqff.storage.buffers import Array

ZERO = np.float32(0)
"""Adding this turns -0.0 into 0.0. The sign of a computed zero differs between machines."""

_HALF_LEAST_F16 = np.float32(2**-25)
_JUST_BELOW_HALF = np.float32(0.49999997)


class ScaleOverflowError(Exception):
    """A scale does not fit the type that stores it. The codec turns this into a full message."""


def require_finite(values: Array) -> Array:
    """Return `values`, or raise `ScaleOverflowError` if any of them is not finite."""
    if not np.isfinite(values).all():
        raise ScaleOverflowError
    return values


def round_scale(scales: Array, dtype: DType) -> Array:
    """Round scales to the dtype that stores them. Raise `ScaleOverflowError` if one overflows."""
    return require_finite(floats.round_to(scales, dtype))


def round_step(steps: Array, dtype: DType) -> Array:
    """Do as `round_scale` does, for a step whose multiples must reach the largest value."""
    if dtype == F16:
        # Where F16 is subnormal, rounding down would clip much of the range. This rounds up there.
        steps = steps + np.copysign(_HALF_LEAST_F16, steps)
    return round_scale(steps, dtype)


def invert(scale: Array) -> Array:
    """Return `1 / scale`, or 0 where that is not finite."""
    gain = 1 / scale
    return np.where(np.isfinite(gain), gain, ZERO)


def round_away(values: Array) -> Array:
    """Round to integers, with halves going away from zero."""
    rounded: Array = np.trunc(values + np.copysign(_JUST_BELOW_HALF, values))
    return rounded


def split_groups(values: Array, group_size: int) -> Array:
    """Cut each block into groups. The axes of the result are value, group and block."""
    return values.reshape(-1, group_size, values.shape[1]).swapaxes(0, 1).copy()


def join_groups(q: Array) -> Array:
    """Undo `split_groups`."""
    return q.swapaxes(0, 1).reshape(-1, q.shape[2])


def find_signed_peak(x: Array) -> Array:
    """Return each group's first value of the largest magnitude, with its sign."""
    position = np.abs(x).argmax(0)
    peak: Array = np.take_along_axis(x, position[None], 0)[0] + ZERO
    return peak


def sum_in_order(terms: Array, w: Array | None = None) -> Array:
    """Sum each group's terms, times their weights if there are any, from the first to the last."""
    terms = np.ascontiguousarray(terms if w is None else w * terms)
    # numpy's `sum` adds row by row, except that it would add a single column pairwise.
    has_many_groups = terms.size > len(terms)
    total: Array = terms.sum(0) if has_many_groups else terms.cumsum(0)[-1]
    return total


def clamp_and_round(values: Array, low: Array | int, high: Array | int) -> Array:
    """Replace each value with the nearest integer from `low` to `high`, in place."""
    np.maximum(values, low, out=values)
    np.minimum(values, high, out=values)
    np.rint(values, out=values)
    return values


def find_codes(x: Array, scale: Array, low: int, high: int) -> Array:
    """Return the codes from `low` to `high` for which `code * scale` is nearest to `x`."""
    return clamp_and_round(x * invert(scale), low, high)


def measure_error(x: Array, w: Array | None, scale: Array, low: int, high: int) -> Array:
    """Return each group's squared error when it has this scale and the best codes for it."""
    error = find_codes(x, scale, low, high)
    error *= scale
    error -= x
    error *= error
    return sum_in_order(error, w)


class Best:
    """Keeps, for each group, the candidate that has had the least cost so far.

    A candidate is one or more arrays, each with an element for each group.
    """

    def __init__(self, *defaults: Array) -> None:
        self.cost = np.full_like(defaults[0], np.inf)
        self.values: tuple[Array, ...] = defaults

    def offer(self, cost: Array, *values: Array) -> None:
        """Take this candidate for the groups in which it costs less than the best one."""
        is_better = cost < self.cost
        self.cost = np.where(is_better, cost, self.cost)
        pairs = zip(values, self.values, strict=True)
        self.values = tuple(np.where(is_better, new, old) for new, old in pairs)


def find_factor(
    x: Array,
    w: Array | None,
    code_range: tuple[int, int],
    peak: Array,
    unit: Array,
    snap: Callable[[Array], Array],
    trials: Iterable[Array],
) -> Array:
    """Find each group's best factor, for values that are coded as `code * (factor * unit)`.

    Args:
        x: The values.
        w: Their weights.
        code_range: The lowest and the highest code.
        peak: Each group's value of the largest magnitude.
        unit: The part of the scale that is fixed already.
        snap: A function that gives the nearest factor that the type can store.
        trials: Pairs of a level and a nudge. The level is the code that `peak` lands on, and the
            nudge then moves the factor away from zero. The level 0 stands for the least-squares
            factor of the best codes so far.

    Returns:
        The factor with the least squared error, of those that were tried.
    """
    gain = invert(unit)
    best = Best(snap(peak * gain / code_range[0]))
    for level, nudge in trials:
        if level:
            factor = peak * gain / level
        else:
            q = find_codes(x, best.values[0] * unit, *code_range)
            weighted_q = q if w is None else w * q
            factor = sum_in_order(weighted_q * x) * invert(sum_in_order(weighted_q * q)) * gain
        factor = snap(factor + np.copysign(np.float32(1), factor) * nudge)
        best.offer(measure_error(x, w, factor * unit, *code_range), factor)
    best_factor: Array = best.values[0] + ZERO
    return best_factor


class Slope(NamedTuple):
    """A least-squares line from codes to values that passes through the origin.

    Attributes:
        scale: The slope of the line.
        code_square: The weighted sum of the squares of the codes.
    """

    scale: Array
    code_square: Array


def find_slope(
    x: Array, w: Array, peak: Array, round_codes: Callable[[Array], Array], trials: Iterable[Array]
) -> Slope:
    """Find each group's best scale, for values that are coded as `code * scale`.

    A trial stretches the group until its peak lands on the trial's level, and gives each value the
    nearest code. One pass then gives both the least-squares scale for those codes and its error.

    Args:
        x: The values.
        w: Their weights.
        peak: Each group's value of the largest magnitude.
        round_codes: A function that gives the nearest code to each number.
        trials: Pairs whose first number is a level.

    Returns:
        The slope with the least squared error, of those that were tried.
    """
    position = x * invert(peak)  # It runs from -1 to 1, so no sum can overflow.
    best = Best(np.zeros_like(peak), np.zeros_like(peak))
    for level, _ in trials:
        q = round_codes(position * level)
        weighted_q = w * q
        product, square = sum_in_order(weighted_q * position), sum_in_order(weighted_q * q)
        slope = product / square
        # This is the squared error, less a term that is the same for every trial.
        best.offer(-slope * product, slope, square)
    slope, square = best.values
    return Slope(slope * peak + ZERO, square)


class Line(NamedTuple):
    """A least-squares line from codes to values, which passes through the weighted means of both.

    Attributes:
        scale: The slope of the line.
        mean_code: The mean of the codes.
        mean: The mean of the values.
        code_variance: The variance of the codes.
        weight: The sum of the weights.
    """

    scale: Array
    mean_code: Array
    mean: Array
    code_variance: Array
    weight: Array


def find_line(x: Array, w: Array | None, top: int, low: Array, trials: Iterable[Array]) -> Line:
    """Find each group's best line from codes to values.

    The search starts from the line that runs from `low` to the largest value, and measures each
    value by its *position* on that line, from 0 to `top`. Each trial assigns codes, and one pass
    then gives both the least-squares line through those codes and its error.

    Args:
        x: The values.
        w: Their weights.
        top: The highest code. The lowest is 0.
        low: The value that the first line gives to the code 0.
        trials: Pairs of a stretch and a shift. A value gets the code that is nearest to
            `stretch * position + shift`. The stretch 0 takes the codes from the best line so far.

    Returns:
        The line with the least squared error, of those that were tried.

    Raises:
        ScaleOverflowError: The range of a group overflows float32.
    """
    step = require_finite(x.max(0) - low) / top
    total_weight = np.full_like(step, len(x)) if w is None else sum_in_order(w)
    share = 1 / total_weight
    position = (x - low) * invert(step)
    centre = sum_in_order(position, w) * share
    position -= centre
    best = Best(np.ones_like(step), centre, np.zeros_like(step))
    for stretch, shift in trials:
        if stretch:
            gain, middle = stretch, centre * stretch + shift
        else:
            best_slope, best_mean_code, _ = best.values
            gain, middle = 1 / best_slope, best_mean_code
        # Codes are counted from the one at the mean. Otherwise a few heavy weights would cancel
        # every digit of the variance.
        base = np.rint(middle)
        q = position * gain
        q += middle - base
        q = clamp_and_round(q, -base, top - base)
        weighted_q = q if w is None else w * q
        sum_q = sum_in_order(weighted_q)
        covariance = sum_in_order(weighted_q * position)
        mean_q = sum_q * share
        variance = sum_in_order(weighted_q * q) - sum_q * mean_q
        slope = covariance / variance
        is_sound = (slope > 0.125) & (slope < 2)
        # This is the squared error, less a term that is the same for every trial.
        cost = np.where(is_sound, -slope * covariance, np.inf)
        best.offer(cost, slope, mean_q + base, variance * share)
    slope, mean_code, code_variance = best.values
    return Line(slope * step, mean_code, low + centre * step, code_variance, total_weight)


def find_scale_and_offset(
    x: Array, w: Array | None, top: int, trials: Iterable[Array], dtype: DType
) -> tuple[Array, Array, Array]:
    """Code values as `code * scale + offset`, where scale and offset are stored as `dtype`.

    The other arguments are those of `find_line`.

    Returns:
        The codes, the scales and the offsets.

    Raises:
        ScaleOverflowError: A scale, an offset or a decoded value would not be finite.
    """
    low = x.min(0)
    line = find_line(x, w, top, low, trials)
    scale = round_step(line.scale + ZERO, dtype)
    # A group without a usable scale becomes the point of its range that is nearest to zero.
    has_scale = invert(scale) > 0
    nearest_to_zero = np.clip(ZERO, low, x.max(0))
    offset = np.where(has_scale, line.mean - line.mean_code * scale, nearest_to_zero)
    offset = round_scale(offset + ZERO, dtype)
    require_finite(scale * top + offset)
    q = find_codes(require_finite(x - offset), scale, 0, top)
    return q, scale, offset
