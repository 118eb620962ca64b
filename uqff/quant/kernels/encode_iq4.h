/* The encoders of IQ4_NL and IQ4_XS. This is the twin of iq4.py, which explains the arithmetic. */

/* The sixteen levels as eight pairs, which is how a table fits into a vector. */
static const float LOWER_LEVELS[8] = {-127, -83, -49, -22, 1, 25, 53, 89};
static const float UPPER_LEVELS[8] = {-104, -65, -35, -10, 13, 38, 69, 113};

/* The midpoints between the two levels of each pair, and between each pair and the next. */
static const float WITHIN_PAIR[8] = {-115.5f, -74, -42, -16, 7, 31.5f, 61, 101};
static const float AFTER_PAIR[8] = {-93.5f, -57, -28.5f, -4.5f, 19, 45.5f, 79, INF};

/* Find the pair that holds the level nearest to `v`, by a binary search. */
INLINE vi find_pair(vf v) {
    vi in_upper_half = v >= AFTER_PAIR[3];
    vi pair = in_upper_half & 4;
    pair |= (v >= pick(in_upper_half, splat(AFTER_PAIR[5]), splat(AFTER_PAIR[1]))) & 2;
    return pair | ((v >= look_up(AFTER_PAIR, pair)) & 1);
}

INLINE vf get_level(vi pair, vi is_upper) {
    return pick(is_upper, look_up(UPPER_LEVELS, pair), look_up(LOWER_LEVELS, pair));
}

/* Write the code of the level that is nearest to each `x / scale` to `q`. */
OUTLINE void find_level_codes(struct group g, vf scale, vi *q) {
    vf gain = invert(scale);
    UNROLL(4)
    for (int i = 0; i < g.n; i++) {
        vf v = g.x[i] * gain;
        vi pair = find_pair(v);
        q[i] = 2 * pair | ((v >= look_up(WITHIN_PAIR, pair)) & 1);
    }
}

/* Find the best slope for a group of 32 values. */
OUTLINE struct slope find_level_slope(struct group g, const struct pairs *trials) {
    vf position[32], peak = find_signed_peak(g), gain = invert(peak);
    vf w[32];
    for (int i = 0; i < 32; i++) {
        position[i] = g.x[i] * gain;
        w[i] = g.w ? g.w[i] : 1 + 3 * (position[i] * position[i]);
    }
    struct best_slope best = {.cost = splat(INF)};
    for (int trial = 0; trial < trials->count; trial++) {
        float peak_level = trials->at[trial][0];
        vf product = ZERO, square = ZERO;
        UNROLL(4)
        for (int i = 0; i < 32; i++) {
            vf v = position[i] * peak_level;
            vi pair = find_pair(v);
            vf level = get_level(pair, v >= look_up(WITHIN_PAIR, pair));
            vf weighted_level = w[i] * level;
            product += weighted_level * position[i];
            square += weighted_level * level;
        }
        offer_slope(&best, product, square);
    }
    return (struct slope){best.slope.scale * peak + 0.0f, best.slope.code_square};
}

static vi encode_iq4_nl(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, 32};
    vi q[32], ok = ~(vi){0};
    vf d = round_scale(find_level_slope(g, &job->trials).scale, F16, &ok);
    find_level_codes(g, d, q);
    put_float(bytes, d, F16);
    put_planes(bytes + 2, q, 32, 0, 4, 16);
    return ok;
}

static vi encode_iq4_xs(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct groups block = {x, w, 32, 8};
    vi q[256], integers[8], ok = ~(vi){0};
    struct slope slopes[8];
    for (int j = 0; j < 8; j++) slopes[j] = find_level_slope(take_group(block, j), &job->trials);
    vf d = find_signed_step(slopes, 8, 32, &job->steps, &ok), gain = invert(d);
    for (int j = 0; j < 8; j++) {
        integers[j] = to_int(round_slope(slopes[j], gain, 32)) + 32;
        find_level_codes(take_group(block, j), to_float(integers[j] - 32) * d, q + 32 * j);
    }
    put_float(bytes, d, F16);
    put_planes(bytes + 2, integers, 8, 4, 2, 1);
    put_planes(bytes + 4, integers, 8, 0, 4, 1);
    put_planes(bytes + 8, q, 256, 0, 4, 16);
    return ok;
}
