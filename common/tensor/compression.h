/* How a float32 key's pushes and pulls travel when it is compressed. All elements of a push are
 * coded alike, so results do not depend on how the key is cut. No pointer needs any alignment. */
#pragma once

#include "common/tensor/kernels.h"

#define PSKV_COMPRESSION_NAMES "none|float16|bfloat16|2bit"

typedef struct pskv_coding {
    pskv_compression kind;
    double threshold; /* of 2-bit codes, or PSKV_THRESHOLD_AUTO; otherwise 0 */
} pskv_coding;

const char *pskv_compression_name(pskv_compression kind);
/* Checks a coding from a user or a peer, and fills in the default threshold. */
pskv_status pskv_coding_check(pskv_coding *coding, pskv_error *error);

/* The dtype in which values are pulled. */
static inline pskv_dtype pskv_coding_pull_dtype(pskv_coding coding, pskv_dtype stored)
{
    if (coding.kind == PSKV_COMPRESSION_FLOAT16)
        return PSKV_FLOAT16;
    return coding.kind == PSKV_COMPRESSION_BFLOAT16 ? PSKV_BFLOAT16 : stored;
}

/* ---- For any kind but PSKV_COMPRESSION_NONE ---- */

/* With PSKV_THRESHOLD_AUTO, a chunk's codes follow the threshold of their push. */
static inline size_t pskv_coding_header_bytes(pskv_coding coding)
{
    return coding.threshold == PSKV_THRESHOLD_AUTO ? sizeof(float) : 0;
}

static inline size_t pskv_coding_push_bytes(pskv_coding coding, size_t count)
{
    return pskv_coding_header_bytes(coding) +
           (coding.kind == PSKV_COMPRESSION_2BIT ? (count + 3) / 4 : 2 * count);
}

/* The largest magnitude that is sure to arrive finite. */
double pskv_coding_limit(pskv_coding coding);

/* Codes values + residual, and leaves in the residual what the codes do not carry. Where that sum
 * has no finite code, the value goes alone and the residual stays as it is. Not for
 * PSKV_THRESHOLD_AUTO. */
void pskv_coding_encode(const pskv_kernels *kernels, pskv_coding coding, void *codes,
                        const void *values, float *residual, size_t count);
/* Decodes `count` elements from `first`, which is a multiple of 4. */
void pskv_coding_decode(const pskv_kernels *kernels, pskv_coding coding, void *out,
                        const void *codes, size_t first, size_t count);
bool pskv_coding_is_finite(const pskv_kernels *kernels, pskv_coding coding, const void *codes,
                           size_t count);
