#include "common/tensor/compression.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tensor/half.h"
#include "common/tensor/loops.h"

#define DEFAULT_THRESHOLD 0.5
/* Intermediate results stay in the first-level cache. */
#define BLOCK_ELEMENTS 1024

const char *pskv_compression_name(pskv_compression kind)
{
    static const char *const names[] = {"none", "float16", "bfloat16", "2bit"};
    return (unsigned)kind < PSKV_COUNT(names) ? names[kind] : NULL;
}

pskv_status pskv_coding_check(pskv_coding *coding, pskv_error *error)
{
    if (!pskv_compression_name(coding->kind))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%u is not a compression",
                         (unsigned)coding->kind);
    if (coding->kind != PSKV_COMPRESSION_2BIT)
        return coding->threshold == 0
                   ? PSKV_OK
                   : pskv_fail(error, PSKV_ERR_ARGUMENT, "only 2bit compression has a threshold");
    if (coding->threshold == 0)
        coding->threshold = DEFAULT_THRESHOLD;
    if (coding->threshold != PSKV_THRESHOLD_AUTO &&
        !(coding->threshold >= 1e-30 && coding->threshold <= 1e30))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "the threshold must be from 1e-30 to 1e30, not %g", coding->threshold);
    return PSKV_OK;
}

static pskv_dtype half_of(pskv_coding coding)
{
    return pskv_coding_pull_dtype(coding, PSKV_FLOAT32);
}

double pskv_coding_limit(pskv_coding coding)
{
    if (coding.kind == PSKV_COMPRESSION_2BIT)
        return FLT_MAX;
    return half_of(coding) == PSKV_FLOAT16 ? pskv_float16_widen(0x7bff)
                                           : pskv_bfloat16_widen(0x7f7f);
}

static void encode_halves(const pskv_kernels *kernels, pskv_dtype half, char *codes,
                          const char *values, float *residual, size_t count)
{
    _Alignas(64) float due[BLOCK_ELEMENTS], sent[BLOCK_ELEMENTS];
    pskv_kernels_combine(kernels, PSKV_FLOAT32, due, 1, values, 1, residual, count);
    pskv_kernels_narrow(kernels, half, codes, due, count);
    pskv_kernels_widen(kernels, half, sent, codes, count);
    if (isfinite(pskv_kernels_max_abs(kernels, half, codes, count))) {
        pskv_kernels_combine(kernels, PSKV_FLOAT32, residual, 1, due, -1, sent, count);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (isfinite(sent[i]))
            residual[i] = due[i] - sent[i];
        else
            pskv_kernels_narrow(kernels, half, codes + 2 * i, values + sizeof(float) * i, 1);
    }
}

void pskv_coding_encode(const pskv_kernels *kernels, pskv_coding coding, void *codes,
                        const void *values, float *residual, size_t count)
{
    if (coding.kind == PSKV_COMPRESSION_2BIT) {
        kernels->two_bit->encode(codes, values, residual, (float)coding.threshold, count);
        return;
    }
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS)
        encode_halves(kernels, half_of(coding), (char *)codes + 2 * first,
                      (const char *)values + sizeof(float) * first, residual + first,
                      PSKV_MIN(count - first, BLOCK_ELEMENTS));
}

void pskv_coding_decode(const pskv_kernels *kernels, pskv_coding coding, void *out,
                        const void *codes, size_t first, size_t count)
{
    const uint8_t *start = (const uint8_t *)codes + pskv_coding_push_bytes(coding, first);
    float threshold = (float)coding.threshold;
    memcpy(&threshold, codes, pskv_coding_header_bytes(coding));
    if (coding.kind == PSKV_COMPRESSION_2BIT)
        kernels->two_bit->decode(out, start, threshold, count);
    else
        pskv_kernels_widen(kernels, half_of(coding), out, start, count);
}

bool pskv_coding_is_finite(const pskv_kernels *kernels, pskv_coding coding, const void *codes,
                           size_t count)
{
    _Alignas(64) float block[BLOCK_ELEMENTS];
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS) {
        size_t length = PSKV_MIN(count - first, BLOCK_ELEMENTS);
        pskv_coding_decode(kernels, coding, block, codes, first, length);
        if (!isfinite(pskv_kernels_max_abs(kernels, PSKV_FLOAT32, block, length)))
            return false;
    }
    return true;
}
