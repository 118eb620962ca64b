/* The twins of the encoders in afq.py, f8q8.py, mxfp4.py and hqq.py, and the loop that feeds tiles
 * to every encoder. */

static vi encode_afq(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, job->out.n};
    int bits = job->out.bits, held = 0;
    vi q[MAX_BLOCK], stream = {0}, ok = ~(vi){0};
    vf scale, bias;
    find_scale_and_offset(g, (1 << bits) - 1, &job->trials, job->out.scale_dtype, q, &scale, &bias,
                          &ok);
    for (int i = 0; i < g.n; i++) {
        stream |= q[i] << held;
        held += bits;
        if (held >= 8) {
            *bytes++ = stream;
            stream >>= 8;
            held -= 8;
        }
    }
    put_float(bytes, scale, job->out.scale_dtype);
    put_float(bytes + job->out.step[1], bias, job->out.scale_dtype);
    return ok;
}

static vi encode_f8q8(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, 32};
    vf peak = find_peak(g), unit = splat(1.0f / 416);
    vf scale = find_factor(g, -127, 127, peak, unit, E4M3, &job->trials);
    put_float(bytes, scale, E4M3);
    find_codes(g, ZERO, scale * unit, -127, 127, 0, bytes + 1);
    return peak <= 137;
}

/* Round to the nearest of MXFP4's eight magnitudes, with ties to even. */
INLINE vf round_fp4(vf size) {
    size = lesser(size, splat(6));
    vf large = (vf)(((vi)greater(size, splat(1)) & 0x7F800000) + (22 << 23));
    return size + large - large;
}

static vi encode_mxfp4(const struct job *job, const vf *x, const vf *w, vi *bytes) {
    const struct group g = {x, w, 32};
    vf peak = find_peak(g), size[32], best = splat(1), best_cost = splat(INF);
    vi exponent = to_int(clamp(to_float(((vi)peak >> 23) - 2), splat(2), splat(252))), q[32];
    for (int i = 0; i < 32; i++) size[i] = absolute(g.x[i]) * (vf)((254 - exponent) << 23);
    for (int trial = 0; trial < job->trials.count; trial++) {
        float factor = job->trials.at[trial][0], gain = 1 / factor;
        vf cost = ZERO;
        WEIGHTED_OR_NOT(
            g, UNROLL(4) for (int i = 0; i < 32; i++) {
                vf error = round_fp4(size[i] * gain) * factor - size[i];
                cost += WEIGH(g, i, error * error);
            });
        best = pick(cost < best_cost, splat(factor), best);
        best_cost = lesser(cost, best_cost);
    }
    vf gain = 1 / best;
    for (int i = 0; i < 32; i++) {
        vf v = round_fp4(size[i] * gain);
        q[i] = pick_bits(v < 1, to_int(v + v), ((vi)v >> 22) - 252) | ((g.x[i] < 0) & 8);
    }
    put_planes(bytes, q, 32, 0, 4, 1);
    bytes[16] = exponent + ((vi)best >> 23) - 127;
    return peak < 7 * 0x1p125f;
}

/* The blocks of HQQ are columns, so its tiles need no transposing. */
static bool encode_hqq(const struct job *job) {
    const struct blocks *out = &job->out;
    const enum dtype scale_dtype = out->scale_dtype;
    const size_t size = size_of(job->dtype), word_nbytes = hqq_word_nbytes(out->bits),
                 step = out->step[1];
    const int word_rows = hqq_lanes(out->bits, out->n), slabs = hqq_slabs(out->bits);
    const float top = (1 << out->bits) - 1;
    vf x[MAX_BLOCK];
    struct group g = {x, NULL, out->n};
    for (size_t first = 0; first < out->count; first += LANES) {
        size_t count = at_most(out->count - first, LANES);
        uint8_t buffer[sizeof(vf)] = {0};
        vi ok = ~(vi){0};
        for (int row = 0; row < g.n; row++) {
            const uint8_t *values = job->data + (row * out->count + first) * size;
            if (count < LANES) values = memcpy(buffer, values, count * size);
            x[row] = require_finite(load(values, job->dtype), &ok);
        }
        if (!all(ok)) return false;
        struct line line = find_line(g, top, find_least(g), &job->trials, &ok);
        vf smallest = absolute(line.mean) / (scale_dtype == F32 ? 32768 : top);
        vf scale = round_step(greater(line.scale, smallest) + 0.0f, scale_dtype, &ok);
        vf gain = invert(scale);
        vf zero = pick(gain > 0, line.mean_code - line.mean * gain, ZERO);
        zero = round_scale(zero + 0.0f, scale_dtype, &ok);
        require_finite(greater(absolute(zero), absolute(top - zero)) * scale, &ok);
        if (!all(ok)) return false;
        for (int word_row = 0; word_row < word_rows; word_row++) {
            vu word = {0};
            for (int row = word_row, slab = slabs - 1; row < g.n; row += word_rows, slab--) {
                word |= (vu)to_int(clamp_and_round(x[row] * gain + zero, ZERO, splat(top)))
                        << out->bits * slab;
            }
            uint8_t *words = out->part[0] + (word_row * out->count + first) * word_nbytes;
            if (word_nbytes == 1) store_u8(count < LANES ? buffer : words, word);
            else store_u32(count < LANES ? buffer : words, word);
            if (count < LANES) memcpy(words, buffer, count * word_nbytes);
        }
        for (int part = 1; part < 3; part++) {
            store(buffer, part == 1 ? scale : zero, scale_dtype);
            memcpy(out->part[part] + first * step, buffer, count * step);
        }
    }
    return true;
}

static encoder *const ENCODERS[KERNELS] = {
    [Q4_0] = encode_q4_0,    [Q5_0] = encode_q5_0,     [Q4_1] = encode_q4_1,
    [Q5_1] = encode_q5_1,    [Q8_0] = encode_q8,       [Q8_1] = encode_q8,
    [Q8K] = encode_q8k,      [Q2K] = encode_k_offset,  [Q4K] = encode_k_offset,
    [Q5K] = encode_k_offset, [Q3K] = encode_k_centred, [Q6K] = encode_k_centred,
    [AFQ] = encode_afq,      [MXFP4] = encode_mxfp4,   [F8Q8] = encode_f8q8,
    [IQ4_NL] = encode_iq4_nl, [IQ4_XS] = encode_iq4_xs,
};

/* Load the importance of the tile that starts at the block `first`, and turn it into weights as
 * `_make_weights` of blockwise.py does. Return false if it is unfit, or if a block has none. */
OUTLINE bool load_weights(const struct job *job, size_t first, vf *w) {
    const int n = job->out.n, group_size = job->out.group_size;
    const struct group block = {w, NULL, n};
    const vf least = splat(0x1p-14f);
    const uint8_t *rows[LANES];
    EACH_LANE(lane) rows[lane] = job->importance + (first + lane) % job->period * n * 4;
    if (!all(load_tile(rows, F32, n, LANES * n * 4, w))) return false;
    vf block_most = find_most(block);
    if (!all((find_least(block) >= 0) & (block_most > 0))) return false;
    for (vf *group = w; group < w + n; group += group_size) {
        vf most = find_most((struct group){group, NULL, group_size});
        vf share = greater(most / block_most, least);
        for (int i = 0; i < group_size; i++) group[i] = greater(group[i] / most, least) * share;
    }
    return true;
}

/* Encode the tile that starts at the block `first`. The next will start `stride` blocks later. */
static bool encode_tile(const struct job *job, size_t first, size_t stride, const vf *w,
                        vi *bytes) {
    const struct blocks *out = &job->out;
    const size_t nbytes = out->n * size_of(job->dtype), count = at_most(out->count - first, LANES);
    const uint8_t *rows[LANES];
    vf x[MAX_BLOCK];
    /* Spare lanes repeat the last block, and what comes of them is ignored. */
    EACH_LANE(lane) rows[lane] = job->data + at_most(first + lane, out->count - 1) * nbytes;
    size_t ahead = stride * nbytes + (stride == LANES ? AHEAD : 0);
    if (!all(load_tile(rows, job->dtype, out->n, ahead, x))) return false;
    vi ok = ENCODERS[out->kernel](job, x, w, bytes);
    for (size_t lane = count; lane < LANES; lane++) ok[lane] = -1;
    if (!all(ok)) return false;
    for (int part = 0; part < MAX_PARTS && out->step[part]; bytes += out->step[part++]) {
        store_tile(bytes, out->step[part], (int)count, out->part[part] + first * out->step[part]);
    }
    return true;
}

/* Encode all the blocks of a job. Tiles that lie `stride` blocks apart have the same weights, so
 * they are taken one after another, and their weights are made only once. */
static bool encode(const struct job *job) {
    if (job->out.kernel == HQQ) return encode_hqq(job);
    size_t stride = job->period ? job->period : LANES;
    while (stride % LANES) stride *= 2;
    vf w[MAX_BLOCK];
    vi bytes[TILE_NBYTES] = {{0}};
    for (size_t start = 0; start < at_most(job->out.count, stride); start += LANES) {
        if (job->period && !load_weights(job, start, w)) return false;
        for (size_t first = start; first < job->out.count; first += stride) {
            if (!encode_tile(job, first, stride, job->period ? w : NULL, bytes)) return false;
        }
    }
    return true;
}
