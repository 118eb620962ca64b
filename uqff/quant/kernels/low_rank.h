/* Adds a product of two thin matrices to a matrix. This is the twin of low_rank.py, which gives the
 * order of the sums and the layout of the strips. */

/* So many rows are summed at once, which keeps their sums in registers. */
enum { LOW_RANK_ROWS = 4 };

/* So many bytes of strips serve all rows before the next are read, and so stay in the cache. */
enum { LOW_RANK_PANEL_NBYTES = 1 << 17 };

/* Add the two vectors `sums` to the values from `at` on, of which `count` are left in the row. */
INLINE void add_sums(const struct low_rank *job, enum dtype dtype, size_t at, size_t count,
                     const vf sums[2]) {
    const uint8_t *data = job->data + at * size_of(dtype);
    uint8_t *out = job->out + 4 * at;
    if (count >= 2 * LANES) {
        store_f32(out, load(data, dtype) + sums[0]);
        store_f32(out + sizeof(vf), load(data + LANES * size_of(dtype), dtype) + sums[1]);
        return;
    }
    uint8_t rest[2 * sizeof(vf)] = {0}, done[2 * sizeof(vf)];
    memcpy(rest, data, count * size_of(dtype));
    store_f32(done, load(rest, dtype) + sums[0]);
    store_f32(done + sizeof(vf), load(rest + LANES * size_of(dtype), dtype) + sums[1]);
    memcpy(out, done, 4 * count);
}

/* Do the columns `start` to `stop` of LOW_RANK_ROWS rows, or of as many as there are. */
INLINE void add_to_rows(const struct low_rank *given, enum dtype dtype, size_t top, size_t start,
                        size_t stop) {
    const struct low_rank job = *given; /* The compiler knows that no store changes a copy. */
    size_t row[LOW_RANK_ROWS];          /* Past the last row, that one is done again. */
    UNROLL(4)
    for (int i = 0; i < LOW_RANK_ROWS; i++) row[i] = at_most(top + i, job.height - 1);

    for (size_t column = start; column < stop; column += 2 * LANES) {
        const uint8_t *right = job.strips + 4 * (column / STRIP * STRIP * job.rank + column % STRIP);
        vf sums[LOW_RANK_ROWS][2] = {{ZERO}};
        for (size_t k = 0; k < job.rank; k++, right += 4 * STRIP) {
            vf low = load(right, F32), high = load(right + sizeof(vf), F32);
            UNROLL(4)
            for (int i = 0; i < LOW_RANK_ROWS; i++) {
                vf left = load_one(job.left + 4 * (row[i] * job.rank + k), F32);
                sums[i][0] += left * low;
                sums[i][1] += left * high;
            }
        }
        UNROLL(4)
        for (int i = 0; i < LOW_RANK_ROWS; i++) {
            add_sums(&job, dtype, row[i] * job.width + column, job.width - column, sums[i]);
        }
    }
}

static void add_low_rank(const struct low_rank *job) {
    size_t panel = (LOW_RANK_PANEL_NBYTES / (4 * STRIP) / job->rank + 1) * STRIP;
    for (size_t start = 0; start < job->width; start += panel) {
        size_t stop = at_most(start + panel, job->width);
        for (size_t top = 0; top < job->height; top += LOW_RANK_ROWS) {
            FOR_DTYPE(job->dtype, dtype, add_to_rows(job, dtype, top, start, stop));
        }
    }
}
