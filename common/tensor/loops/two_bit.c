/* 2-bit codes, four to a byte from its low end. Encoding is two plain loops, with a byte for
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

/* `count` is at most the 16 codes of a word. */
static inline void decode_word(single *out, const uint8_t *packed, float threshold, size_t count)
{
    static const uint32_t low_bits[] = {1U << 0,  1U << 2,  1U << 4,  1U << 6,  1U << 8,  1U << 10,
                                        1U << 12, 1U << 14, 1U << 16, 1U << 18, 1U << 20, 1U << 22,
                                        1U << 24, 1U << 26, 1U << 28, 1U << 30};
    uint32_t word = 0;
    memcpy(&word, packed, (count + 3) / 4);
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) {
        bool is_odd = word & low_bits[i], is_signed = word >> 1 & low_bits[i];
        float high = is_odd ? threshold : -threshold, low = is_odd ? NAN : 0;
        out[i] = is_signed ? high : low;
    }
}

static void decode(void *out, const uint8_t *packed, float threshold, size_t count)
{
    size_t first = 0;
    for (; first + 16 <= count; first += 16)
        decode_word((single *)out + first, packed + first / 4, threshold, 16);
    if (first < count)
        decode_word((single *)out + first, packed + first / 4, threshold, count - first);
}

const pskv_two_bit_loops PSKV_IN_SET(pskv_two_bit_) = {encode, decode};
