/* fit.py, operation for operation; see there for the reasons. Each lane holds a group of its own, so there are no
 * horizontal sums, and the result cannot depend on the number of lanes. */

/* Values, and their weights or NULL. `n` is at most MAX_BLOCK. */
struct group {
    const vf *x, *w;
    int n;
};

INLINE struct group subgroup(struct group block, int index, int n) {
    return (struct group){block.x + index * n, block.w ? block.w + index * n : NULL, n};
}

/* The functions that round a scale clear the lanes of `*ok` in which it overflows. */
INLINE vf checked(vf v, vi *ok) {
    *ok &= is_finite(v);
    return v;
}

INLINE vf stored(vf scale, enum dtype dtype, vi *ok) { return checked(rounded(scale, dtype), ok); }

INLINE vf stored_step(vf scale, enum dtype dtype, vi *ok) {
    return stored(dtype == F16 ? scale + with_sign(splat(0x1p-25f), scale) : scale, dtype, ok);
}

INLINE vf or_zero(vf v) { return (vf)((vi)v & is_finite(v)); }
INLINE vf inverse(vf d) { return or_zero(1 / d); }
INLINE vi round_away(vf v) { return to_int(v + with_sign(splat(0.49999997f), v)); }
INLINE vf code(vf t, vf low, vf high) { return nearest(clamp(t, low, high)); }

enum extreme { LEAST, MOST, MAGNITUDE, SIGNED_PEAK };

INLINE vf further(vf later, vf earlier, enum extreme kind) {
    if (kind == SIGNED_PEAK) return pick(absolute(later) > absolute(earlier), later, earlier);
    return kind == LEAST ? lesser(later, earlier) : greater(later, earlier);
}

/* The first of the most extreme values. Runs of 8 are settled as a tree, which the processor can overlap. */
INLINE vf extreme(struct group g, enum extreme kind) {
    vf found = kind == LEAST || kind == MOST ? g.x[0] : ZERO;
    int i = 0;
    for (; i + 8 <= g.n; i += 8) {
        vf run[8];
        UNROLL(8) for (int k = 0; k < 8; k++) run[k] = kind == MAGNITUDE ? absolute(g.x[i + k]) : g.x[i + k];
        UNROLL(4) for (int k = 0; k < 4; k++) run[k] = further(run[2 * k + 1], run[2 * k], kind);
        found = further(further(further(run[3], run[2], kind), further(run[1], run[0], kind), kind), found, kind);
    }
    for (; i < g.n; i++) found = further(kind == MAGNITUDE ? absolute(g.x[i]) : g.x[i], found, kind);
    return found;
}

INLINE vf least(struct group g) { return extreme(g, LEAST); }
INLINE vf most(struct group g) { return extreme(g, MOST); }
INLINE vf magnitude(struct group g) { return extreme(g, MAGNITUDE); }
INLINE vf signed_peak(struct group g) { return extreme(g, SIGNED_PEAK); }

/* The codes of x + shift, each with `bias` added. */
OUTLINE void codes(struct group g, vf shift, vf scale, float low, float high, int bias, vi *q) {
    vf gain = inverse(scale);
    UNROLL(4) for (int i = 0; i < g.n; i++) {
        q[i] = to_int(code((g.x[i] + shift) * gain, splat(low), splat(high))) + bias;
    }
}

/* Compile the statement twice, with and without weights, to keep the test out of the inner loops. */
#define WEIGHTED_OR_NOT(g, ...)                             \
    if ((g).w) { const bool weighted = true; __VA_ARGS__; } \
    else { const bool weighted = false; __VA_ARGS__; }
#define WEIGH(g, i, term) (weighted ? (g).w[i] * (term) : (term))

/* The squared error of x + *shift, or of x if there is none. */
INLINE vf error(struct group g, const vf *shift, vf scale, vf low, vf high) {
    vf gain = inverse(scale), sum = ZERO;
    WEIGHTED_OR_NOT(g, UNROLL(4) for (int i = 0; i < g.n; i++) {
        vf x = shift ? g.x[i] + *shift : g.x[i];
        vf r = code(x * gain, low, high) * scale - x;
        sum += WEIGH(g, i, r * r);
    })
    return sum;
}

/* The factors that a symmetric type can store: floats of `dtype`, or else, if `limit` is set, signed integers. */
struct factors {
    enum dtype dtype;
    float limit;
};

INLINE vf snap(vf factor, struct factors kind) {
    if (kind.limit) return code(factor, splat(-kind.limit), splat(kind.limit - 1));
    return rounded(kind.dtype == E4M3 ? lesser(absolute(factor), splat(448)) : factor, kind.dtype);
}

OUTLINE vf symmetric(struct group g, float low, float high, vf peak, vf unit, struct factors kind,
                     const struct pairs *trials) {
    vf gain = inverse(unit), best = snap(peak * gain / low, kind), best_cost = splat(INF);
    for (int trial = 0; trial < trials->count; trial++) {
        float level = trials->at[trial][0], nudge = trials->at[trial][1];
        vf factor;
        if (level) {
            factor = peak * gain / level;
        } else {
            vf code_gain = inverse(best * unit), sum_qx = ZERO, sum_qq = ZERO;
            WEIGHTED_OR_NOT(g, UNROLL(4) for (int i = 0; i < g.n; i++) {
                vf q = code(g.x[i] * code_gain, splat(low), splat(high)), wq = WEIGH(g, i, q);
                sum_qx += wq * g.x[i];
                sum_qq += wq * q;
            })
            factor = sum_qx * inverse(sum_qq) * gain;
        }
        factor = snap(factor + with_sign(splat(1), factor) * nudge, kind);
        vf cost = error(g, NULL, factor * unit, splat(low), splat(high));
        best = pick(cost < best_cost, factor, best);
        best_cost = lesser(cost, best_cost);
    }
    return best + 0.0f;
}

struct line {
    vf scale, mean_code, mean, code_variance;
};

OUTLINE void affine(struct group g, float top, vf low, const struct pairs *trials, struct line *line, vi *ok) {
    vf u[MAX_BLOCK], step = checked(most(g) - low, ok) / top, to_steps = inverse(step), weight = ZERO, centre = ZERO;
    WEIGHTED_OR_NOT(g, for (int i = 0; i < g.n; i++) {
        u[i] = (g.x[i] - low) * to_steps;
        centre += WEIGH(g, i, u[i]);
        weight += weighted ? g.w[i] : splat(1);
    })
    vf share = 1 / weight;
    centre *= share;
    for (int i = 0; i < g.n; i++) u[i] -= centre;
    vf best_cost = splat(INF), best_slope = splat(1), best_mean = centre, best_variance = ZERO;
    for (int trial = 0; trial < trials->count; trial++) {
        float a = trials->at[trial][0], b = trials->at[trial][1];
        vf gain = a ? splat(a) : 1 / best_slope, middle = a ? centre * a + b : best_mean;
        vf base = nearest(middle), shift = middle - base, first = -base, last = top - base;
        vf sum_q = ZERO, sum_qq = ZERO, covariance = ZERO;
        WEIGHTED_OR_NOT(g, UNROLL(4) for (int i = 0; i < g.n; i++) {
            vf q = code(u[i] * gain + shift, first, last), wq = WEIGH(g, i, q);
            sum_q += wq;
            covariance += wq * u[i];
            sum_qq += wq * q;
        })
        vf mean_q = sum_q * share, variance = sum_qq - sum_q * mean_q, slope = covariance / variance;
        vf cost = -slope * covariance;
        vi better = (slope > 0.125f) & (slope < 2) & (cost < best_cost);
        best_cost = pick(better, cost, best_cost);
        best_slope = pick(better, slope, best_slope);
        best_mean = pick(better, mean_q + base, best_mean);
        best_variance = pick(better, variance * share, best_variance);
    }
    *line = (struct line){best_slope * step, best_mean, low + centre * step, best_variance};
}

OUTLINE void scale_and_offset(struct group g, float top, const struct pairs *trials, enum dtype dtype, vi *q,
                              vf *scale, vf *offset, vi *ok) {
    struct line line;
    vf low = least(g), high = most(g);
    affine(g, top, low, trials, &line, ok);
    *scale = stored_step(line.scale + 0.0f, dtype, ok);
    *offset = pick(inverse(*scale) > 0, line.mean - line.mean_code * *scale, clamp(ZERO, low, high));
    *offset = stored(*offset + 0.0f, dtype, ok);
    checked(*scale * top + *offset, ok);
    checked(high - *offset, ok);
    codes(g, -*offset, *scale, 0, top, 0, q);
}
