"""The searches for the *steps* of a block whose groups have integer scales.

A group's scale is an integer times the block's step `d`, and its offset is an integer times the
step `dmin`. The plain choice of a step lets the largest group just reach the largest integer. A
slightly different one often brings the groups that matter most much closer to an integer.

These searches never look at the values. While a group keeps its codes, the error that a rounded
scale and offset add follows from its least-squares line alone. Each search makes several *starts*:
it multiplies the plain steps by some factors, rounds every group to integers, and fits the steps to
those integers by least squares.

Every array has a row for each group and a column for each block. `kernels/steps.h` is the twin of
this module, and makes the same float32 operations in the same order.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from uqff.quant import fit, floats
from uqff.quant.dtypes import F16
from uqff.storage.buffers import Array


def find_signed_step(slope: fit.Slope, limit: int, starts: Iterable[Array]) -> Array:
    """Find each block's F16 step `d`, for integer scales from `-limit` to `limit - 1`.

    Args:
        slope: The line of each group.
        limit: The magnitude of the lowest integer.
        starts: Pairs whose first number is a factor on the plain step.

    Raises:
        ScaleOverflowError: The plain step does not fit into F16.
    """
    # The largest scale goes to the negative side, which has one integer more.
    plain = fit.round_step(fit.find_signed_peak(slope.scale) / -limit, F16)
    candidates = [plain]
    for factor, _ in starts:
        integers = fit.find_codes(slope.scale, plain * factor, -limit, limit - 1)
        weighted = slope.code_square * integers
        product = fit.sum_in_order(weighted * slope.scale)
        d = product * fit.invert(fit.sum_in_order(weighted * integers))
        candidates.append(floats.round_to(d + fit.ZERO, F16))
    best = fit.Best(plain)
    for d in candidates:
        miss = slope.scale - fit.find_codes(slope.scale, d, -limit, limit - 1) * d
        best.offer(fit.sum_in_order(miss * miss, slope.code_square), d)
    return best.values[0]


class _RoundedLine(NamedTuple):
    """A line's nearest integer scale and offset, and how far they miss its slope and its mean."""

    scale: Array
    offset: Array
    slope_miss: Array
    mean_miss: Array


def refine_steps(
    line: fit.Line, slope: Array, plain: tuple[Array, Array], limit: int, starts: Iterable[Array]
) -> tuple[Array, ...]:
    """Find each block's F16 steps `d` and `dmin`, for integers from 0 to `limit`.

    Args:
        line: The line of each group.
        slope: The scale that each group's integer should come near.
        plain: The plain choice of `d` and `dmin`.
        limit: The highest integer.
        starts: Pairs of factors on the plain steps.
    """

    def round_line(d: Array, dmin: Array) -> _RoundedLine:
        scale = fit.find_codes(slope, d, 0, limit)
        depth = line.mean_code * (scale * d) - line.mean
        offset = fit.find_codes(depth, dmin, 0, limit)
        return _RoundedLine(scale, offset, line.scale - scale * d, offset * dmin - depth)

    candidates = [plain]
    for d_factor, dmin_factor in starts:
        d, dmin = plain[0] * d_factor, plain[1] * dmin_factor
        candidates.append(_refit_steps(line, round_line(d, dmin), d, dmin))
    best = fit.Best(*plain)
    for d, dmin in candidates:
        _, _, slope_miss, mean_miss = round_line(d, dmin)
        error = line.code_variance * (slope_miss * slope_miss) + mean_miss * mean_miss
        best.offer(fit.sum_in_order(error, line.weight), d, dmin)
    return best.values


def _refit_steps(
    line: fit.Line, rounded: _RoundedLine, d: Array, dmin: Array
) -> tuple[Array, Array]:
    """Return the least-squares steps for the integers that `d` and `dmin` gave.

    The two normal equations are solved for the change of `d`. That is rounded to F16 first, so
    that `dmin` can make up for the rounding.
    """
    scale, offset, slope_miss, mean_miss = rounded
    level = scale * line.mean_code
    weighted_level, weighted_offset = line.weight * level, line.weight * offset
    spread = line.weight * line.code_variance * scale
    scale_square = fit.sum_in_order(weighted_level * level + spread * scale)
    cross = fit.sum_in_order(weighted_level * offset)
    offset_square = fit.sum_in_order(weighted_offset * offset)
    scale_pull = fit.sum_in_order(weighted_level * mean_miss + spread * slope_miss)
    offset_pull = fit.sum_in_order(weighted_offset * mean_miss)

    determinant = scale_square * offset_square - cross * cross
    change = (scale_pull * offset_square - offset_pull * cross) * fit.invert(determinant)
    new_d = _round_positive(d + change)
    change = (cross * (new_d - d) - offset_pull) * fit.invert(offset_square)
    return new_d, _round_positive(dmin + change)


def _round_positive(step: Array) -> Array:
    """Round a step to F16. One that is not above zero, or is NaN, becomes zero."""
    return floats.round_to(np.where(step > 0, step, fit.ZERO), F16)
