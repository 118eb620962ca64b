/* Vectors of LANES numbers, written in the vector extensions of GCC and Clang.
 *
 * Intrinsics appear only where a compiler does not find the instruction by itself, and always
 * beside portable code that gives the same result. */

#if defined(AVX2)
#define LANES 8
#else
#define LANES 4
#endif

/* Vectors of floats, of signed integers and of unsigned integers. A `vi` also serves as a mask, in
 * which -1 means true. */
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(GCC unroll count)
#define EACH_LANE(lane) \
    UNROLL(8)           \
    for (int lane = 0; lane < LANES; lane++)
#define EACH(index, count) \
    UNROLL(4)              \
    for (int index = 0; index < (count); index++)
#define LITTLE (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__)
#define INF __builtin_inff()
#define ZERO ((vf){0})

/* Put one value into every lane. */
INLINE vf splat(float value) { return value - ZERO; }

INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi to_int(vf v) { return __builtin_convertvector(v, vi); }
INLINE vf absolute(vf v) { return (vf)((vi)v & 0x7FFFFFFF); }
INLINE vf with_sign(vf size, vf sign) { return (vf)((vu)absolute(size) | ((vu)sign & 0x80000000)); }
INLINE vi is_finite(vf v) { return absolute(v) < INF; }

/* Take `yes` in the lanes where the mask is true, and `no` in the others. */
INLINE vi pick_bits(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

INLINE vf pick(vi mask, vf yes, vf no) {
#if defined(AVX2)
    return _mm256_blendv_ps(no, yes, (vf)mask);
#else
    return (vf)pick_bits(mask, (vi)yes, (vi)no);
#endif
}

/* Take the entry of a table that each lane names. An index must be from 0 to 7. */
INLINE vf look_up(const float table[8], vi index) {
#if defined(AVX2)
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
#else
    return (vf){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

INLINE bool all(vi mask) {
#if defined(AVX2)
    return _mm256_movemask_ps((vf)mask) == 0xFF;
#else
    return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

/* `lesser` and `greater` return `b` on a tie or a NaN. So a clamped number is never NaN, and is
 * safe to convert to an integer. */
INLINE vf lesser(vf a, vf b) {
#if defined(AVX2)
    return _mm256_min_ps(a, b);
#elif defined(SSE2)
    return _mm_min_ps(a, b);
#else
    return pick(a < b, a, b);
#endif
}

INLINE vf greater(vf a, vf b) {
#if defined(AVX2)
    return _mm256_max_ps(a, b);
#elif defined(SSE2)
    return _mm_max_ps(a, b);
#else
    return pick(a > b, a, b);
#endif
}

INLINE vf clamp(vf v, vf low, vf high) { return lesser(greater(v, low), high); }

/* Round to the nearest integer, with ties to even. The magnitude must be under 2^22. */
INLINE vf round_to_even(vf v) {
#if defined(AVX2)
    return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    return (v + 0x1.8p23f) - 0x1.8p23f;
#endif
}

/* Do the same, and convert to integers. */
INLINE vi round_to_int(vf v) {
#if defined(AVX2)
    return (vi)_mm256_cvtps_epi32(v);
#else
    return to_int(round_to_even(v));
#endif
}

/* Return `a * b + c`, where `a * b` must be exact in float32. Only then does one fused instruction
 * round as the two do that numpy and other processors use. */
INLINE vf add_exact_product(vf a, vf b, vf c) {
#if defined(AVX2)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

/* Transpose a square of LANES vectors, in place. */
INLINE void transpose(vf v[LANES]) {
#if defined(AVX2)
    vf pairs[8], fours[8];
    UNROLL(4)
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    }
    UNROLL(4)
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
    }
    UNROLL(4)
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#elif defined(SSE2)
    _MM_TRANSPOSE4_PS(v[0], v[1], v[2], v[3]);
#else
    vf a = v[0], b = v[1], c = v[2], d = v[3];
    EACH_LANE(lane) v[lane] = (vf){a[lane], b[lane], c[lane], d[lane]};
#endif
}

/* The kernels prefetch memory this many bytes before they need it. */
enum { AHEAD = 2048 };

/* The address may lie past the end of the buffer, because a prefetch is only a hint. */
INLINE void prefetch(const void *p, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)p + offset));
}

/* The functions below read and write memory that is little-endian and may have any alignment. */

INLINE uint32_t read_u16(const uint8_t *p) { return p[0] | (uint32_t)p[1] << 8; }

INLINE uint32_t read_u32(const uint8_t *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return LITTLE ? word : __builtin_bswap32(word);
}

INLINE void write_u32(uint8_t *p, uint32_t word) {
    word = LITTLE ? word : __builtin_bswap32(word);
    memcpy(p, &word, 4);
}

INLINE vu swap_to_little(vu v) {
    if (!LITTLE)
        EACH_LANE(lane) v[lane] = __builtin_bswap32(v[lane]);
    return v;
}

INLINE vu load_u32(const uint8_t *p) {
    vu v;
    memcpy(&v, p, sizeof v);
    return swap_to_little(v);
}

INLINE vu load_u16(const uint8_t *p) {
#if defined(AVX2)
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p));
#elif defined(SSE2)
    return (vu)_mm_unpacklo_epi16(_mm_loadl_epi64((const void *)p), _mm_setzero_si128());
#else
    return (vu){read_u16(p), read_u16(p + 2), read_u16(p + 4), read_u16(p + 6)};
#endif
}

INLINE vi load_u8(const uint8_t *p) {
#if defined(AVX2)
    return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)p));
#elif defined(SSE2)
    __m128i zero = _mm_setzero_si128();
    return (vi)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128((int)read_u32(p)), zero),
                                  zero);
#else
    return (vi){p[0], p[1], p[2], p[3]};
#endif
}

INLINE vi load_i8(const uint8_t *p) {
#if defined(AVX2)
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)p));
#else
    return (load_u8(p) ^ 128) - 128;
#endif
}

INLINE void store_u32(uint8_t *p, vu v) {
    v = swap_to_little(v);
    memcpy(p, &v, sizeof v);
}

INLINE void store_f32(uint8_t *p, vf v) { store_u32(p, (vu)v); }

/* The narrow stores expect numbers that fit their width. */

INLINE void store_u16(uint8_t *p, vu v) {
#if defined(AVX2)
    __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                      _mm256_extracti128_si256((__m256i)v, 1));
    memcpy(p, &packed, 16);
#elif defined(SSE2)
    __m128i extended = (__m128i)((vi)(v << 16) >> 16), packed = _mm_packs_epi32(extended, extended);
    memcpy(p, &packed, 8);
#else
    EACH_LANE(lane) p[2 * lane] = (uint8_t)v[lane], p[2 * lane + 1] = (uint8_t)(v[lane] >> 8);
#endif
}

INLINE void store_u8(uint8_t *p, vu v) {
#if defined(AVX2)
    __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                      _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((void *)p, _mm_packus_epi16(packed, packed));
#else
    EACH_LANE(lane) p[lane] = (uint8_t)v[lane];
#endif
}
