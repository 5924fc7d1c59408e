#include "worker/lib/core/dither.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/tensor/compression.h"

#define BLOCK_ELEMENTS 1024

static float value_at(const void *values, size_t index)
{
    float value;
    memcpy(&value, (const char *)values + sizeof value * index, sizeof value);
    return value;
}

/* The mean of the magnitudes, each weighted by itself. Unlike the plain mean, it does not sink
 * where most values are 0, as in an embedding's gradient. */
float pskv_dither_threshold(const void *values, size_t count)
{
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double size = fabsf(value_at(values, i));
        if (size <= FLT_MAX) {
            sum += size;
            squares += size * size;
        }
    }
    return sum > 0 ? (float)fmin(squares / sum, FLT_MAX) : FLT_MIN;
}

/* Chance comes from the numbers themselves, so a resumed job needs no generator's state. */
static float round_at_random(float value, float threshold)
{
    const float both[] = {value, threshold};
    uint64_t bits;
    memcpy(&bits, both, sizeof bits);
    float chance = (float)(pskv_mix(bits) >> 40) * 0x1p-24f;
    float size = (float)(fabsf(value) > chance * threshold) * threshold;
    return isfinite(value) ? copysignf(size, value) : value;
}

void pskv_dither_encode(const pskv_kernels *kernels, float threshold, uint8_t *codes,
                        const void *values, size_t count)
{
    const pskv_coding fixed = {PSKV_COMPRESSION_2BIT, threshold};
    float rounded[BLOCK_ELEMENTS];
    float residual[BLOCK_ELEMENTS] = {0}; /* stays so, as rounded values are coded exactly */
    memcpy(codes, &threshold, sizeof threshold);
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS) {
        size_t length = PSKV_MIN(count - first, BLOCK_ELEMENTS);
        for (size_t i = 0; i < length; i++)
            rounded[i] = round_at_random(value_at(values, first + i), threshold);
        pskv_coding_encode(kernels, fixed,
                           codes + sizeof threshold + pskv_coding_push_bytes(fixed, first), rounded,
                           residual, length);
    }
}
