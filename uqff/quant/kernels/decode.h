/* The decoders. Here a vector holds neighbouring values of one block, so that the output is written in order. */

#define EACH_VECTOR(i, n) UNROLL(32) for (int i = 0; i < (n); i += LANES)

/* Write the values from `i` on. Decoding is bound by memory, so each cache line asks for a later one. */
INLINE void emit(uint8_t *out, int i, vf values) {
    if (i % 16 == 0) prefetch(out, 4 * i + 2 * AHEAD);
    store_f32(out + 4 * i, values);
}

/* `unpack_planes` of bits.py, for the values from `i` on. `width` is at least LANES. */
INLINE vi plane(const uint8_t *bytes, int bits, int width, int i) {
    int planes = 8 / bits;
    return load_u8(bytes + i / (width * planes) * width + i % width) >> bits * (i / width % planes) & ((1 << bits) - 1);
}

INLINE vi lane_numbers(void) {
    vi numbers = {0};
    EACH_LANE(lane) numbers[lane] = lane;
    return numbers;
}

/* `unpack_stream` of bits.py, for the values from `i` on, as floats. It stays within the 32 values' bytes. */
INLINE vf stream(const uint8_t *bytes, int bits, int i) {
    if (bits == 8) return to_float(load_u8(bytes + i));
    int together = bits <= 4 ? LANES : 4; /* so many codes lie within one word */
    int end = (i + together) * bits, start = end > 32 ? (end + 7) / 8 - 4 : 0;
    vu words = (vu){0} + read_u32(bytes + start), shifts = (vu)((lane_numbers() + i) * bits - 8 * start);
    uint32_t mask = (1u << bits) - 1;
#if defined(AVX2)
    if (together < LANES) { /* the second four codes of 6 bits end 3 bytes later */
        int next = (end + 7) / 8 - 1;
        words = (vu)_mm256_blend_epi32((__m256i)words, _mm256_set1_epi32((int)read_u32(bytes + next)), 0xF0);
        shifts -= (vu)((lane_numbers() >= 4) & 8 * (next - start));
    }
#elif defined(SSE2) /* which cannot shift each lane by its own amount, but can mask and then multiply */
    shifts = (vu)lane_numbers() * bits;
    return to_float((vi)(words >> (i * bits - 8 * start) & ((vu){0} + mask) << shifts)) * (vf)((127 - shifts) << 23);
#endif
    return to_float((vi)(words >> shifts & mask));
}

/* Row n holds the bits of n, each moved to the fifth place. */
#define BITS_1(n) {n << 4 & 16, n << 3 & 16, n << 2 & 16, n << 1 & 16, n & 16, n >> 1 & 16, n >> 2 & 16, n >> 3 & 16}
#define BITS_4(n) BITS_1((n)), BITS_1((n + 1)), BITS_1((n + 2)), BITS_1((n + 3))
#define BITS_16(n) BITS_4(n), BITS_4(n + 4), BITS_4(n + 8), BITS_4(n + 12)
#define BITS_64(n) BITS_16(n), BITS_16(n + 16), BITS_16(n + 32), BITS_16(n + 48)
static const int32_t FIFTH_BITS[256][8] __attribute__((aligned(32))) = {BITS_64(0), BITS_64(64), BITS_64(128),
                                                                        BITS_64(192)};

INLINE void decode_nibbles(const uint8_t *b, int bits, bool offset, uint8_t *out) {
    vf d = load_one(b, F16), m = offset ? load_one(b + 2, F16) : ZERO;
    b += offset ? 4 : 2;
    EACH_VECTOR(i, 32) {
        vi q = plane(b + (bits == 5 ? 4 : 0), 4, 16, i), fifth = {0};
        if (bits == 5) memcpy(&fifth, FIFTH_BITS[b[i / 8]] + i % 8, sizeof fifth);
        q |= fifth;
        emit(out, i, offset ? to_float(q) * d + m : to_float(q - (1 << (bits - 1))) * d);
    }
}

INLINE void decode_bytes(const uint8_t *q, vf d, int n, uint8_t *out) {
    EACH_VECTOR(i, n) emit(out, i, to_float(load_i8(q + i)) * d);
}

/* The scale of each group of a K type, and its offset. */
struct groups {
    float scale[16], min[16];
};

INLINE void put_floats(float *to, vf v) { memcpy(to, &v, sizeof v); }

/* The K types first unpack their codes as bytes, four times as many at once as floats. */
typedef uint8_t vb __attribute__((vector_size(sizeof(vf))));

#define EACH_BYTE_VECTOR(i) UNROLL(16) for (int i = 0; i < 256; i += (int)sizeof(vb))

/* As `plane`, with each field moved to bit `to` of its byte. */
INLINE vb byte_plane(const uint8_t *bytes, int bits, int width, int i, int to) {
    int planes = 8 / bits, from = bits * (i / width % planes);
    vu words;
    memcpy(&words, bytes + i / (width * planes) * width + i % width, sizeof words);
    return (vb)((from > to ? words >> (from - to) : words << (to - from)) & (((1u << bits) - 1) << to) * 0x01010101);
}

INLINE void put_codes(uint8_t *q, vb codes) { memcpy(q, &codes, sizeof codes); }

INLINE void decode_groups(const uint8_t *q, const struct groups *g, int n, bool offset, uint8_t *out) {
    const int groups = 256 / n;
    UNROLL(2) for (int j = 0; j < groups; j++) {
        uint8_t *values = out + 4 * n * j;
        vf scale = splat(g->scale[j]), min = splat(offset ? g->min[j] : 0);
        EACH_VECTOR(i, n) {
            const uint8_t *codes = q + n * j + i;
            emit(values, i, offset ? to_float(load_u8(codes)) * scale - min : to_float(load_i8(codes)) * scale);
        }
    }
}

INLINE void decode_q2k(const uint8_t *b, uint8_t *out) {
    struct groups g;
    EACH_VECTOR(j, 16) {
        put_floats(g.scale + j, load_one(b + 80, F16) * to_float(plane(b, 4, 16, j)));
        put_floats(g.min + j, load_one(b + 82, F16) * to_float(plane(b, 4, 16, 16 + j)));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) put_codes(q + i, byte_plane(b + 16, 2, 32, i, 0));
    decode_groups(q, &g, 16, true, out);
}

INLINE void decode_q3k(const uint8_t *b, uint8_t *out) {
    uint8_t scales[16];
    for (int j = 0; j < 16; j += 4) {
        uint32_t low = read_u32(b + 96 + j % 8) >> j / 8 * 4 & 0x0F0F0F0F;
        uint32_t high = read_u32(b + 104) >> j / 2 & 0x03030303;
        write_u32(scales + j, low | high << 4);
    }
    struct groups g;
    EACH_VECTOR(j, 16) put_floats(g.scale + j, load_one(b + 108, F16) * to_float(load_u8(scales + j) - 32));
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) put_codes(q + i, (byte_plane(b + 32, 2, 32, i, 0) | byte_plane(b, 1, 32, i, 2)) - 4);
    decode_groups(q, &g, 16, false, out);
}

INLINE void decode_q4k_q5k(const uint8_t *b, int bits, uint8_t *out) {
    uint8_t both[16];
    for (int j = 0; j < 2; j++) {
        uint32_t early = read_u32(b + 4 + 4 * j), late = read_u32(b + 12) >> 4 * j & 0x0F0F0F0F;
        write_u32(both + 8 * j, early & 0x3F3F3F3F);
        write_u32(both + 8 * j + 4, late | (early >> 2 & 0x30303030));
    }
    struct groups g;
    EACH_VECTOR(j, 8) {
        put_floats(g.scale + j, load_one(b, F16) * to_float(load_u8(both + j)));
        put_floats(g.min + j, load_one(b + 2, F16) * to_float(load_u8(both + 8 + j)));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) {
        vb low = byte_plane(b + (bits == 5 ? 48 : 16), 4, 32, i, 0);
        put_codes(q + i, bits == 5 ? low | byte_plane(b + 16, 1, 32, i, 4) : low);
    }
    decode_groups(q, &g, 32, true, out);
}

INLINE void decode_q6k(const uint8_t *b, uint8_t *out) {
    struct groups g;
    EACH_VECTOR(j, 16) put_floats(g.scale + j, load_one(b + 208, F16) * to_float(load_i8(b + 192 + j)));
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) put_codes(q + i, (byte_plane(b, 4, 64, i, 0) | byte_plane(b + 128, 2, 32, i, 4)) - 32);
    decode_groups(q, &g, 16, false, out);
}

INLINE void decode_mxfp4(const uint8_t *b, uint8_t exponent, uint8_t *out) {
    vf scale = (vf)((vu){0} + ((uint32_t)exponent << 23));
    EACH_VECTOR(i, 32) {
#if defined(AVX2)
        vu q = ((vu){0} + read_u32(b + i / 2)) >> (vu)lane_numbers() * 4;
        vf size = _mm256_permutevar8x32_ps((vf){0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)q);
        vf v = (vf)((vu)size | q >> 3 << 31);
#else
        static const float VALUES[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        vf v = ZERO;
        EACH_LANE(lane) v[lane] = VALUES[b[(i + lane) / 2] >> lane % 2 * 4 & 15];
#endif
        emit(out, i, v * scale);
    }
}

INLINE void decode_afq(const struct blocks *in, size_t block, int bits, uint8_t *out) {
    const uint8_t *b = in->part[0] + block * in->step[0];
    vf scale = load_one(in->part[1] + block * in->step[1], in->scale_dtype);
    vf bias = load_one(in->part[2] + block * in->step[2], in->scale_dtype);
    for (int start = 0; start < in->n; start += 32, b += 4 * bits, out += 128) {
        EACH_VECTOR(i, 32) emit(out, i, stream(b, bits, i) * scale + bias);
    }
}

#define EACH_BLOCK(...)                                                                 \
    for (size_t block = first; block < first + count; block++, out += 4 * in.n) {       \
        const uint8_t *b = in.part[0] + block * in.step[0];                             \
        for (size_t line = 0; line < in.step[0]; line += 64) prefetch(b, AHEAD + line); \
        __VA_ARGS__;                                                                    \
    }                                                                                   \
    break

/* `in` comes by value, so that the compiler need not fear that the stores change it. */
OUTLINE void decode_f32(const struct blocks in, size_t first, size_t count, uint8_t *restrict out) {
    switch (in.kernel) {
    case Q4_0: EACH_BLOCK(decode_nibbles(b, 4, false, out));
    case Q4_1: EACH_BLOCK(decode_nibbles(b, 4, true, out));
    case Q5_0: EACH_BLOCK(decode_nibbles(b, 5, false, out));
    case Q5_1: EACH_BLOCK(decode_nibbles(b, 5, true, out));
    case Q8_0: EACH_BLOCK(decode_bytes(b + 2, load_one(b, F16), 32, out));
    case Q8_1: EACH_BLOCK(decode_bytes(b + 4, load_one(b, F16), 32, out));
    case Q8K: EACH_BLOCK(decode_bytes(b + 4, load_one(b, F32), 256, out));
    case F8Q8: EACH_BLOCK(decode_bytes(b + 1, load_one(b, E4M3) / 416, 32, out));
    case Q2K: EACH_BLOCK(decode_q2k(b, out));
    case Q3K: EACH_BLOCK(decode_q3k(b, out));
    case Q4K: EACH_BLOCK(decode_q4k_q5k(b, 4, out));
    case Q5K: EACH_BLOCK(decode_q4k_q5k(b, 5, out));
    case Q6K: EACH_BLOCK(decode_q6k(b, out));
    case MXFP4: EACH_BLOCK(decode_mxfp4(b, in.part[1][block], out));
    case AFQ:
        switch (in.bits) {
        case 2: EACH_BLOCK(decode_afq(&in, block, 2, out));
        case 3: EACH_BLOCK(decode_afq(&in, block, 3, out));
        case 4: EACH_BLOCK(decode_afq(&in, block, 4, out));
        case 6: EACH_BLOCK(decode_afq(&in, block, 6, out));
        default: EACH_BLOCK(decode_afq(&in, block, 8, out));
        }
        break;
    default: break;
    }
}

static void decode(const struct blocks *in, uint8_t *out, enum dtype dtype) {
    if (dtype == F32) {
        decode_f32(*in, 0, in->count, out);
        return;
    }
    uint8_t piece[4 * PIECE];
    for (size_t first = 0; first < in->count; first += PIECE / in->n) {
        size_t count = at_most(in->count - first, PIECE / in->n);
        decode_f32(*in, first, count, piece);
        cast(piece, F32, out + first * in->n * size_of(dtype), dtype, count * in->n);
    }
}

static void decode_hqq(const struct hqq_row *in, uint8_t *out, enum dtype dtype) {
    const struct hqq_row row = *in;
    size_t whole = row.count / LANES * LANES, rest = row.count - whole, word_nbytes = hqq_word_nbytes(row.bits);
    FOR_DTYPE(dtype, to, for (size_t i = 0; i < whole; i += LANES) {
        vu words = word_nbytes == 4 ? load_u32(row.words + 4 * i) : (vu)load_u8(row.words + i);
        vf q = to_float((vi)(words >> row.shift & ((1u << row.bits) - 1)));
        store(out + i * size_of(to), (q - load(row.zeros + 4 * i, F32)) * load(row.scales + 4 * i, F32), to);
    })
    if (rest) {
        uint8_t words[sizeof(vf)] = {0}, scales[sizeof(vf)] = {0}, zeros[sizeof(vf)] = {0}, done[sizeof(vf)];
        memcpy(words, row.words + whole * word_nbytes, rest * word_nbytes);
        memcpy(scales, row.scales + whole * 4, rest * 4);
        memcpy(zeros, row.zeros + whole * 4, rest * 4);
        decode_hqq(&(struct hqq_row){row.bits, row.shift, LANES, words, scales, zeros}, done, dtype);
        memcpy(out + whole * size_of(dtype), done, rest * size_of(dtype));
    }
}
