/* Facts about element types. */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "pskv.h"

/* 0 for a number that is no dtype. */
static inline size_t pskv_dtype_size(pskv_dtype dtype)
{
    static const uint8_t sizes[] = {0, 4, 8, 2, 2, 4, 8};
    return (unsigned)dtype < sizeof sizes ? sizes[dtype] : 0;
}

static inline const char *pskv_dtype_name(pskv_dtype dtype)
{
    static const char *const names[] = {"an unknown dtype", "float32", "float64", "float16",
                                        "bfloat16",         "int32",   "int64"};
    return names[pskv_dtype_size(dtype) ? dtype : 0];
}

static inline bool pskv_dtype_is_float(pskv_dtype dtype)
{
    return dtype >= PSKV_FLOAT32 && dtype <= PSKV_BFLOAT16;
}

/* The type in which sums, master weights and optimizer state are kept. */
static inline pskv_dtype pskv_dtype_wide(pskv_dtype dtype)
{
    return dtype == PSKV_FLOAT16 || dtype == PSKV_BFLOAT16 ? PSKV_FLOAT32 : dtype;
}

/* The part of a range that a sum may fill, so that its roundings cannot take it past the end. */
#define PSKV_SUM_MARGIN 0.99

/* The largest number of the wide dtype that is still finite when rounded to `dtype`. */
static inline double pskv_dtype_largest(pskv_dtype dtype)
{
    if (dtype == PSKV_FLOAT16)
        return 0x1.ffdffep15;
    if (dtype == PSKV_BFLOAT16)
        return 0x1.fefffep127;
    return dtype == PSKV_FLOAT32 ? FLT_MAX : DBL_MAX;
}
