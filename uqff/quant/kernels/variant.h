/* All the kernels, each file building on those before it. baseline.c and avx2.c compile them for their processors. */

#include "vector.h"

#include "floats.h"

#include "fit.h"
#include "tile.h"

#include "encode_ggml.h"

#include "decode.h"
#include "encode.h"
