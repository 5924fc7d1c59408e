/* 2-bit codes, four to a byte from its low end. Each direction is two plain loops, with a byte for
 * each code between them, which compilers vectorise where they would not the whole. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "common/tensor/loops.h"

#define BLOCK_ELEMENTS 1024

enum {
    ZERO,
    NOT_FINITE,
    MINUS,
    PLUS
};

typedef float single PSKV_ANYWHERE;

static inline void encode_block(uint8_t *packed, const single *values, float *residual,
                                float threshold, size_t count)
{
    uint32_t quads[BLOCK_ELEMENTS / 4];
    uint8_t *codes = (uint8_t *)quads;
    quads[(count - 1) / 4] = 0;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++) {
        float value = values[i], before = residual[i], due = value + before;
        bool plus = due >= threshold, minus = due <= -threshold;
        float left = due - (plus ? threshold : minus ? -threshold : 0);
        int32_t code = plus ? PLUS : minus ? MINUS : ZERO;
        residual[i] = fabsf(left) <= FLT_MAX ? left : before;
        codes[i] = (uint8_t)(fabsf(value) <= FLT_MAX ? code : NOT_FINITE);
    }
    for (size_t i = 0; i < (count + 3) / 4; i++)
        packed[i] = (uint8_t)(quads[i] | quads[i] >> 6 | quads[i] >> 12 | quads[i] >> 18);
}

static void encode(uint8_t *packed, const void *values, float *residual, float threshold,
                   size_t count)
{
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS)
        encode_block(packed + first / 4, (const single *)values + first, residual + first,
                     threshold, count - first < BLOCK_ELEMENTS ? count - first : BLOCK_ELEMENTS);
}

static inline void decode_block(single *out, const uint8_t *packed, float threshold, size_t count)
{
    uint32_t quads[BLOCK_ELEMENTS / 4];
    const uint8_t *codes = (const uint8_t *)quads;
    for (size_t i = 0; i < (count + 3) / 4; i++) {
        uint32_t byte = packed[i];
        quads[i] = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303;
    }
    for (size_t i = 0; i < count; i++) {
        /* The analyzer supposes that the loop above may not run when this one does.
         * NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign) */
        int32_t code = codes[i];
        float high = code == PLUS ? threshold : -threshold, low = code == ZERO ? 0 : NAN;
        out[i] = code >= MINUS ? high : low;
    }
}

static void decode(void *out, const uint8_t *packed, float threshold, size_t count)
{
    for (size_t first = 0; first < count; first += BLOCK_ELEMENTS)
        decode_block((single *)out + first, packed + first / 4, threshold,
                     count - first < BLOCK_ELEMENTS ? count - first : BLOCK_ELEMENTS);
}

const pskv_two_bit_loops PSKV_IN_SET(pskv_two_bit_) = {encode, decode};
