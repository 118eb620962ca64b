"""The encoders of the GGML types. Each takes a column for each block, and gives its codes and its other fields."""

from typing import TypeAlias

import numpy as np

from uqff.quant import fit, floats
from uqff.quant.dtypes import F16, F32, DType
from uqff.quant.searches import Search
from uqff.storage.buffers import Array

Encoded: TypeAlias = tuple[Array, dict[str, Array]]

_ONE = np.ones((), np.float32)


def _weighted(
    x: Array, w: Array, levels: tuple[int, int], peak: Array, search: Search, dtype: DType
) -> Encoded:
    fit.stored(peak / levels[0], dtype)
    d = fit.symmetric(x, w, levels, peak, _ONE, lambda v: floats.rounded(v, dtype), search.trials)
    return fit.codes(x, d, *levels), {"d": d}


# Without weights, the types with one scale for each block follow the engine's arithmetic, so as to give its bytes.


def centred(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    """Q4_0 and Q5_0."""
    half, peak = 1 << bits - 1, fit.signed_peak(x)
    if w is not None:
        q, fields = _weighted(x, w, (-half, half - 1), peak, search, F16)
        return q + half, fields
    d = peak / -half
    return np.minimum(x * fit.inverse(d) + (half + 0.5), 2 * half - 1), {"d": fit.stored(d, F16)}


def offset(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    """Q4_1 and Q5_1."""
    top = (1 << bits) - 1
    if w is not None:
        q, d, m = fit.scale_and_offset(x, w, top, search.trials, F16)
        return q, {"d": d, "m": m}
    m = np.take_along_axis(x, x.argmin(0)[None], 0)[
        0
    ]  # the first, which decides the sign of a zero
    d = (x.max(0) - m) / top + fit.ZERO
    fields = {"d": fit.stored(d, F16), "m": fit.stored(m, F16)}
    return np.minimum((x - m) * fit.inverse(d) + 0.5, top), fields


def q8_0(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    peak = np.abs(x).max(0)
    if w is not None:
        return _weighted(x, w, (-127, 127), peak, search, F16)
    d = peak / 127
    return fit.round_away(x * fit.inverse(d)), {"d": fit.stored(d, F16)}


def q8_1(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    q, fields = q8_0(x, w, bits, search)
    return q, {**fields, "s": fit.stored(fit.stored(q.sum(0) + fit.ZERO, F16) * fields["d"], F16)}


def q8k(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    if w is not None:
        q, fields = _weighted(x, w, (-127, 127), np.abs(x).max(0), search, F32)
    else:
        gain = -127 / fit.signed_peak(x)
        gain = np.where(np.isfinite(gain), gain, fit.ZERO)
        q, fields = fit.round_away(x * gain), {"d": fit.inverse(gain)}
    fit.finite(fields["d"] * 127)
    return q, {**fields, "bsums": q.reshape(16, 16, -1).sum(1)}


def _split(x: Array, group: int) -> Array:
    """To the axes: value, group, block."""
    return x.reshape(-1, group, x.shape[1]).swapaxes(0, 1).copy()


def _join(q: Array) -> Array:
    return q.swapaxes(0, 1).reshape(-1, q.shape[2])


def k_centred(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    """Q3K and Q6K. With `d` fixed first, each group's integer scale is judged by the error that it really gives."""
    half, most = 1 << bits - 1, 32 if bits == 3 else 128
    x, w = _split(x, 16), None if w is None else _split(w, 16)
    peaks = fit.signed_peak(x)
    d = fit.stored_step(fit.signed_peak(peaks) / (search.trials[0, 0] * -most), F16)
    levels = -half, half - 1
    scales = fit.symmetric(
        x, w, levels, peaks, d, lambda v: np.rint(np.clip(v, -most, most - 1)), search.trials
    )
    return _join(fit.codes(x, scales * d, *levels)) + half, {"d": d, "scales": scales}


def k_offset(x: Array, w: Array | None, bits: int, search: Search) -> Encoded:
    """Q2K, Q4K and Q5K. Fit a line to each group, and then try the integer scales and offsets around it."""
    top, group, most = (1 << bits) - 1, *((16, 15) if bits == 2 else (32, 63))
    x, w = _split(x, group), None if w is None else _split(w, group)
    scale, mean_code, mean, variance = fit.affine(x, w, top, np.minimum(x.min(0), 0), search.trials)
    depth = mean_code * scale - mean
    # The lowest code cannot stand for a value above zero, so such a line is fitted again through the origin.
    through_origin = (variance * scale + mean_code * mean) * fit.inverse(
        variance + mean_code * mean_code
    )
    scale = np.where(depth < 0, through_origin, scale)
    d, dmin = (
        fit.stored_step(np.maximum(fit.finite(v).max(0), 0) / most + fit.ZERO, F16)
        for v in (scale, depth)
    )
    nearest, dmin_gain = fit.codes(scale, d, 0, most), fit.inverse(dmin)
    best = fit.Best(nearest, np.zeros_like(nearest))
    for scale_nudge, min_nudge in search.nudges:
        scales = np.clip(nearest + scale_nudge, 0, most)
        mins = np.rint(np.clip((mean_code * (scales * d) - mean) * dmin_gain + min_nudge, 0, most))
        best.offer(fit.error(x + mins * dmin, w, scales * d, 0, top), scales, mins)
    scales, mins = best.values
    q = fit.codes(x + mins * dmin, scales * d, 0, top)
    return _join(q), {"d": d, "dmin": dmin, "scales": np.concatenate([scales, mins])}
