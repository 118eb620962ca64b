/* The searches for the steps of a block whose groups have integer scales. This is the twin of
 * steps.py, which explains them. */

/* Return the nearest signed integer scale. `gain` is the inverse of the step. */
INLINE vf round_slope(struct slope slope, vf gain, float limit) {
    return clamp_and_round(slope.scale * gain, splat(-limit), splat(limit - 1));
}

/* Find the step `d` for `count` groups whose integer scales run from `-limit` to `limit - 1`. */
OUTLINE vf find_signed_step(const struct slope *slopes, int count, float limit,
                            const struct pairs *starts, vi *ok) {
    vf scales[MAX_GROUPS], steps[1 + MAX_PAIRS];
    for (int j = 0; j < count; j++) scales[j] = slopes[j].scale;
    vf peak = find_signed_peak((struct group){scales, NULL, count});
    steps[0] = round_step(peak / -limit, F16, ok);
    for (int start = 0; start < starts->count; start++) {
        vf gain = invert(steps[0] * starts->at[start][0]), product = ZERO, square = ZERO;
        for (int j = 0; j < count; j++) {
            vf integer = round_slope(slopes[j], gain, limit);
            vf weighted = slopes[j].code_square * integer;
            product += weighted * slopes[j].scale;
            square += weighted * integer;
        }
        steps[1 + start] = round_to(product * invert(square) + 0.0f, F16);
    }
    vf best = steps[0], best_cost = splat(INF);
    for (int index = 0; index <= starts->count; index++) {
        vf d = steps[index], gain = invert(d), cost = ZERO;
        for (int j = 0; j < count; j++) {
            vf miss = slopes[j].scale - round_slope(slopes[j], gain, limit) * d;
            cost += slopes[j].code_square * (miss * miss);
        }
        best = pick(cost < best_cost, d, best);
        best_cost = lesser(cost, best_cost);
    }
    return best;
}

/* The steps of a block's scales and offsets, with their inverses. */
struct steps {
    vf d, dmin, d_gain, dmin_gain;
};

INLINE struct steps make_steps(vf d, vf dmin) {
    return (struct steps){d, dmin, invert(d), invert(dmin)};
}

/* A line's nearest integer scale and offset, and by how much they miss its slope and its mean. */
struct rounded_line {
    vf scale, offset, slope_miss, mean_miss;
};

INLINE struct rounded_line round_line(const struct line *line, vf slope, struct steps steps,
                                      vf limit) {
    vf scale = clamp_and_round(slope * steps.d_gain, ZERO, limit);
    vf depth = line->mean_code * (scale * steps.d) - line->mean;
    vf offset = clamp_and_round(depth * steps.dmin_gain, ZERO, limit);
    return (struct rounded_line){scale, offset, line->scale - scale * steps.d,
                                 offset * steps.dmin - depth};
}

/* Return the least-squares steps for the integers that `steps` gives. */
INLINE struct steps refit_steps(const struct line *lines, const vf *slopes, int count,
                                struct steps steps, vf limit) {
    vf scale_square = ZERO, cross = ZERO, offset_square = ZERO;
    vf scale_pull = ZERO, offset_pull = ZERO;
    for (int j = 0; j < count; j++) {
        struct rounded_line r = round_line(lines + j, slopes[j], steps, limit);
        vf level = r.scale * lines[j].mean_code, weighted_level = lines[j].weight * level;
        vf spread = lines[j].weight * lines[j].code_variance * r.scale;
        vf weighted_offset = lines[j].weight * r.offset;
        scale_square += weighted_level * level + spread * r.scale;
        cross += weighted_level * r.offset;
        offset_square += weighted_offset * r.offset;
        scale_pull += weighted_level * r.mean_miss + spread * r.slope_miss;
        offset_pull += weighted_offset * r.mean_miss;
    }
    vf change = (scale_pull * offset_square - offset_pull * cross) *
                invert(scale_square * offset_square - cross * cross);
    vf d = round_to(greater(steps.d + change, ZERO), F16);
    change = (cross * (d - steps.d) - offset_pull) * invert(offset_square);
    return make_steps(d, round_to(greater(steps.dmin + change, ZERO), F16));
}

/* Search around `first` for the best steps of `count` groups with these lines. */
OUTLINE struct steps refine_steps(const struct line *lines, const vf *slopes, int count,
                                  struct steps first, vf limit, const struct pairs *starts) {
    struct steps tried[1 + MAX_PAIRS];
    tried[0] = first;
    for (int start = 0; start < starts->count; start++) {
        const float *factors = starts->at[start];
        tried[1 + start] = make_steps(first.d * factors[0], first.dmin * factors[1]);
    }
    for (int index = 1; index <= starts->count; index++) {
        tried[index] = refit_steps(lines, slopes, count, tried[index], limit);
    }
    vf d = first.d, dmin = first.dmin, best_cost = splat(INF);
    for (int index = 0; index <= starts->count; index++) {
        vf cost = ZERO;
        for (int j = 0; j < count; j++) {
            struct rounded_line r = round_line(lines + j, slopes[j], tried[index], limit);
            vf slope_error = lines[j].code_variance * (r.slope_miss * r.slope_miss);
            cost += lines[j].weight * (slope_error + r.mean_miss * r.mean_miss);
        }
        d = pick(cost < best_cost, tried[index].d, d);
        dmin = pick(cost < best_cost, tried[index].dmin, dmin);
        best_cost = lesser(cost, best_cost);
    }
    return make_steps(d, dmin);
}
