/* The decoders. Unlike in the encoders, a vector here holds neighbouring values of one block, so
 * that the output is written in order.
 *
 * The byte offsets within a GGML block follow the fields in the table of ggml.py. */

#define EACH_VECTOR(i, n) \
    UNROLL(32)            \
    for (int i = 0; i < (n); i += LANES)

/* Write the values from `i` on. Decoding is limited by the speed of memory, so each cache line
 * prefetches a later one. */
INLINE void emit(uint8_t *out, int i, vf values) {
    if (i % 16 == 0) prefetch(out, 4 * i + 2 * AHEAD);
    store_f32(out + 4 * i, values);
}

/* Unpack the codes from `i` on, as `unpack_planes` of bits.py does. The width of a run must be at
 * least LANES. */
INLINE vi unpack_plane(const uint8_t *bytes, int bits, int width, int i) {
    int planes = 8 / bits;
    vi run = load_u8(bytes + i / (width * planes) * width + i % width);
    return run >> bits * (i / width % planes) & ((1 << bits) - 1);
}

INLINE vi lane_numbers(void) {
    vi numbers = {0};
    EACH_LANE(lane) numbers[lane] = lane;
    return numbers;
}

/* Unpack the codes from `i` on as floats, as `unpack_stream` of bits.py does. This never reads
 * beyond the bytes of 32 codes. */
INLINE vf unpack_stream(const uint8_t *bytes, int bits, int i) {
    if (bits == 8) return to_float(load_u8(bytes + i));
    int together = bits <= 4 ? LANES : 4; /* This many codes lie within one word. */
    int end = (i + together) * bits, start = end > 32 ? (end + 7) / 8 - 4 : 0;
    vu words = (vu){0} + read_u32(bytes + start);
    vu shifts = (vu)((lane_numbers() + i) * bits - 8 * start);
    uint32_t mask = (1u << bits) - 1;
#if defined(AVX2)
    if (together < LANES) { /* The second four codes of 6 bits end 3 bytes later. */
        int next = (end + 7) / 8 - 1;
        words = (vu)_mm256_blend_epi32((__m256i)words,
                                       _mm256_set1_epi32((int)read_u32(bytes + next)), 0xF0);
        shifts -= (vu)((lane_numbers() >= 4) & 8 * (next - start));
    }
#elif defined(SSE2)
    /* SSE2 cannot shift each lane by its own amount, but it can mask and then multiply. */
    shifts = (vu)lane_numbers() * bits;
    return to_float((vi)(words >> (i * bits - 8 * start) & ((vu){0} + mask) << shifts)) *
           (vf)((127 - shifts) << 23);
#endif
    return to_float((vi)(words >> shifts & mask));
}

/* Row n of this table holds the eight bits of n, each moved to the fifth place. */
#define BITS_1(n)                                        \
    {n << 4 & 16, n << 3 & 16, n << 2 & 16, n << 1 & 16, \
     n & 16,      n >> 1 & 16, n >> 2 & 16, n >> 3 & 16}
#define BITS_4(n) BITS_1((n)), BITS_1((n + 1)), BITS_1((n + 2)), BITS_1((n + 3))
#define BITS_16(n) BITS_4(n), BITS_4(n + 4), BITS_4(n + 8), BITS_4(n + 12)
#define BITS_64(n) BITS_16(n), BITS_16(n + 16), BITS_16(n + 32), BITS_16(n + 48)
static const int32_t FIFTH_BITS[256][8]
    __attribute__((aligned(32))) = {BITS_64(0), BITS_64(64), BITS_64(128), BITS_64(192)};

/* Decode a block of Q4_0 or Q5_0, or with `offset` one of Q4_1 or Q5_1. */
INLINE void decode_nibbles(const uint8_t *packed, int bits, bool offset, uint8_t *out) {
    vf d = load_one(packed, F16), m = offset ? load_one(packed + 2, F16) : ZERO;
    packed += offset ? 4 : 2;
    EACH_VECTOR(i, 32) {
        vi q = unpack_plane(packed + (bits == 5 ? 4 : 0), 4, 16, i), fifth = {0};
        if (bits == 5) memcpy(&fifth, FIFTH_BITS[packed[i / 8]] + i % 8, sizeof fifth);
        q |= fifth;
        emit(out, i, offset ? to_float(q) * d + m : to_float(q - (1 << (bits - 1))) * d);
    }
}

/* Decode `n` signed bytes that share the scale `d`. */
INLINE void decode_bytes(const uint8_t *q, vf d, int n, uint8_t *out) {
    EACH_VECTOR(i, n) emit(out, i, to_float(load_i8(q + i)) * d);
}

/* The scale and the offset of each group in a block of a K type. */
struct group_scales {
    float scale[16], min[16];
};

INLINE void put_floats(float *to, vf v) { memcpy(to, &v, sizeof v); }

/* The K types first unpack their codes as bytes, of which a vector holds four times as many as it
 * holds floats. */
typedef uint8_t vb __attribute__((vector_size(sizeof(vf))));

#define EACH_BYTE_VECTOR(i) \
    UNROLL(16)              \
    for (int i = 0; i < 256; i += (int)sizeof(vb))

/* Do as `unpack_plane` does, but give bytes, with each field moved to bit `to`. */
INLINE vb unpack_bytes(const uint8_t *bytes, int bits, int width, int i, int to) {
    int planes = 8 / bits, from = bits * (i / width % planes);
    vu words;
    memcpy(&words, bytes + i / (width * planes) * width + i % width, sizeof words);
    vu moved = from > to ? words >> (from - to) : words << (to - from);
    return (vb)(moved & (((1u << bits) - 1) << to) * 0x01010101);
}

INLINE void put_codes(uint8_t *q, vb codes) { memcpy(q, &codes, sizeof codes); }

/* Decode the 256 unpacked codes of a K type, in groups of `n`. */
INLINE void decode_groups(const uint8_t *q, const struct group_scales *groups, int n, bool offset,
                          uint8_t *out) {
    const int group_count = 256 / n;
    UNROLL(2)
    for (int j = 0; j < group_count; j++) {
        uint8_t *values = out + 4 * n * j;
        vf scale = splat(groups->scale[j]), min = splat(offset ? groups->min[j] : 0);
        EACH_VECTOR(i, n) {
            const uint8_t *codes = q + n * j + i;
            emit(values, i,
                 offset ? to_float(load_u8(codes)) * scale - min
                        : to_float(load_i8(codes)) * scale);
        }
    }
}

INLINE void decode_q2k(const uint8_t *packed, uint8_t *out) {
    struct group_scales groups;
    EACH_VECTOR(j, 16) {
        vf d = load_one(packed + 80, F16);
        put_floats(groups.scale + j, d * to_float(unpack_plane(packed, 4, 16, j)));
        vf dmin = load_one(packed + 82, F16);
        put_floats(groups.min + j, dmin * to_float(unpack_plane(packed, 4, 16, 16 + j)));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) put_codes(q + i, unpack_bytes(packed + 16, 2, 32, i, 0));
    decode_groups(q, &groups, 16, true, out);
}

INLINE void decode_q3k(const uint8_t *packed, uint8_t *out) {
    uint8_t scales[16];
    for (int j = 0; j < 16; j += 4) {
        uint32_t low = read_u32(packed + 96 + j % 8) >> j / 8 * 4 & 0x0F0F0F0F;
        uint32_t high = read_u32(packed + 104) >> j / 2 & 0x03030303;
        write_u32(scales + j, low | high << 4);
    }
    struct group_scales groups;
    EACH_VECTOR(j, 16) {
        vf d = load_one(packed + 108, F16);
        put_floats(groups.scale + j, d * to_float(load_u8(scales + j) - 32));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) {
        vb low = unpack_bytes(packed + 32, 2, 32, i, 0);
        vb high = unpack_bytes(packed, 1, 32, i, 2);
        put_codes(q + i, (low | high) - 4);
    }
    decode_groups(q, &groups, 16, false, out);
}

INLINE void decode_q4k_q5k(const uint8_t *packed, int bits, uint8_t *out) {
    uint8_t both[16];
    for (int j = 0; j < 2; j++) {
        uint32_t early = read_u32(packed + 4 + 4 * j);
        uint32_t late = read_u32(packed + 12) >> 4 * j & 0x0F0F0F0F;
        write_u32(both + 8 * j, early & 0x3F3F3F3F);
        write_u32(both + 8 * j + 4, late | (early >> 2 & 0x30303030));
    }
    struct group_scales groups;
    EACH_VECTOR(j, 8) {
        put_floats(groups.scale + j, load_one(packed, F16) * to_float(load_u8(both + j)));
        put_floats(groups.min + j, load_one(packed + 2, F16) * to_float(load_u8(both + 8 + j)));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) {
        vb low = unpack_bytes(packed + (bits == 5 ? 48 : 16), 4, 32, i, 0);
        put_codes(q + i, bits == 5 ? low | unpack_bytes(packed + 16, 1, 32, i, 4) : low);
    }
    decode_groups(q, &groups, 32, true, out);
}

INLINE void decode_q6k(const uint8_t *packed, uint8_t *out) {
    struct group_scales groups;
    EACH_VECTOR(j, 16) {
        vf d = load_one(packed + 208, F16);
        put_floats(groups.scale + j, d * to_float(load_i8(packed + 192 + j)));
    }
    uint8_t q[256];
    EACH_BYTE_VECTOR(i) {
        vb low = unpack_bytes(packed, 4, 64, i, 0);
        vb high = unpack_bytes(packed + 128, 2, 32, i, 4);
        put_codes(q + i, (low | high) - 32);
    }
    decode_groups(q, &groups, 16, false, out);
}

/* Decode a group of 32 values of IQ4_NL or IQ4_XS. */
INLINE void decode_levels(const uint8_t *codes, vf scale, uint8_t *out) {
    EACH_VECTOR(i, 32) {
        vi q = unpack_plane(codes, 4, 16, i);
        emit(out, i, get_level(q >> 1, -(q & 1)) * scale);
    }
}

INLINE void decode_iq4_xs(const uint8_t *packed, uint8_t *out) {
    vf d = load_one(packed, F16);
    uint32_t high = read_u16(packed + 2), low = read_u32(packed + 4);
    UNROLL(8)
    for (int j = 0; j < 8; j++) {
        int integer = (int)((low >> 4 * j & 15) | (high >> 2 * j & 3) << 4) - 32;
        decode_levels(packed + 8 + 16 * j, d * (float)integer, out + 4 * 32 * j);
    }
}

INLINE void decode_mxfp4(const uint8_t *packed, uint8_t exponent, uint8_t *out) {
    vf scale = (vf)((vu){0} + ((uint32_t)exponent << 23));
    EACH_VECTOR(i, 32) {
#if defined(AVX2)
        vu q = ((vu){0} + read_u32(packed + i / 2)) >> (vu)lane_numbers() * 4;
        vf size = _mm256_permutevar8x32_ps((vf){0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)q);
        vf v = (vf)((vu)size | q >> 3 << 31);
#else
        static const float VALUES[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                         -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
        vf v = ZERO;
        EACH_LANE(lane) v[lane] = VALUES[packed[(i + lane) / 2] >> lane % 2 * 4 & 15];
#endif
        emit(out, i, v * scale);
    }
}

INLINE void decode_afq(const struct blocks *in, size_t block, int bits, uint8_t *out) {
    const uint8_t *packed = in->part[0] + block * in->step[0];
    vf scale = load_one(in->part[1] + block * in->step[1], in->scale_dtype);
    vf bias = load_one(in->part[2] + block * in->step[2], in->scale_dtype);
    for (int start = 0; start < in->n; start += 32, packed += 4 * bits, out += 128) {
        EACH_VECTOR(i, 32) emit(out, i, unpack_stream(packed, bits, i) * scale + bias);
    }
}

/* Run the statement for each block, with `packed` pointing at its bytes, and then leave the
 * enclosing switch. */
#define EACH_BLOCK(...)                                                                      \
    for (size_t block = first; block < first + count; block++, out += 4 * in.n) {            \
        const uint8_t *packed = in.part[0] + block * in.step[0];                             \
        for (size_t line = 0; line < in.step[0]; line += 64) prefetch(packed, AHEAD + line); \
        __VA_ARGS__;                                                                         \
    }                                                                                        \
    break

/* Decode `count` blocks to float32. `in` is passed by value, so that the compiler knows that the
 * stores cannot change it. */
OUTLINE void decode_f32(const struct blocks in, size_t first, size_t count, uint8_t *restrict out) {
    switch (in.kernel) {
    case Q4_0: EACH_BLOCK(decode_nibbles(packed, 4, false, out));
    case Q4_1: EACH_BLOCK(decode_nibbles(packed, 4, true, out));
    case Q5_0: EACH_BLOCK(decode_nibbles(packed, 5, false, out));
    case Q5_1: EACH_BLOCK(decode_nibbles(packed, 5, true, out));
    case Q8_0: EACH_BLOCK(decode_bytes(packed + 2, load_one(packed, F16), 32, out));
    case Q8_1: EACH_BLOCK(decode_bytes(packed + 4, load_one(packed, F16), 32, out));
    case Q8K: EACH_BLOCK(decode_bytes(packed + 4, load_one(packed, F32), 256, out));
    case F8Q8: EACH_BLOCK(decode_bytes(packed + 1, load_one(packed, E4M3) / 416, 32, out));
    case Q2K: EACH_BLOCK(decode_q2k(packed, out));
    case Q3K: EACH_BLOCK(decode_q3k(packed, out));
    case Q4K: EACH_BLOCK(decode_q4k_q5k(packed, 4, out));
    case Q5K: EACH_BLOCK(decode_q4k_q5k(packed, 5, out));
    case Q6K: EACH_BLOCK(decode_q6k(packed, out));
    case IQ4_NL: EACH_BLOCK(decode_levels(packed + 2, load_one(packed, F16), out));
    case IQ4_XS: EACH_BLOCK(decode_iq4_xs(packed, out));
    case MXFP4: EACH_BLOCK(decode_mxfp4(packed, in.part[1][block], out));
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

/* Decode all the blocks. Any dtype but F32 passes through a small buffer of floats. */
static void decode(const struct blocks *in, uint8_t *out, enum dtype dtype) {
    if (dtype == F32) {
        decode_f32(*in, 0, in->count, out);
        return;
    }
    uint8_t chunk[4 * CHUNK];
    for (size_t first = 0; first < in->count; first += CHUNK / in->n) {
        size_t count = at_most(in->count - first, CHUNK / in->n);
        decode_f32(*in, first, count, chunk);
        cast(chunk, F32, out + first * in->n * size_of(dtype), dtype, count * in->n);
    }
}

/* Decode one row of HQQ. Values that do not fill a last vector go through a padded copy. */
static void decode_hqq(const struct hqq_row *in, uint8_t *out, enum dtype dtype) {
    const struct hqq_row row = *in;
    size_t whole = row.count / LANES * LANES, rest = row.count - whole;
    size_t word_nbytes = hqq_word_nbytes(row.bits);
    FOR_DTYPE(
        dtype, to, for (size_t i = 0; i < whole; i += LANES) {
            vu words = word_nbytes == 4 ? load_u32(row.words + 4 * i) : (vu)load_u8(row.words + i);
            vf q = to_float((vi)(words >> row.shift & ((1u << row.bits) - 1)));
            vf centred = q - load(row.zeros + 4 * i, F32);
            store(out + i * size_of(to), centred * load(row.scales + 4 * i, F32), to);
        });
    if (rest) {
        uint8_t words[sizeof(vf)] = {0}, scales[sizeof(vf)] = {0}, zeros[sizeof(vf)] = {0};
        uint8_t done[sizeof(vf)];
        memcpy(words, row.words + whole * word_nbytes, rest * word_nbytes);
        memcpy(scales, row.scales + whole * 4, rest * 4);
        memcpy(zeros, row.zeros + whole * 4, rest * 4);
        const struct hqq_row padded = {row.bits, row.shift, LANES, words, scales, zeros};
        decode_hqq(&padded, done, dtype);
        memcpy(out + whole * size_of(dtype), done, rest * size_of(dtype));
    }
}
