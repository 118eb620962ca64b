/* All the kernels. baseline.c and avx2.c each include this file, and so compile the same source for
 * their own processors.
 *
 * Each header builds on those before it, so read them in this order and do not sort them. They keep
 * the short names of the Python code: `x` for values, `w` for their weights and `q` for codes. `n`
 * is a number of values. */

#include "vector.h"

#include "floats.h"

#include "fit.h"
#include "steps.h"
#include "tile.h"

#include "encode_ggml.h"
#include "encode_iq4.h"

#include "decode.h"
#include "encode.h"
#include "low_rank.h"
