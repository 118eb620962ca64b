/* The kernels for any processor. They use vectors of four lanes, which SSE2, NEON and most other
 * vector units have. */
#include <string.h>

#include "api.h"

#if defined(__SSE2__) && !defined(UQFF_PORTABLE)
#include <emmintrin.h>
#define SSE2
#endif

#include "variant.h"

const struct variant uqff_baseline = {
    "baseline", convert, peak, encode, decode, decode_hqq, add_low_rank,
};
