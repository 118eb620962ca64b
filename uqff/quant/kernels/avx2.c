/* The kernels with eight lanes, for x86-64 processors that have AVX2.
 *
 * A pragma turns AVX2 on, so that every file can be built with the same flags. */
#include <string.h>

#include "api.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define AVX2

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c,fma")
#endif

#include "variant.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const struct variant uqff_avx2 = {
    "avx2", convert, peak, encode, decode, decode_hqq, add_low_rank,
};
#endif
