/* Moving blocks into and out of tiles.
 *
 * A tile is LANES blocks, transposed so that each block has a lane. An encoder then reads like
 * scalar code for one block: vector i of its input is value i of the block, and the low bits of
 * vector i of its output are byte i of the block. The bytes of all parts follow one another. */

/* An encoder returns a mask of the lanes whose scales could be stored. */
typedef vi encoder(const struct job *, const vf *x, const vf *w, vi *bytes);

/* Load one block into each lane, and return a mask of the lanes whose values are all finite. `n`
 * must be a multiple of 2 * LANES. Meanwhile, prefetch the tile that starts `ahead` bytes later. */
OUTLINE vi load_tile(const uint8_t *const rows[LANES], enum dtype dtype, size_t n, size_t ahead,
                     vf *x) {
    vi probe = {0}; /* x - x is 0 for a finite x, and NaN for any other. */
    FOR_DTYPE(dtype, from, {
        /* BF16 is transposed in pairs, which halves the work. */
        const size_t packed = from == BF16 ? 2 : 1, size = size_of(from);
        for (size_t i = 0; i < n; i += packed * LANES) {
            vf square[LANES];
            for (size_t line = 0; line < packed * LANES * LANES * size; line += 64) {
                prefetch(rows[0], ahead + LANES * i * size + line);
            }
            EACH_LANE(lane) square[lane] = load(rows[lane] + i * size, packed == 2 ? F32 : from);
            transpose(square);
            EACH_LANE(lane) EACH(half, (int)packed) {
                vu bits = (vu)square[lane];
                vf value = (vf)(packed == 1 ? bits : half ? bits & 0xFFFF0000 : bits << 16);
                *x++ = value;
                probe |= (vi)(value - value);
            }
        }
    });
    return probe == 0;
}

/* This is room for the bytes of a block, rounded up to the squares of words that `store_tile`
 * transposes. */
enum { TILE_NBYTES = (MAX_BLOCK_NBYTES + 31) / 32 * 32 };

/* Write `nbytes` bytes of each of the first `count` lanes to `out`, one lane after another. */
OUTLINE void store_tile(const vi *bytes, size_t nbytes, int count, uint8_t *out) {
    uint8_t rows[LANES * TILE_NBYTES + sizeof(vf)];
    /* The loop runs backwards, so that the excess of a block's last square lands where the bytes of
     * the next block are still to be written. */
    for (int at = (int)((nbytes - 1) / sizeof(vf) * sizeof(vf)); at >= 0; at -= (int)sizeof(vf)) {
        vf square[LANES];
        EACH_LANE(word) {
            const vu *b = (const vu *)bytes + at + 4 * word;
            bool used = (size_t)(at + 4 * word) < nbytes;
            square[word] =
                used ? (vf)((b[0] & 255) | (b[1] & 255) << 8 | (b[2] & 255) << 16 | b[3] << 24)
                     : ZERO;
        }
        transpose(square);
        EACH_LANE(lane) store_f32(rows + lane * nbytes + at, square[lane]);
    }
    memcpy(out, rows, count * nbytes);
}

INLINE void put_word(vi *bytes, vu word, size_t nbytes) {
    for (size_t i = 0; i < nbytes; i++) bytes[i] = (vi)(word >> 8 * i);
}

INLINE void put_float(vi *bytes, vf value, enum dtype dtype) {
    put_word(bytes, narrow(value, dtype), size_of(dtype));
}

/* Pack the `bits` bits of each code that start at bit `shift`, as `pack_planes` of bits.py does. */
INLINE void put_planes(vi *bytes, const vi *q, int n, int shift, int bits, int width) {
    int planes = 8 / bits;
    for (int run = 0; run < n / planes / width; run++) {
        UNROLL(16)
        for (int i = 0; i < width; i++) {
            vi byte = {0};
            UNROLL(8)
            for (int plane = 0; plane < planes; plane++) {
                byte |= (q[(run * planes + plane) * width + i] >> shift & ((1 << bits) - 1))
                        << plane * bits;
            }
            bytes[run * width + i] = byte;
        }
    }
}
