/* The encoders of the GGML types. This is the twin of ggml_encoders.py, which explains the
 * arithmetic. The byte offsets follow the fields in the table of ggml.py. */

/* Return the one scale that gives the least weighted error, and write its codes to `q`. */
INLINE vf search_scale(const struct job *job, struct group g, float low, float high, vf peak,
                       enum dtype dtype, int bias, vi *q, vi *ok) {
    round_scale(peak / low, dtype, ok);
    vf d = find_factor(g, low, high, peak, splat(1), (struct factors){dtype, 0}, &job->trials);
    find_codes(g, ZERO, d, low, high, bias, q);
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
        d = search_scale(job, g, -half, half - 1, peak, F16, half, q, &ok);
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
    vf peak = find_peak(g), d;
    if (g.w) {
        d = search_scale(job, g, -127, 127, peak, F16, 0, q, &ok);
    } else {
        d = peak / 127;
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
        d = search_scale(job, g, -127, 127, find_peak(g), F32, 0, q, &ok);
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
    const struct group block = {x, w, 256};
    int half = 1 << (job->out.bits - 1);
    float limit = job->out.kernel == Q3K ? 32 : 128;
    vi q[256], scales[16], ok = ~(vi){0};
    vf peaks[16];
    for (int j = 0; j < 16; j++) peaks[j] = find_signed_peak(take_group(block, j, 16));
    vf block_peak = find_signed_peak((struct group){peaks, NULL, 16});
    vf d = round_step(block_peak / (job->trials.at[0][0] * -limit), F16, &ok);
    for (int j = 0; j < 16; j++) {
        struct group g = take_group(block, j, 16);
        vf scale = find_factor(g, -half, half - 1, peaks[j], d, (struct factors){F32, limit},
                               &job->trials);
        find_codes(g, ZERO, scale * d, -half, half - 1, half, q + 16 * j);
        scales[j] = to_int(scale);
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

/* Encode Q2K, Q4K or Q5K. */
static vi encode_k_offset(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group block = {x, w, 256};
    int bits = job->out.bits, n = bits == 2 ? 16 : 32, groups = 256 / n;
    float top = (1 << bits) - 1;
    vf limit = splat(bits == 2 ? 15 : 63), widest = ZERO, deepest = ZERO;
    vi q[256], scales[32], *mins = scales + groups, ok = ~(vi){0};
    /* Fit a line to each group. The steepest sets `d`, and the deepest sets `dmin`. */
    struct line lines[16];
    for (int j = 0; j < groups; j++) {
        struct group g = take_group(block, j, n);
        struct line *line = lines + j;
        find_line(g, top, lesser(find_least(g), ZERO), &job->trials, line, &ok);
        vf depth = line->mean_code * line->scale - line->mean;
        vf through_origin = (line->code_variance * line->scale + line->mean_code * line->mean) *
                            invert(line->code_variance + line->mean_code * line->mean_code);
        line->scale = pick(depth < 0, through_origin, line->scale);
        widest = greater(require_finite(line->scale, &ok), widest);
        deepest = greater(require_finite(depth, &ok), deepest);
    }
    vf d = round_step(widest / limit, F16, &ok), dmin = round_step(deepest / limit, F16, &ok);
    vf d_gain = invert(d), dmin_gain = invert(dmin);
    /* Try the integer scales and offsets near each line. */
    for (int j = 0; j < groups; j++) {
        struct group g = take_group(block, j, n);
        vf near = clamp_and_round(lines[j].scale * d_gain, ZERO, limit);
        vf best_scale = near, best_min = ZERO, best_cost = splat(INF);
        for (int nudge = 0; nudge < job->nudges.count; nudge++) {
            vf scale = clamp(near + job->nudges.at[nudge][0], ZERO, limit);
            vf depth = lines[j].mean_code * (scale * d) - lines[j].mean;
            vf min = clamp_and_round(depth * dmin_gain + job->nudges.at[nudge][1], ZERO, limit),
               shift = min * dmin;
            vf cost = measure_error(g, &shift, scale * d, ZERO, splat(top));
            best_scale = pick(cost < best_cost, scale, best_scale);
            best_min = pick(cost < best_cost, min, best_min);
            best_cost = lesser(cost, best_cost);
        }
        find_codes(g, best_min * dmin, best_scale * d, 0, top, 0, q + n * j);
        scales[j] = to_int(best_scale);
        mins[j] = to_int(best_min);
    }
    /* Pack the block. Q2K has `d` and `dmin` at its end, and the others at their start. */
    vi *header = bits == 2 ? bytes + 80 : bytes;
    put_float(header, d, F16);
    put_float(header + 2, dmin, F16);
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
