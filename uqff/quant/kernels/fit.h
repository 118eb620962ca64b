/* The searches for scales and offsets. This is the twin of fit.py, operation for operation, and the
 * reasons for each step are given there.
 *
 * Each lane holds a group of its own. So no sum crosses lanes, and the result cannot depend on how
 * many lanes there are.
 *
 * A search takes all the groups of a block at once, and finishes each step for all of them before
 * it starts the next. One group's steps wait on each other, and would leave the processor idle. */

/* A group of `n` values with their weights. `w` is NULL if all values count alike, and `n` is at
 * most MAX_BLOCK. */
struct group {
    const vf *x, *w;
    int n;
};

/* The groups of a block: `count` of them, with `n` values each. */
struct groups {
    const vf *x, *w;
    int n, count;
};

INLINE struct groups as_groups(struct group g) { return (struct groups){g.x, g.w, g.n, 1}; }

INLINE struct group take_group(struct groups block, int index) {
    int n = block.n;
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
        q[i] = round_to_int(clamp((g.x[i] + shift) * gain, splat(low), splat(high))) + bias;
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

/* How many passes a loop makes side by side, so that one need not wait for its own last sum. It
 * divides every count of groups but 1. */
enum { ABREAST = 2 };

/* Find each group's squared error of coding `x + shifts`, or `x` if `shifts` is NULL. */
INLINE void measure_errors(struct groups block, const vf *shifts, const vf *scales, float low,
                           float high, vf *errors) {
    /* Only the K types have many groups. Their scales are an F16 times a small integer, and so have
     * few enough digits for the product with a code to be exact. */
    const bool is_k_type = block.count > 1;
    const int abreast = is_k_type ? ABREAST : 1;
    const size_t n = block.n;
    vf gains[MAX_GROUPS];
    for (int j = 0; j < block.count; j++) gains[j] = invert(scales[j]);
    for (int j = 0; j < block.count; j += abreast) {
        struct group g = take_group(block, j);
        vf sums[ABREAST] = {ZERO};
        WEIGHTED_OR_NOT(
            g, UNROLL(2) for (size_t i = 0; i < n; i++) EACH(k, abreast) {
                vf x = shifts ? g.x[k * n + i] + shifts[j + k] : g.x[k * n + i];
                vf q = clamp_and_round(x * gains[j + k], splat(low), splat(high));
                vf error = is_k_type ? add_exact_product(q, -scales[j + k], x) : x - q * scales[j];
                sums[k] += WEIGH(g, k * n + i, error * error);
            });
        EACH(k, abreast) errors[j + k] = sums[k];
    }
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

/* Return the least-squares scale for the codes that `gain` gives. */
INLINE vf refit_scale(struct group g, vf gain, float low, float high) {
    vf sum_qx = ZERO, sum_qq = ZERO;
    WEIGHTED_OR_NOT(
        g, UNROLL(4) for (int i = 0; i < g.n; i++) {
            vf q = clamp_and_round(g.x[i] * gain, splat(low), splat(high));
            vf wq = WEIGH(g, i, q);
            sum_qx += wq * g.x[i];
            sum_qq += wq * q;
        });
    return sum_qx * invert(sum_qq);
}

/* Find each group's best factor, for values that are coded as `code * (factor * unit)`. */
INLINE void find_factors(struct groups block, float low, float high, const vf *peaks, vf unit,
                         struct factors kind, const struct pairs *trials, vf *best) {
    vf gain = invert(unit), best_costs[MAX_GROUPS];
    for (int j = 0; j < block.count; j++) {
        best[j] = snap(peaks[j] * gain / low, kind);
        best_costs[j] = splat(INF);
    }
    for (int trial = 0; trial < trials->count; trial++) {
        float level = trials->at[trial][0], nudge = trials->at[trial][1];
        vf factors[MAX_GROUPS], scales[MAX_GROUPS], costs[MAX_GROUPS];
        for (int j = 0; j < block.count; j++) {
            if (level) factors[j] = peaks[j] * gain / level;
            else factors[j] = invert(best[j] * unit);
        }
        for (int j = 0; j < block.count && !level; j++) {
            factors[j] = refit_scale(take_group(block, j), factors[j], low, high) * gain;
        }
        for (int j = 0; j < block.count; j++) {
            factors[j] = snap(factors[j] + with_sign(splat(1), factors[j]) * nudge, kind);
            scales[j] = factors[j] * unit;
        }
        measure_errors(block, NULL, scales, low, high, costs);
        for (int j = 0; j < block.count; j++) {
            best[j] = pick(costs[j] < best_costs[j], factors[j], best[j]);
            best_costs[j] = lesser(costs[j], best_costs[j]);
        }
    }
    for (int j = 0; j < block.count; j++) best[j] += 0.0f;
}

/* Do the same for a block that is one group, and whose factor is stored as `dtype`. */
OUTLINE vf find_factor(struct group g, float low, float high, vf peak, vf unit, enum dtype dtype,
                       const struct pairs *trials) {
    vf factor;
    find_factors(as_groups(g), low, high, &peak, unit, (struct factors){dtype, 0}, trials, &factor);
    return factor;
}

/* A least-squares line from codes to values that passes through the origin. */
struct slope {
    vf scale, code_square;
};

/* The best slope of a search so far. */
struct best_slope {
    struct slope slope;
    vf cost;
};

/* Offer the codes whose weighted sums of `q * position` and `q * q` are given. */
INLINE void offer_slope(struct best_slope *best, vf product, vf square) {
    vf scale = product / square, cost = -scale * product;
    best->slope.scale = pick(cost < best->cost, scale, best->slope.scale);
    best->slope.code_square = pick(cost < best->cost, square, best->slope.code_square);
    best->cost = lesser(cost, best->cost);
}

/* Find each group's best slope for the codes from `-half` to `half - 1`. There must be weights,
 * and the levels of the trials must be negative.
 *
 * Unlike its twin, this works on magnitudes. That changes no product, and leaves only one end of
 * the range to clamp to. */
INLINE void find_slopes(struct groups block, float half, const vf *peaks,
                        const struct pairs *trials, struct slope *slopes) {
    enum { BATCH = 3 };
    vf gains[MAX_GROUPS];
    for (int j = 0; j < block.count; j++) gains[j] = invert(peaks[j]);
    for (int j = 0; j < block.count; j++) {
        struct group g = take_group(block, j);
        vf sizes[32], limits[32], products[MAX_PAIRS + BATCH], squares[MAX_PAIRS + BATCH];
        UNROLL(4)
        for (int i = 0; i < g.n; i++) {
            vf position = g.x[i] * gains[j];
            sizes[i] = absolute(position);
            limits[i] = pick((vi)position >> 31, splat(half - 1), splat(half));
        }
        for (int trial = 0; trial < trials->count; trial += BATCH) {
            vf levels[BATCH], product[BATCH] = {ZERO}, square[BATCH] = {ZERO};
            EACH(k, BATCH) levels[k] = splat(-trials->at[at_most(trial + k, trials->count - 1)][0]);
            for (int i = 0; i < g.n; i++) {
                vf q[BATCH];
                EACH(k, BATCH) q[k] = round_to_even(lesser(sizes[i] * levels[k], limits[i]));
                EACH(k, BATCH) {
                    vf wq = g.w[i] * q[k];
                    product[k] += wq * sizes[i];
                    square[k] += wq * q[k];
                }
            }
            EACH(k, BATCH) products[trial + k] = product[k], squares[trial + k] = square[k];
        }
        struct best_slope best = {.cost = splat(INF)};
        for (int trial = 0; trial < trials->count; trial++) {
            offer_slope(&best, -products[trial], squares[trial]);
        }
        slopes[j] = (struct slope){best.slope.scale * peaks[j] + 0.0f, best.slope.code_square};
    }
}

/* A least-squares line from codes to values. */
struct line {
    vf scale, mean_code, mean, code_variance, weight;
};

/* What `find_lines` knows of one group. */
struct line_search {
    vf step, to_steps, centre, weight, share;
    vf best_cost, best_slope, best_mean, best_variance;
};

/* One trial on one group. */
struct pass {
    struct group positions;
    bool clamps_low, clamps_high;
    vf gain, base, fraction, sum_q, sum_qq, covariance;
};

/* Write the position of each value, counted from its group's centre, and start the searches. */
INLINE void start_line_searches(struct groups block, float top, const vf *lows, vf *positions,
                                struct line_search *searches, vi *ok) {
    const int abreast = block.count > 1 ? ABREAST : 1;
    const size_t n = block.n;
    for (int j = 0; j < block.count; j++) {
        searches[j].step = require_finite(find_most(take_group(block, j)) - lows[j], ok) / top;
        searches[j].to_steps = invert(searches[j].step);
    }
    for (int j = 0; j < block.count; j += abreast) {
        struct group g = take_group(block, j);
        vf *out = positions + j * n, low[ABREAST], gain[ABREAST];
        vf sum[ABREAST] = {ZERO}, weight[ABREAST] = {ZERO};
        EACH(k, abreast) low[k] = lows[j + k], gain[k] = searches[j + k].to_steps;
        WEIGHTED_OR_NOT(
            g, UNROLL(4) for (size_t i = 0; i < n; i++) EACH(k, abreast) {
                vf position = out[k * n + i] = (g.x[k * n + i] - low[k]) * gain[k];
                sum[k] += WEIGH(g, k * n + i, position);
                if (weighted) weight[k] += g.w[k * n + i];
            });
        EACH(k, abreast) {
            struct line_search *s = searches + j + k;
            s->weight = g.w ? weight[k] : splat(n);
            s->share = 1 / s->weight;
            s->centre = s->best_mean = sum[k] * s->share;
            s->best_cost = splat(INF), s->best_slope = splat(1), s->best_variance = ZERO;
        }
    }
    for (int j = 0; j < block.count; j++) {
        vf centre = searches[j].centre, *out = positions + j * n;
        UNROLL(8)
        for (size_t i = 0; i < n; i++) out[i] -= centre;
    }
}

INLINE void start_pass(struct pass *pass, struct group positions, const struct line_search *s,
                       float top, const float trial[2]) {
    float stretch = trial[0], shift = trial[1];
    vf middle = stretch ? s->centre * stretch + shift : s->best_mean;
    pass->positions = positions;
    /* At an end of the range that rounds to a code that exists, clamping would do nothing. */
    pass->clamps_low = !stretch || shift < -0.4f;
    pass->clamps_high = !stretch || stretch * top + shift > top + 0.4f;
    pass->gain = stretch ? splat(stretch) : 1 / s->best_slope;
    pass->base = round_to_even(middle);
    pass->fraction = middle - pass->base;
}

/* Give each position its code, and take the sums over the codes, in `count` passes side by side. */
INLINE void sum_codes_clamped(struct pass *passes, int count, size_t n, float top, bool clamps_low,
                              bool clamps_high) {
    vf sum_q[ABREAST] = {ZERO}, sum_qq[ABREAST] = {ZERO}, covariance[ABREAST] = {ZERO};
    vf first[ABREAST], last[ABREAST];
    EACH(k, count) first[k] = -passes[k].base, last[k] = top - passes[k].base;
    WEIGHTED_OR_NOT(
        passes->positions, UNROLL(2) for (size_t i = 0; i < n; i++) EACH(k, count) {
            vf position = passes[k].positions.x[i];
            vf q = position * passes[k].gain + passes[k].fraction;
            if (clamps_low) q = greater(q, first[k]);
            if (clamps_high) q = lesser(q, last[k]);
            q = round_to_even(q);
            vf wq = WEIGH(passes[k].positions, i, q);
            sum_q[k] += wq;
            covariance[k] += wq * position;
            sum_qq[k] = weighted ? sum_qq[k] + wq * q : add_exact_product(q, q, sum_qq[k]);
        });
    EACH(k, count) {
        passes[k].sum_q = sum_q[k], passes[k].sum_qq = sum_qq[k];
        passes[k].covariance = covariance[k];
    }
}

/* Make passes side by side, with only the clamps that one of them needs. */
INLINE void make_passes(struct pass *passes, int count, size_t n, float top) {
    bool low = false, high = false;
    EACH(k, count) low |= passes[k].clamps_low, high |= passes[k].clamps_high;
    if (low && high) sum_codes_clamped(passes, count, n, top, true, true);
    else if (low) sum_codes_clamped(passes, count, n, top, true, false);
    else if (high) sum_codes_clamped(passes, count, n, top, false, true);
    else sum_codes_clamped(passes, count, n, top, false, false);
}

/* Keep the line of a pass if it is the best so far. */
INLINE void judge_pass(const struct pass *pass, struct line_search *s) {
    vf mean_q = pass->sum_q * s->share;
    vf variance = pass->sum_qq - pass->sum_q * mean_q;
    vf slope = pass->covariance / variance;
    vf cost = -slope * pass->covariance;
    vi better = (slope > 0.125f) & (slope < 2) & (cost < s->best_cost);
    s->best_cost = pick(better, cost, s->best_cost);
    s->best_slope = pick(better, slope, s->best_slope);
    s->best_mean = pick(better, mean_q + pass->base, s->best_mean);
    s->best_variance = pick(better, variance * s->share, s->best_variance);
}

/* Find each group's best line for codes from 0 to `top`. */
INLINE void find_lines(struct groups block, float top, const vf *lows, const struct pairs *trials,
                       struct line *lines, vi *ok) {
    vf position[MAX_BLOCK];
    const struct groups positions = {position, block.w, block.n, block.count};
    struct line_search searches[MAX_GROUPS];
    start_line_searches(block, top, lows, position, searches, ok);
    for (int trial = 0; trial < trials->count;) {
        /* Take as many trials at once as there is room for. A refit needs the results before it. */
        struct pass passes[MAX_GROUPS];
        int count = 0;
        do {
            for (int j = 0; j < block.count; j++) {
                start_pass(passes + count++, take_group(positions, j), searches + j, top,
                           trials->at[trial]);
            }
        } while (++trial < trials->count && trials->at[trial][0] && count < MAX_GROUPS);
        int done = 0;
        for (; done + ABREAST <= count; done += ABREAST) {
            make_passes(passes + done, ABREAST, block.n, top);
        }
        for (; done < count; done++) sum_codes_clamped(passes + done, 1, block.n, top, true, true);
        for (done = 0; done < count; done += block.count) {
            for (int j = 0; j < block.count; j++) judge_pass(passes + done + j, searches + j);
        }
    }
    for (int j = 0; j < block.count; j++) {
        const struct line_search *s = searches + j;
        lines[j] = (struct line){s->best_slope * s->step, s->best_mean,
                                 lows[j] + s->centre * s->step, s->best_variance, s->weight};
    }
}

/* Do the same for a block that is one group. */
OUTLINE struct line find_line(struct group g, float top, vf low, const struct pairs *trials,
                              vi *ok) {
    struct line line;
    find_lines(as_groups(g), top, &low, trials, &line, ok);
    return line;
}

/* Code values as `code * scale + offset`, where scale and offset are stored as `dtype`. */
OUTLINE void find_scale_and_offset(struct group g, float top, const struct pairs *trials,
                                   enum dtype dtype, vi *q, vf *scale, vf *offset, vi *ok) {
    vf low = find_least(g), high = find_most(g);
    struct line line = find_line(g, top, low, trials, ok);
    *scale = round_step(line.scale + 0.0f, dtype, ok);
    *offset = pick(invert(*scale) > 0, line.mean - line.mean_code * *scale, clamp(ZERO, low, high));
    *offset = round_scale(*offset + 0.0f, dtype, ok);
    require_finite(*scale * top + *offset, ok);
    require_finite(high - *offset, ok);
    find_codes(g, -*offset, *scale, 0, top, 0, q);
}
