/* The encoders of the GGML types. This is the twin of ggml_encoders.py, which explains the
 * arithmetic. The byte offsets follow the fields in the table of ggml.py. */

/* Return the one scale that gives signed bytes the least weighted error, and write them to `q`. */
INLINE vf search_byte_scale(const struct job *job, struct group g, enum dtype dtype, vi *q,
                            vi *ok) {
    vf peak = find_peak(g);
    round_scale(peak / 127, dtype, ok);
    vf d = find_factor(g, -127, 127, peak, splat(1), dtype, &job->trials);
    find_codes(g, ZERO, d, -127, 127, 0, q);
    return d;
}

/* Pack 32 codes of 4 or 5 bits. The fifth bits come first. */
INLINE void put_nibbles(vi *bytes, const vi *q, int bits) {
    if (bits == 5) put_planes(bytes, q, 32, 4, 1, 1);
    put_planes(bytes + (bits == 5 ? 4 : 0), q, 32, 0, 4, 16);
}

/* Encode Q4_0 or Q5_0. */
INLINE vi encode_centred(const struct job *job, struct group g, int bits, vi *bytes) {
    int half = 1 << (bits - 1);
    vi q[32], ok = ~(vi){0};
    vf peak = find_signed_peak(g), d;
    if (g.w) {
        struct slope slope;
        round_scale(peak / (float)half, F16, &ok);
        find_slopes(as_groups(g), half, &peak, &job->trials, &slope);
        d = round_step(clamp(slope.scale, splat(-65504), splat(65504)), F16, &ok);
        find_codes(g, ZERO, d, -half, half - 1, half, q);
    } else {
        d = peak / (float)-half;
        vf gain = invert(d);
        UNROLL(32)
        for (int i = 0; i < 32; i++) {
            q[i] = to_int(lesser(g.x[i] * gain + (half + 0.5f), splat(2 * half - 1)));
        }
    }
    put_float(bytes, round_scale(d, F16, &ok), F16);
    put_nibbles(bytes + 2, q, bits);
    return ok;
}

/* Encode Q4_1 or Q5_1. */
INLINE vi encode_offset(const struct job *job, struct group g, int bits, vi *bytes) {
    float top = (1 << bits) - 1;
    vi q[32], ok = ~(vi){0};
    vf d, m;
    if (g.w) {
        find_scale_and_offset(g, top, &job->trials, F16, q, &d, &m, &ok);
    } else {
        m = find_least(g);
        d = (find_most(g) - m) / top + 0.0f;
        vf gain = invert(d);
        UNROLL(32)
        for (int i = 0; i < 32; i++) q[i] = to_int(lesser((g.x[i] - m) * gain + 0.5f, splat(top)));
    }
    put_float(bytes, round_scale(d, F16, &ok), F16);
    put_float(bytes + 2, round_scale(m, F16, &ok), F16);
    put_nibbles(bytes + 4, q, bits);
    return ok;
}

static vi encode_q4_0(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    return encode_centred(job, (struct group){x, w, 32}, 4, bytes);
}

static vi encode_q5_0(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    return encode_centred(job, (struct group){x, w, 32}, 5, bytes);
}

static vi encode_q4_1(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    return encode_offset(job, (struct group){x, w, 32}, 4, bytes);
}

static vi encode_q5_1(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    return encode_offset(job, (struct group){x, w, 32}, 5, bytes);
}

INLINE vi sum_codes(const vi *q, int n) {
    vi sum = {0};
    for (int i = 0; i < n; i++) sum += q[i];
    return sum;
}

/* Encode Q8_0, or Q8_1, which also stores the sum of its values. */
static vi encode_q8(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, 32};
    bool with_sum = job->out.kernel == Q8_1;
    vi *q = bytes + (with_sum ? 4 : 2), ok = ~(vi){0};
    vf d;
    if (g.w) {
        d = search_byte_scale(job, g, F16, q, &ok);
    } else {
        d = find_peak(g) / 127;
        vf gain = invert(d);
        UNROLL(32)
        for (int i = 0; i < 32; i++) q[i] = round_away(g.x[i] * gain);
    }
    d = round_scale(d, F16, &ok);
    put_float(bytes, d, F16);
    if (with_sum) {
        vf code_sum = round_to(to_float(sum_codes(q, 32)), F16);
        put_float(bytes + 2, round_scale(code_sum * d, F16, &ok), F16);
    }
    return ok;
}

static vi encode_q8k(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, 256};
    vi *q = bytes + 4, ok = ~(vi){0};
    vf d;
    if (g.w) {
        d = search_byte_scale(job, g, F32, q, &ok);
    } else {
        vf gain = zero_unless_finite(-127 / find_signed_peak(g));
        for (int i = 0; i < 256; i++) q[i] = round_away(g.x[i] * gain);
        d = invert(gain);
    }
    require_finite(d * 127, &ok);
    put_float(bytes, d, F32);
    for (int j = 0; j < 16; j++) put_word(bytes + 260 + 2 * j, (vu)sum_codes(q + 16 * j, 16), 2);
    return ok;
}

/* Encode Q3K or Q6K. */
static vi encode_k_centred(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct groups block = {x, w, 16, 16};
    int half = 1 << (job->out.bits - 1);
    float limit = job->out.kernel == Q3K ? 32 : 128;
    vi q[256], scales[16], ok = ~(vi){0};
    vf anchors[16], factors[16], d;
    for (int j = 0; j < 16; j++) anchors[j] = find_signed_peak(take_group(block, j));
    if (w) {
        struct slope slopes[16];
        find_slopes(block, half, anchors, &job->trials, slopes);
        d = find_signed_step(slopes, 16, limit, &job->steps, &ok);
        for (int j = 0; j < 16; j++) anchors[j] = slopes[j].scale;
    } else {
        vf block_peak = find_signed_peak((struct group){anchors, NULL, 16});
        d = round_step(block_peak / (job->trials.at[0][0] * -limit), F16, &ok);
    }
    find_factors(block, -half, half - 1, anchors, d, (struct factors){F32, limit},
                 w ? &job->nudges : &job->trials, factors);
    for (int j = 0; j < 16; j++) {
        find_codes(take_group(block, j), ZERO, factors[j] * d, -half, half - 1, half, q + 16 * j);
        scales[j] = to_int(factors[j]);
    }
    if (job->out.kernel == Q3K) {
        for (int j = 0; j < 16; j++) scales[j] += 32;
        put_planes(bytes, q, 256, 2, 1, 32);
        put_planes(bytes + 32, q, 256, 0, 2, 32);
        put_planes(bytes + 96, scales, 16, 0, 4, 8);
        put_planes(bytes + 104, scales, 16, 4, 2, 4);
        put_float(bytes + 108, d, F16);
    } else {
        put_planes(bytes, q, 256, 0, 4, 64);
        put_planes(bytes + 128, q, 256, 4, 2, 32);
        memcpy(bytes + 192, scales, sizeof scales);
        put_float(bytes + 208, d, F16);
    }
    return ok;
}

/* Choose the steps of a Q2K, Q4K or Q5K block, its integer scales and offsets, and its codes. */
INLINE struct steps search_k_offset(const struct job *job, struct groups block, vf limit, vi *q,
                                    vi *scales, vi *offsets, vi *ok) {
    const float top = (1 << job->out.bits) - 1;
    /* Fit a line to each group. The steepest sets `d`, and the deepest sets `dmin`. */
    struct line lines[MAX_GROUPS];
    vf lows[MAX_GROUPS], slopes[MAX_GROUPS], widest = ZERO, deepest = ZERO;
    for (int j = 0; j < block.count; j++) lows[j] = lesser(find_least(take_group(block, j)), ZERO);
    find_lines(block, top, lows, &job->trials, lines, ok);
    for (int j = 0; j < block.count; j++) {
        const struct line *line = lines + j;
        vf depth = line->mean_code * line->scale - line->mean;
        vf through_origin = (line->code_variance * line->scale + line->mean_code * line->mean) *
                            invert(line->code_variance + line->mean_code * line->mean_code);
        slopes[j] = pick(depth < 0, through_origin, line->scale);
        widest = greater(require_finite(slopes[j], ok), widest);
        deepest = greater(require_finite(depth, ok), deepest);
    }
    struct steps steps =
        make_steps(round_step(widest / limit, F16, ok), round_step(deepest / limit, F16, ok));
    if (job->steps.count) {
        steps = refine_steps(lines, slopes, block.count, steps, limit, &job->steps);
    }
    /* Try the integer scales and offsets near each line. */
    struct {
        vf nearest, scale, offset, best_scale, best_offset, best_cost;
    } at[MAX_GROUPS];
    for (int j = 0; j < block.count; j++) {
        at[j].nearest = at[j].best_scale = clamp_and_round(slopes[j] * steps.d_gain, ZERO, limit);
        at[j].best_offset = ZERO;
        at[j].best_cost = splat(INF);
    }
    for (int index = 0; index < job->nudges.count; index++) {
        const float *nudge = job->nudges.at[index];
        vf units[MAX_GROUPS], shifts[MAX_GROUPS], costs[MAX_GROUPS];
        for (int j = 0; j < block.count; j++) {
            at[j].scale = clamp(at[j].nearest + nudge[0], ZERO, limit);
            units[j] = at[j].scale * steps.d;
            vf depth = lines[j].mean_code * units[j] - lines[j].mean;
            at[j].offset = clamp_and_round(depth * steps.dmin_gain + nudge[1], ZERO, limit);
            shifts[j] = at[j].offset * steps.dmin;
        }
        measure_errors(block, shifts, units, 0, top, costs);
        for (int j = 0; j < block.count; j++) {
            vi better = costs[j] < at[j].best_cost;
            at[j].best_scale = pick(better, at[j].scale, at[j].best_scale);
            at[j].best_offset = pick(better, at[j].offset, at[j].best_offset);
            at[j].best_cost = lesser(costs[j], at[j].best_cost);
        }
    }
    for (int j = 0; j < block.count; j++) {
        find_codes(take_group(block, j), at[j].best_offset * steps.dmin, at[j].best_scale * steps.d,
                   0, top, 0, q + block.n * j);
        scales[j] = to_int(at[j].best_scale);
        offsets[j] = to_int(at[j].best_offset);
    }
    return steps;
}

/* Encode Q2K, Q4K or Q5K. */
static vi encode_k_offset(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    int bits = job->out.bits;
    vi q[256], scales[32], *mins = scales + (bits == 2 ? 16 : 8), ok = ~(vi){0};
    const struct groups short_groups = {x, w, 16, 16}, long_groups = {x, w, 32, 8};
    struct steps steps = bits == 2
                             ? search_k_offset(job, short_groups, splat(15), q, scales, mins, &ok)
                             : search_k_offset(job, long_groups, splat(63), q, scales, mins, &ok);
    /* Pack the block. Q2K has `d` and `dmin` at its end, and the others at their start. */
    vi *header = bits == 2 ? bytes + 80 : bytes;
    put_float(header, steps.d, F16);
    put_float(header + 2, steps.dmin, F16);
    if (bits == 2) {
        put_planes(bytes, scales, 32, 0, 4, 16);
        put_planes(bytes + 16, q, 256, 0, 2, 32);
        return ok;
    }
    for (int j = 0; j < 4; j++) {
        bytes[4 + j] = scales[j] | scales[j + 4] >> 4 << 6;
        bytes[8 + j] = mins[j] | mins[j + 4] >> 4 << 6;
        bytes[12 + j] = (scales[j + 4] & 15) | mins[j + 4] << 4;
    }
    if (bits == 5) put_planes(bytes + 16, q, 256, 4, 1, 32);
    put_planes(bytes + (bits == 5 ? 48 : 16), q, 256, 0, 4, 32);
    return ok;
}
