/* One element between float32 and the 16-bit formats. Each function computes every case and then
 * selects, so that loops over them vectorise. Narrowing rounds to nearest, ties to even, and gives
 * one NaN for all. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint32_t pskv_float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float pskv_float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float pskv_float16_widen(uint16_t half)
{
    uint32_t sign = (half & 0x8000u) << 16;
    uint32_t shifted = (half & 0x7fffu) << 13;
    uint32_t normal = shifted + ((127u - 15) << 23);
    uint32_t subnormal = pskv_float_to_bits(pskv_float_from_bits(normal + (1u << 23)) - 0x1p-14f);
    uint32_t bits = shifted < (0x0400u << 13) ? subnormal : normal;
    bits |= shifted >= (0x7c00u << 13) ? 0x7f800000u : 0;
    /* Processors make a NaN quiet as they convert it. */
    bits |= shifted > (0x7c00u << 13) ? 0x00400000u : 0;
    return pskv_float_from_bits(sign | bits);
}

static inline uint16_t pskv_float16_narrow(float value)
{
    uint32_t bits = pskv_float_to_bits(value);
    uint32_t magnitude = bits & 0x7fffffffu;
    uint32_t normal = (magnitude - ((127u - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    /* Floats near 0.5 are 2^-24 apart, like float16's subnormals, so the addition rounds for us. */
    uint32_t subnormal =
        pskv_float_to_bits(pskv_float_from_bits(magnitude) + 0.5f) - pskv_float_to_bits(0.5f);
    uint32_t half = magnitude < pskv_float_to_bits(0x1p-14f) ? subnormal : normal;
    half = (half < 0x7c00 ? half : 0x7c00) | ((bits >> 16) & 0x8000);
    return (uint16_t)(magnitude > 0x7f800000u ? 0x7e00 : half);
}

static inline float pskv_bfloat16_widen(uint16_t half)
{
    return pskv_float_from_bits((uint32_t)half << 16);
}

static inline uint16_t pskv_bfloat16_narrow(float value)
{
    uint32_t bits = pskv_float_to_bits(value);
    uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (uint16_t)((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0 : rounded);
}
