/* What module.c, which talks to Python and checks every size, may ask of a variant, which does the arithmetic. */
#ifndef UQFF_API_H
#define UQFF_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__i386__) && !defined(__SSE2_MATH__))
#error "The kernels need plain IEEE float32 arithmetic to give the same bytes as numpy."
#endif

enum dtype { F32, F16, BF16, E4M3, DTYPES };

enum kernel { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K, F8Q8, MXFP4, AFQ, HQQ, KERNELS };

enum { MAX_BLOCK = 256, MAX_BLOCK_NBYTES = 292, MAX_PAIRS = 64, MAX_PARTS = 3 };

static inline size_t size_of(enum dtype dtype) { return dtype == F32 ? 4 : dtype == E4M3 ? 1 : 2; }

static inline int hqq_word_nbytes(int bits) { return bits == 3 ? 4 : 1; }

static inline int hqq_slabs(int bits) { return 8 * hqq_word_nbytes(bits) / bits; }

static inline int hqq_lanes(int bits, int n) { return (n + hqq_slabs(bits) - 1) / hqq_slabs(bits); }

/* A table of searches.py. */
struct pairs {
    int count;
    float at[MAX_PAIRS][2];
};

/* Some blocks of one type. All bytes are little-endian, at any alignment. */
struct blocks {
    enum kernel kernel;
    int bits, n; /* of a code; values in a block */
    enum dtype scale_dtype;
    size_t count;
    uint8_t *part[MAX_PARTS];
    size_t step[MAX_PARTS]; /* bytes for each block; 0 where the type has no such part */
};

struct job {
    struct blocks out;
    const uint8_t *data;
    enum dtype dtype;
    const uint8_t *weights; /* F32, for `period` blocks, after which they repeat */
    size_t period;          /* 0 where all values count alike */
    struct pairs trials, nudges;
};

enum conversion {
    CAST,
    SCALE,  /* multiply by the factor */
    TO_FP8, /* the same, but round to BF16 before and after, and clamp to the range of E4M3 */
};

struct hqq_row {
    int bits, shift;
    size_t count;
    const uint8_t *words, *scales, *zeros;
};

struct variant {
    const char *name;
    void (*convert)(const uint8_t *, enum dtype, uint8_t *, enum dtype, size_t count, enum conversion, float factor);
    float (*peak)(const uint8_t *, enum dtype, size_t count);
    bool (*encode)(const struct job *); /* false if a value is not finite or a scale overflows */
    void (*decode)(const struct blocks *, uint8_t *, enum dtype);
    void (*decode_hqq)(const struct hqq_row *, uint8_t *, enum dtype);
};

extern const struct variant uqff_baseline;
#if defined(__x86_64__)
extern const struct variant uqff_avx2;
#endif

#endif
