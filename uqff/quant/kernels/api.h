/* The interface between module.c and the variants of the kernels.
 *
 * module.c talks to Python and checks every size. A variant does the arithmetic, and trusts what it
 * is given. */
#ifndef UQFF_API_H
#define UQFF_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__i386__) && !defined(__SSE2_MATH__))
#error "The kernels need plain IEEE float32 arithmetic to give the same bytes as numpy."
#endif

/* The float types of the kernels. DTYPE_CODES in __init__.py has the same numbers. */
enum dtype { F32, F16, BF16, E4M3, DTYPES };

/* The quantized types. The last member of this enum, and of the one above, is the count. */
enum kernel {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q8_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Q8K,
    IQ4_NL,
    IQ4_XS,
    F8Q8,
    MXFP4,
    AFQ,
    HQQ,
    KERNELS
};

/* The most values, groups and bytes in a block, pairs in a search, and parts in a tensor. */
enum { MAX_BLOCK = 256, MAX_GROUPS = 16, MAX_BLOCK_NBYTES = 292, MAX_PAIRS = 64, MAX_PARTS = 3 };

static inline size_t size_of(enum dtype dtype) { return dtype == F32 ? 4 : dtype == E4M3 ? 1 : 2; }

/* How HQQ packs its codes. hqq.py says what slabs and lanes are. */
static inline int hqq_word_nbytes(int bits) { return bits == 3 ? 4 : 1; }

static inline int hqq_slabs(int bits) { return 8 * hqq_word_nbytes(bits) / bits; }

static inline int hqq_lanes(int bits, int n) { return (n + hqq_slabs(bits) - 1) / hqq_slabs(bits); }

/* The trials, the steps or the nudges of a search, as searches.py lists them. */
struct pairs {
    int count;
    float at[MAX_PAIRS][2];
};

/* A range of blocks of one type. All bytes are little-endian, and may have any alignment. */
struct blocks {
    enum kernel kernel;
    int bits; /* The width of a code. */
    int n;    /* How many values a block holds. */
    int group_size; /* How many of them share a scale. */
    enum dtype scale_dtype;
    size_t count;
    uint8_t *part[MAX_PARTS];
    size_t step[MAX_PARTS]; /* Each part's bytes for one block, or 0 if there is no such part. */
};

/* Everything that one call of an encoder needs. */
struct job {
    struct blocks out;
    const uint8_t *data;
    enum dtype dtype;
    const uint8_t *importance; /* This is F32. It covers `period` blocks, and then repeats. */
    size_t period;             /* This is 0 if all values count alike. */
    struct pairs trials, steps, nudges;
};

/* What `convert` does to each value on its way from one dtype to another. */
enum conversion {
    CAST,   /* Do nothing. */
    SCALE,  /* Multiply by the factor. */
    TO_FP8, /* Multiply, rounding to BF16 before and after, and clamp to the range of E4M3. */
};

/* One row of an HQQ matrix. Its codes start at bit `shift` of each word. */
struct hqq_row {
    int bits, shift;
    size_t count;
    const uint8_t *words, *scales, *zeros;
};

/* How many columns of the right factor of a low-rank product lie together. */
enum { STRIP = 16 };

/* The sum `out = data + left @ right`. All but `data` are F32, and `out` overlaps nothing. */
struct low_rank {
    size_t height, width, rank;
    enum dtype dtype;
    const uint8_t *data, *left, *strips;
    uint8_t *out;
};

/* The kernels, as compiled for one kind of processor. */
struct variant {
    const char *name;
    void (*convert)(const uint8_t *, enum dtype, uint8_t *, enum dtype, size_t count,
                    enum conversion, float factor);
    float (*peak)(const uint8_t *, enum dtype, size_t count);
    /* This returns false for the reasons that _native.pyi gives. */
    bool (*encode)(const struct job *);
    void (*decode)(const struct blocks *, uint8_t *, enum dtype);
    void (*decode_hqq)(const struct hqq_row *, uint8_t *, enum dtype);
    void (*add_low_rank)(const struct low_rank *);
};

extern const struct variant uqff_baseline;
#if defined(__x86_64__)
extern const struct variant uqff_avx2;
#endif

#endif
