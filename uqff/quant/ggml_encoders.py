"""The encoders of the GGML types, in numpy. `kernels/encode_ggml.h` is their twin in C.

Every encoder takes the values `x` and their weights `w`, with a column for each block, then the
width of a code, and the search to make. It returns the codes and the block's other fields, which
`ggml.py` describes and packs. It raises `fit.ScaleOverflowError` if a scale cannot be stored.

Without weights, the types that have one scale for each block make no search. They follow the
arithmetic of mistral.rs instead, and so give its bytes.
"""

from typing import TypeAlias

import numpy as np

from uqff.quant import fit, floats, steps
from uqff.quant.dtypes import F16, F32, DType
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

BlockFields: TypeAlias = tuple[Array, dict[str, Array]]
"""The codes of some blocks, and their other fields by name.

The codes are floats, and the packing drops their fractions.
"""

_ONE = np.ones((), np.float32)
_BYTE_CODES = -127, 127
_LARGEST_F16 = 65504


def _search_byte_scale(x: Array, w: Array, search: Search, dtype: DType) -> BlockFields:
    """Encode as signed bytes, with the scale `d` of `dtype` that gives the least weighted error."""

    def snap(scale: Array) -> Array:
        return floats.round_to(scale, dtype)

    peak = np.abs(x).max(0)
    fit.round_scale(peak / 127, dtype)  # This refuses a peak that is too large.
    d = fit.find_factor(x, w, _BYTE_CODES, peak, _ONE, snap, search.trials)
    return fit.find_codes(x, d, *_BYTE_CODES), {"d": d}


def _find_centred_slope(x: Array, w: Array, peak: Array, middle: int, search: Search) -> fit.Slope:
    """Find each group's best scale for the codes from `-middle` to `middle - 1`."""

    def round_codes(values: Array) -> Array:
        return fit.clamp_and_round(values, -middle, middle - 1)

    return fit.find_slope(x, w, peak, round_codes, search.trials)


def encode_centred(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q4_0 or Q5_0, in which a value is `(code - middle) * d`."""
    middle = 1 << (bits - 1)
    peak = fit.find_signed_peak(x)
    if w is not None:
        fit.round_scale(peak / middle, F16)  # This refuses a peak that is too large.
        scale = _find_centred_slope(x, w, peak, middle, search).scale
        d = fit.round_step(np.clip(scale, -_LARGEST_F16, _LARGEST_F16), F16)
        return fit.find_codes(x, d, -middle, middle - 1) + middle, {"d": d}
    d = peak / -middle
    q = np.minimum(x * fit.invert(d) + (middle + 0.5), 2 * middle - 1)
    return q, {"d": fit.round_scale(d, F16)}


def encode_offset(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q4_1 or Q5_1, in which a value is `code * d + m`."""
    top = (1 << bits) - 1
    if w is not None:
        q, d, m = fit.find_scale_and_offset(x, w, top, search.trials, F16)
        return q, {"d": d, "m": m}
    # Taking the first of the least values decides the sign of a zero.
    m = np.take_along_axis(x, x.argmin(0)[None], 0)[0]
    d = (x.max(0) - m) / top + fit.ZERO
    fields = {"d": fit.round_scale(d, F16), "m": fit.round_scale(m, F16)}
    q = np.minimum((x - m) * fit.invert(d) + 0.5, top)
    return q, fields


def encode_q8_0(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q8_0, in which a value is `code * d`."""
    if w is not None:
        return _search_byte_scale(x, w, search, F16)
    d = np.abs(x).max(0) / 127
    return fit.round_away(x * fit.invert(d)), {"d": fit.round_scale(d, F16)}


def encode_q8_1(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q8_1, which is Q8_0 with the sum `s` of the block's values."""
    q, fields = encode_q8_0(x, w, bits, search)
    code_sum = fit.round_scale(q.sum(0) + fit.ZERO, F16)
    return q, {**fields, "s": fit.round_scale(code_sum * fields["d"], F16)}


def encode_q8k(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q8K, in which a value is `code * d`, and `bsums` has the sum of each 16 codes."""
    if w is not None:
        q, fields = _search_byte_scale(x, w, search, F32)
    else:
        gain = -127 / fit.find_signed_peak(x)
        gain = np.where(np.isfinite(gain), gain, fit.ZERO)
        q, fields = fit.round_away(x * gain), {"d": fit.invert(gain)}
    fit.require_finite(fields["d"] * 127)
    return q, {**fields, "bsums": q.reshape(16, 16, -1).sum(1)}


def encode_k_centred(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q3K or Q6K, in which a value is `(code - middle) * scale * d`.

    `d` is fixed before the integer scales, so that each of them is judged by the error that it
    really gives. Without weights, `d` follows from the block's peak. With weights, every group
    first gets its best scale, and `d` is the step that suits those best.
    """
    middle = 1 << (bits - 1)
    code_range = -middle, middle - 1
    scale_limit = 32 if bits == 3 else 128

    def snap(scale: Array) -> Array:
        nearest: Array = np.rint(np.clip(scale, -scale_limit, scale_limit - 1))
        return nearest

    x = fit.split_groups(x, 16)
    w = None if w is None else fit.split_groups(w, 16)
    peaks = fit.find_signed_peak(x)
    if w is None:
        first_level = search.trials[0, 0]
        d = fit.round_step(fit.find_signed_peak(peaks) / (first_level * -scale_limit), F16)
        scales = fit.find_factor(x, w, code_range, peaks, d, snap, search.trials)
    else:
        slope = _find_centred_slope(x, w, peaks, middle, search)
        d = steps.find_signed_step(slope, scale_limit, search.steps)
        scales = fit.find_factor(x, w, code_range, slope.scale, d, snap, search.nudges)
    q = fit.find_codes(x, scales * d, *code_range)
    return fit.join_groups(q) + middle, {"d": d, "scales": scales}


def encode_k_offset(x: Array, w: Array | None, bits: int, search: Search) -> BlockFields:
    """Encode Q2K, Q4K or Q5K, in which a value is `code * scale * d - offset * dmin`.

    A line is fitted to each group. The steepest line of a block sets `d`, and the one that starts
    deepest below zero sets `dmin`. With weights, a search then refines those two. At last the
    integer scales and offsets near each line are tried.
    """
    top = (1 << bits) - 1
    group_size, limit = (16, 15) if bits == 2 else (32, 63)
    x = fit.split_groups(x, group_size)
    w = None if w is None else fit.split_groups(w, group_size)

    line = fit.find_line(x, w, top, np.minimum(x.min(0), 0), search.trials)
    depth = line.mean_code * line.scale - line.mean
    # The lowest code cannot stand for a value above zero. A line that starts there is fitted
    # again, through the origin.
    slope = np.where(depth < 0, _fit_through_origin(line), line.scale)
    d, dmin = _find_block_step(slope, limit), _find_block_step(depth, limit)
    if len(search.steps):
        d, dmin = steps.refine_steps(line, slope, (d, dmin), limit, search.steps)

    nearest_scales = fit.find_codes(slope, d, 0, limit)
    dmin_gain = fit.invert(dmin)
    best = fit.Best(nearest_scales, np.zeros_like(nearest_scales))
    for scale_nudge, offset_nudge in search.nudges:
        scales = np.clip(nearest_scales + scale_nudge, 0, limit)
        depth = line.mean_code * (scales * d) - line.mean
        offsets = np.rint(np.clip(depth * dmin_gain + offset_nudge, 0, limit))
        best.offer(fit.measure_error(x + offsets * dmin, w, scales * d, 0, top), scales, offsets)

    scales, offsets = best.values
    q = fit.find_codes(x + offsets * dmin, scales * d, 0, top)
    return fit.join_groups(q), {"d": d, "dmin": dmin, "scales": np.concatenate([scales, offsets])}


def _fit_through_origin(line: fit.Line) -> Array:
    """Return the least-squares slope for the same codes, when the code 0 must stand for zero."""
    mean_product = line.code_variance * line.scale + line.mean_code * line.mean
    mean_square = line.code_variance + line.mean_code * line.mean_code
    slope: Array = mean_product * fit.invert(mean_square)
    return slope


def _find_block_step(per_group: Array, limit: int) -> Array:
    """Return the F16 step at which the integer `limit` reaches a block's largest group."""
    largest = np.maximum(fit.require_finite(per_group).max(0), 0)
    return fit.round_step(largest / limit + fit.ZERO, F16)
