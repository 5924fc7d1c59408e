/* Tensor elements for the tests of arithmetic: read, written and rounded from the formats'
 * definitions, with none of the code under test. */
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/random.h"
#include "common/tensor/dtype.h"
#include "common/tensor/kernels.h"

/* Steps through the sets that this processor runs, "portable" first. `cursor` starts at 0. */
static inline const pskv_kernels *next_set(size_t *cursor)
{
    static const char *const names[] = {"portable", "avx2", "avx512", "neon"};
    const pskv_kernels *set = NULL;
    while (!set && *cursor < 4)
        set = pskv_kernels_select(names[(*cursor)++]);
    return set;
}

static inline int half_fraction_bits(pskv_dtype dtype)
{
    return dtype == PSKV_FLOAT16 ? 10 : 7;
}

static inline uint16_t half_infinity(pskv_dtype dtype)
{
    return dtype == PSKV_FLOAT16 ? 0x7c00 : 0x7f80;
}

/* Takes infinity's bits as the next power of two, which is how rounding sees them. */
static inline double half_magnitude(pskv_dtype dtype, unsigned bits)
{
    int width = half_fraction_bits(dtype), bias = dtype == PSKV_FLOAT16 ? 15 : 127;
    int exponent = (int)(bits >> width), fraction = (int)bits % (1 << width);
    return exponent ? ldexp(fraction + (1 << width), exponent - bias - width)
                    : ldexp(fraction, 1 - bias - width);
}

static inline double half_decode(pskv_dtype dtype, uint16_t bits)
{
    unsigned rest = bits & 0x7fff, infinity = half_infinity(dtype);
    double magnitude = rest == infinity ? INFINITY : half_magnitude(dtype, rest);
    return rest > infinity ? NAN : bits & 0x8000 ? -magnitude : magnitude;
}

/* Searches for the two neighbours, and takes the nearer or else the even one. */
static inline uint16_t half_encode(pskv_dtype dtype, double value)
{
    if (isnan(value))
        return dtype == PSKV_FLOAT16 ? 0x7e00 : 0x7fc0;
    unsigned low = 0, high = half_infinity(dtype);
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        *(half_magnitude(dtype, middle) <= fabs(value) ? &low : &high) = middle;
    }
    double tie = (half_magnitude(dtype, low) + half_magnitude(dtype, high)) / 2;
    unsigned nearest = fabs(value) < tie || (fabs(value) == tie && low % 2 == 0) ? low : high;
    return (uint16_t)(nearest | (signbit(value) ? 0x8000 : 0));
}

typedef union any_element {
    double float64;
    float float32;
    uint16_t half;
} any_element;

static inline double element_get(pskv_dtype dtype, const void *array, size_t index)
{
    any_element e = {0};
    memcpy(&e, (const char *)array + index * pskv_dtype_size(dtype), pskv_dtype_size(dtype));
    if (dtype == PSKV_FLOAT64)
        return e.float64;
    return dtype == PSKV_FLOAT32 ? e.float32 : half_decode(dtype, e.half);
}

static inline void element_set(pskv_dtype dtype, void *array, size_t index, double value)
{
    any_element e = {.float64 = value};
    if (dtype == PSKV_FLOAT32)
        e.float32 = (float)value;
    else if (dtype != PSKV_FLOAT64)
        e.half = half_encode(dtype, value);
    memcpy((char *)array + index * pskv_dtype_size(dtype), &e, pskv_dtype_size(dtype));
}

/* Uniform in (-1, 1). */
static inline void fill_ordinary(pskv_dtype dtype, void *array, size_t count, uint64_t *seed)
{
    for (size_t i = 0; i < count; i++)
        element_set(dtype, array, i, 2 * pskv_random_unit(seed) - 1);
}

static inline void fill_bits(void *array, size_t size, uint64_t *seed)
{
    for (size_t i = 0; i < size; i++)
        ((unsigned char *)array)[i] = (unsigned char)pskv_random_next(seed);
}

/* Any bits; floats also get many ordinary numbers, zeroes, infinities and NaNs with payloads. */
static inline void fill_wild(pskv_dtype dtype, void *array, size_t count, uint64_t *seed)
{
    static const double specials[] = {0.0, -0.0, INFINITY, -INFINITY, NAN, -NAN, 1e-41, 1e-310};
    size_t size = pskv_dtype_size(dtype);
    fill_bits(array, count * size, seed);
    for (size_t i = 0; i < count && pskv_dtype_is_float(dtype); i++) {
        uint64_t kind = pskv_random_below(seed, 64);
        if (kind < 56)
            element_set(dtype, array, i, kind < 8 ? specials[kind] : pskv_random_unit(seed) - 0.5);
        if (kind == 4 || kind == 5)
            ((unsigned char *)array)[i * size] |= (unsigned char)pskv_random_next(seed);
    }
}

/* Zeroed memory at a random alignment that ends with its allocation, so that AddressSanitizer
 * sees any overrun. Release with odd_free. */
static inline void *odd_new(size_t size, uint64_t *seed)
{
    size_t offset = 1 + pskv_random_below(seed, 64);
    unsigned char *memory = calloc(offset + size, 1);
    if (!memory)
        abort();
    memory[offset - 1] = (unsigned char)offset;
    return memory + offset;
}

static inline void odd_free(const void *array)
{
    unsigned char *memory = (unsigned char *)array;
    free(memory - memory[-1]);
}
