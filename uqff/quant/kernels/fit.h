/* The searches for scales and offsets. This is the twin of fit.py, operation for operation, and the
 * reasons for each step are given there.
 *
 * Each lane holds a group of its own. So no sum crosses lanes, and the result cannot depend on how
 * many lanes there are. */

/* A group of `n` values with their weights. `w` is NULL if all values count alike, and `n` is at
 * most MAX_BLOCK. */
struct group {
    const vf *x, *w;
    int n;
};

INLINE struct group take_group(struct group block, int index, int n) {
    return (struct group){block.x + index * n, block.w ? block.w + index * n : NULL, n};
}

/* Where Python raises ScaleOverflowError, these functions clear the lane in `*ok`. */
INLINE vf require_finite(vf v, vi *ok) {
    *ok &= is_finite(v);
    return v;
}

INLINE vf round_scale(vf scale, enum dtype dtype, vi *ok) {
    return require_finite(round_to(scale, dtype), ok);
}

INLINE vf round_step(vf scale, enum dtype dtype, vi *ok) {
    return round_scale(dtype == F16 ? scale + with_sign(splat(0x1p-25f), scale) : scale, dtype, ok);
}

INLINE vf zero_unless_finite(vf v) { return (vf)((vi)v & is_finite(v)); }
INLINE vf invert(vf d) { return zero_unless_finite(1 / d); }
INLINE vi round_away(vf v) { return to_int(v + with_sign(splat(0.49999997f), v)); }
INLINE vf clamp_and_round(vf t, vf low, vf high) { return round_to_even(clamp(t, low, high)); }

enum extreme { LEAST, MOST, MAGNITUDE, SIGNED_PEAK };

/* Return the more extreme of two values, or the earlier one on a tie. */
INLINE vf pick_extreme(vf later, vf earlier, enum extreme kind) {
    if (kind == SIGNED_PEAK) return pick(absolute(later) > absolute(earlier), later, earlier);
    return kind == LEAST ? lesser(later, earlier) : greater(later, earlier);
}

/* Return the first of the most extreme values. Each run of 8 is settled as a tree, whose
 * comparisons the processor can overlap. */
INLINE vf find_extreme(struct group g, enum extreme kind) {
    vf found = kind == LEAST || kind == MOST ? g.x[0] : ZERO;
    int i = 0;
    for (; i + 8 <= g.n; i += 8) {
        vf run[8];
        UNROLL(8)
        for (int k = 0; k < 8; k++) run[k] = kind == MAGNITUDE ? absolute(g.x[i + k]) : g.x[i + k];
        UNROLL(4)
        for (int k = 0; k < 4; k++) run[k] = pick_extreme(run[2 * k + 1], run[2 * k], kind);
        vf first_half = pick_extreme(run[1], run[0], kind);
        vf second_half = pick_extreme(run[3], run[2], kind);
        found = pick_extreme(pick_extreme(second_half, first_half, kind), found, kind);
    }
    for (; i < g.n; i++) {
        found = pick_extreme(kind == MAGNITUDE ? absolute(g.x[i]) : g.x[i], found, kind);
    }
    return found;
}

INLINE vf find_least(struct group g) { return find_extreme(g, LEAST); }
INLINE vf find_most(struct group g) { return find_extreme(g, MOST); }
INLINE vf find_peak(struct group g) { return find_extreme(g, MAGNITUDE); }
INLINE vf find_signed_peak(struct group g) { return find_extreme(g, SIGNED_PEAK); }

/* Write the codes of `x + shift` to `q`, each with `bias` added. */
OUTLINE void find_codes(struct group g, vf shift, vf scale, float low, float high, int bias,
                        vi *q) {
    vf gain = invert(scale);
    UNROLL(4)
    for (int i = 0; i < g.n; i++) {
        q[i] = to_int(clamp_and_round((g.x[i] + shift) * gain, splat(low), splat(high))) + bias;
    }
}

/* Compile the statement twice, with and without weights, so that its loops need no test. */
#define WEIGHTED_OR_NOT(g, ...)      \
    if ((g).w) {                     \
        const bool weighted = true;  \
        __VA_ARGS__;                 \
    } else {                         \
        const bool weighted = false; \
        __VA_ARGS__;                 \
    }
#define WEIGH(g, i, term) (weighted ? (g).w[i] * (term) : (term))

/* Return the squared error of coding `x + *shift`, or `x` if `shift` is NULL. */
INLINE vf measure_error(struct group g, const vf *shift, vf scale, vf low, vf high) {
    vf gain = invert(scale), sum = ZERO;
    WEIGHTED_OR_NOT(
        g, UNROLL(4) for (int i = 0; i < g.n; i++) {
            vf x = shift ? g.x[i] + *shift : g.x[i];
            vf error = clamp_and_round(x * gain, low, high) * scale - x;
            sum += WEIGH(g, i, error * error);
        });
    return sum;
}

/* Which factors a type can store. They are signed integers from `-limit` to `limit - 1`, or floats
 * of `dtype` if `limit` is 0. */
struct factors {
    enum dtype dtype;
    float limit;
};

/* Return the nearest factor that the type can store. */
INLINE vf snap(vf factor, struct factors kind) {
    if (kind.limit) return clamp_and_round(factor, splat(-kind.limit), splat(kind.limit - 1));
    return round_to(kind.dtype == E4M3 ? lesser(absolute(factor), splat(448)) : factor, kind.dtype);
}

/* Find the best factor for values that are coded as `code * (factor * unit)`. */
OUTLINE vf find_factor(struct group g, float low, float high, vf peak, vf unit, struct factors kind,
                       const struct pairs *trials) {
    vf gain = invert(unit), best = snap(peak * gain / low, kind), best_cost = splat(INF);
    for (int trial = 0; trial < trials->count; trial++) {
        float level = trials->at[trial][0], nudge = trials->at[trial][1];
        vf factor;
        if (level) {
            factor = peak * gain / level;
        } else {
            vf code_gain = invert(best * unit), sum_qx = ZERO, sum_qq = ZERO;
            WEIGHTED_OR_NOT(
                g, UNROLL(4) for (int i = 0; i < g.n; i++) {
                    vf q = clamp_and_round(g.x[i] * code_gain, splat(low), splat(high));
                    vf wq = WEIGH(g, i, q);
                    sum_qx += wq * g.x[i];
                    sum_qq += wq * q;
                });
            factor = sum_qx * invert(sum_qq) * gain;
        }
        factor = snap(factor + with_sign(splat(1), factor) * nudge, kind);
        vf cost = measure_error(g, NULL, factor * unit, splat(low), splat(high));
        best = pick(cost < best_cost, factor, best);
        best_cost = lesser(cost, best_cost);
    }
    return best + 0.0f;
}

/* A least-squares line from codes to values. */
struct line {
    vf scale, mean_code, mean, code_variance;
};

/* Find the best line for codes from 0 to `top`. */
OUTLINE void find_line(struct group g, float top, vf low, const struct pairs *trials,
                       struct line *line, vi *ok) {
    vf position[MAX_BLOCK];
    vf step = require_finite(find_most(g) - low, ok) / top, to_steps = invert(step);
    vf weight = ZERO, centre = ZERO;
    WEIGHTED_OR_NOT(
        g, for (int i = 0; i < g.n; i++) {
            position[i] = (g.x[i] - low) * to_steps;
            centre += WEIGH(g, i, position[i]);
            weight += weighted ? g.w[i] : splat(1);
        });
    vf share = 1 / weight;
    centre *= share;
    for (int i = 0; i < g.n; i++) position[i] -= centre;
    vf best_cost = splat(INF), best_slope = splat(1), best_mean = centre, best_variance = ZERO;
    for (int trial = 0; trial < trials->count; trial++) {
        float stretch = trials->at[trial][0], shift = trials->at[trial][1];
        vf gain = stretch ? splat(stretch) : 1 / best_slope;
        vf middle = stretch ? centre * stretch + shift : best_mean;
        vf base = round_to_even(middle), fraction = middle - base, first = -base, last = top - base;
        vf sum_q = ZERO, sum_qq = ZERO, covariance = ZERO;
        WEIGHTED_OR_NOT(
            g, UNROLL(4) for (int i = 0; i < g.n; i++) {
                vf q = clamp_and_round(position[i] * gain + fraction, first, last);
                vf wq = WEIGH(g, i, q);
                sum_q += wq;
                covariance += wq * position[i];
                sum_qq += wq * q;
            });
        vf mean_q = sum_q * share;
        vf variance = sum_qq - sum_q * mean_q;
        vf slope = covariance / variance;
        vf cost = -slope * covariance;
        vi better = (slope > 0.125f) & (slope < 2) & (cost < best_cost);
        best_cost = pick(better, cost, best_cost);
        best_slope = pick(better, slope, best_slope);
        best_mean = pick(better, mean_q + base, best_mean);
        best_variance = pick(better, variance * share, best_variance);
    }
    *line = (struct line){best_slope * step, best_mean, low + centre * step, best_variance};
}

/* Code values as `code * scale + offset`, where scale and offset are stored as `dtype`. */
OUTLINE void find_scale_and_offset(struct group g, float top, const struct pairs *trials,
                                   enum dtype dtype, vi *q, vf *scale, vf *offset, vi *ok) {
    struct line line;
    vf low = find_least(g), high = find_most(g);
    find_line(g, top, low, trials, &line, ok);
    *scale = round_step(line.scale + 0.0f, dtype, ok);
    *offset = pick(invert(*scale) > 0, line.mean - line.mean_code * *scale, clamp(ZERO, low, high));
    *offset = round_scale(*offset + 0.0f, dtype, ok);
    require_finite(*scale * top + *offset, ok);
    require_finite(high - *offset, ok);
    find_codes(g, -*offset, *scale, 0, top, 0, q);
}
