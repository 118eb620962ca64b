/* Conversions between float types. This is the twin of floats.py: every conversion rounds to the
 * nearest value with ties to even, and a NaN stays a NaN. */

INLINE vf from_f16(vu half) {
#if defined(AVX2)
    __m128i packed;
    store_u16((uint8_t *)&packed, half);
    return _mm256_cvtph_ps(packed);
#else
    vi size = (vi)(half & 0x7FFF);
    vi bits = pick_bits(size < 0x400, (vi)(to_float(size) * 0x1p-24f), (size << 13) + (112 << 23));
    vi infinity = (size >= 0x7C00) & 0x7F800000;
    vi quiet_bit = (size > 0x7C00) & 0x400000;
    return (vf)((vu)(bits | infinity | quiet_bit) | (half & 0x8000) << 16);
#endif
}

/* Return the bits of the magnitude of `v`, capped at `most`, in a type that has `digits` bits of
 * mantissa and the exponent bias `bias`. */
INLINE vi shorten(vf v, int digits, int bias, float most) {
    vf size = lesser(absolute(v), splat(most));
    int dropped = 23 - digits;
    vi bits = (vi)size;
    vi normal = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    /* The last digit of this float is worth as much as the least subnormal of the type. */
    vi large = (vi){0} + ((151 - bias - digits) << 23);
    vi is_subnormal = bits < (128 - bias) << 23;
    return pick_bits(is_subnormal, (vi)(size + (vf)large) - large,
                     normal - ((127 - bias) << digits));
}

INLINE vu to_f16(vf v) {
#if defined(AVX2)
    return (vu)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    vi nan = (vi)absolute(v) > 0x7F800000;
    return (vu)(shorten(v, 10, 15, 65536) | (nan & (0x200 | ((vi)v >> 13 & 0x3FF)))) |
           ((vu)v >> 16 & 0x8000);
#endif
}

INLINE vu to_bf16(vf v) {
    vu bits = (vu)v;
    vi nan = (vi)absolute(v) > 0x7F800000;
    return (vu)pick_bits(nan, (vi)(bits | 0x400000), (vi)(bits + 0x7FFF + (bits >> 16 & 1))) >> 16;
}

INLINE vf from_e4m3(vu byte) {
    vi size = (vi)(byte & 0x7F);
    vi bits = pick_bits(size < 8, (vi)(to_float(size) * 0x1p-9f), (size << 20) + (120 << 23));
    return (vf)((vu)pick_bits(size == 0x7F, (vi){0} + 0x7FC00000, bits) | (byte & 0x80) << 24);
}

/* Turn the bits of `dtype` into float32. */
INLINE vf widen(vu bits, enum dtype dtype) {
    if (dtype == F32) return (vf)bits;
    if (dtype == F16) return from_f16(bits);
    return dtype == BF16 ? (vf)(bits << 16) : from_e4m3(bits);
}

/* Round float32 to `dtype`, and return the bits. */
INLINE vu narrow(vf v, enum dtype dtype) {
    /* The cap of E4M3 is 480, whose code would be that of NaN. */
    if (dtype == E4M3) return (vu)shorten(v, 3, 7, 480) | ((vu)v >> 24 & 0x80);
    return dtype == F32 ? (vu)v : dtype == F16 ? to_f16(v) : to_bf16(v);
}

INLINE vf round_to(vf v, enum dtype dtype) { return widen(narrow(v, dtype), dtype); }

INLINE vf load(const uint8_t *p, enum dtype dtype) {
#if defined(AVX2)
    if (dtype == F16) return _mm256_cvtph_ps(_mm_loadu_si128((const void *)p));
#endif
    return widen(dtype == F32 ? load_u32(p) : dtype == E4M3 ? (vu)load_u8(p) : load_u16(p), dtype);
}

INLINE void store(uint8_t *p, vf v, enum dtype dtype) {
#if defined(AVX2)
    if (dtype == F16) {
        _mm_storeu_si128((void *)p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
        return;
    }
#endif
    if (dtype == F32) store_f32(p, v);
    else if (dtype == E4M3) store_u8(p, narrow(v, dtype));
    else store_u16(p, narrow(v, dtype));
}

/* Load one number into every lane. */
INLINE vf load_one(const uint8_t *p, enum dtype dtype) {
#if defined(AVX2)
    if (dtype == F16) return _mm256_cvtph_ps(_mm_set1_epi16((short)read_u16(p)));
#endif
    return widen((vu){0} + (dtype == F32 ? read_u32(p) : dtype == E4M3 ? *p : read_u16(p)), dtype);
}

/* Compile the statement once for each dtype, with `name` a constant. */
#define DTYPE_CASE(value, name, ...)   \
    case value: {                      \
        const enum dtype name = value; \
        __VA_ARGS__;                   \
    } break;
#define FOR_DTYPE(variable, name, ...)      \
    switch (variable) {                     \
        DTYPE_CASE(F32, name, __VA_ARGS__)  \
        DTYPE_CASE(F16, name, __VA_ARGS__)  \
        DTYPE_CASE(BF16, name, __VA_ARGS__) \
        DTYPE_CASE(E4M3, name, __VA_ARGS__) \
    default: break;                         \
    }

/* Work that takes several steps passes through a buffer of this many floats, which stays in the
 * first-level cache. */
enum { CHUNK = 1024 };

INLINE size_t at_most(size_t count, size_t limit) { return count < limit ? count : limit; }

/* Convert `count` values. Those that do not fill a last vector go through a padded copy. */
OUTLINE void cast(const uint8_t *data, enum dtype source, uint8_t *out, enum dtype target,
                  size_t count) {
    size_t whole = count / LANES * LANES;
    FOR_DTYPE(source, from,
              FOR_DTYPE(
                  target, to, for (size_t i = 0; i < whole; i += LANES) {
                      store(out + i * size_of(to), load(data + i * size_of(from), from), to);
                  }));
    if (whole < count) {
        uint8_t rest[sizeof(vf)] = {0}, done[sizeof(vf)];
        memcpy(rest, data + whole * size_of(source), (count - whole) * size_of(source));
        cast(rest, source, done, target, LANES);
        memcpy(out + whole * size_of(target), done, (count - whole) * size_of(target));
    }
}

static void convert(const uint8_t *data, enum dtype source, uint8_t *out, enum dtype target,
                    size_t count, enum conversion conversion, float factor) {
    if (conversion == CAST) {
        cast(data, source, out, target, count);
        return;
    }
    uint8_t chunk[4 * CHUNK] = {0};
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t n = at_most(count - start, CHUNK);
        cast(data + start * size_of(source), source, chunk, F32, n);
        for (uint8_t *p = chunk; p < chunk + 4 * n; p += sizeof(vf)) {
            vf v = load(p, F32);
            if (conversion == SCALE) v *= factor;
            else v = clamp(round_to(round_to(v, BF16) * factor, BF16), splat(-448), splat(448));
            store_f32(p, v);
        }
        cast(chunk, F32, out + start * size_of(target), target, n);
    }
}

/* Return the largest magnitude by comparing bits as integers, in a loop that compilers vectorize.
 * Without the sign, the bits grow with the magnitude, on through infinity to NaN. `word` is the
 * value with its bytes swapped, for a big-endian machine. */
#define LARGEST(type, word)                                                                       \
    {                                                                                             \
        type most = 0;                                                                            \
        for (size_t i = 0; i < count; i++) {                                                      \
            type size;                                                                            \
            memcpy(&size, data + i * sizeof size, sizeof size);                                   \
            size = (type)((LITTLE ? size : (type)word) & (0x7FFFFFFF >> (32 - 8 * sizeof size))); \
            most = size > most ? size : most;                                                     \
        }                                                                                         \
        return widen((vu){0} + (uint32_t)most, dtype)[0];                                         \
    }

static float peak(const uint8_t *data, enum dtype dtype, size_t count) {
    if (dtype == F32) LARGEST(int32_t, __builtin_bswap32((uint32_t)size))
    if (dtype == E4M3) LARGEST(uint8_t, size)
    LARGEST(int16_t, __builtin_bswap16((uint16_t)size))
}
