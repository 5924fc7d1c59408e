/* The loops between float32 and the 16-bit formats: over an array, and over scattered rows. */
#include "common/tensor/half.h"

#include <math.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/tensor/dtype.h"
#include "common/tensor/loops.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(PSKV_SET_NEON)
#include <arm_neon.h>
#endif

#define ROWS_AHEAD 16
#define ROUNDED_AT_ONCE 16
#define PREFETCHED_ROW_BYTES 256

/* Given a short row's length, GCC would unroll the loop first, and then find no vectors in it. */
#ifdef __clang__
#define VECTORISED PSKV_INDEPENDENT
#else
#define VECTORISED PSKV_INDEPENDENT _Pragma("GCC unroll 1")
#endif

typedef uint16_t bits16 PSKV_ANYWHERE;
typedef float single PSKV_ANYWHERE;

/* Compilers do not find the float16 instructions by themselves. */
SPECIALISED void widen_float16(void *out, const void *x, size_t count)
{
    single *outs = out;
    const bits16 *xs = x;
    size_t i = 0;
#if defined(__F16C__)
    for (; i + 8 <= count; i += 8) {
        __m128i halves;
        memcpy(&halves, xs + i, sizeof halves);
        __m256 wide = _mm256_cvtph_ps(halves);
        memcpy(outs + i, &wide, sizeof wide);
    }
#elif defined(PSKV_SET_NEON)
    for (; i + 4 <= count; i += 4) {
        float16x4_t halves;
        memcpy(&halves, xs + i, sizeof halves);
        float32x4_t wide = vcvt_f32_f16(halves);
        memcpy(outs + i, &wide, sizeof wide);
    }
#endif
    VECTORISED
    for (; i < count; i++)
        outs[i] = pskv_float16_widen(xs[i]);
}

SPECIALISED void narrow_float16(void *out, const void *x, size_t count)
{
    bits16 *outs = out;
    const single *xs = x;
    size_t i = 0;
#if defined(__F16C__)
    for (; i + 8 <= count; i += 8) {
        __m256 wide;
        memcpy(&wide, xs + i, sizeof wide);
        wide = _mm256_blendv_ps(wide, _mm256_set1_ps(NAN), _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q));
        __m128i halves = _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
        memcpy(outs + i, &halves, sizeof halves);
    }
#elif defined(PSKV_SET_NEON)
    for (; i + 4 <= count; i += 4) {
        float32x4_t wide;
        memcpy(&wide, xs + i, sizeof wide);
        float16x4_t halves = vcvt_f16_f32(vbslq_f32(vceqq_f32(wide, wide), wide, vdupq_n_f32(NAN)));
        memcpy(outs + i, &halves, sizeof halves);
    }
#endif
    VECTORISED
    for (; i < count; i++)
        outs[i] = pskv_float16_narrow(xs[i]);
}

SPECIALISED void widen_bfloat16(void *out, const void *x, size_t count)
{
    single *outs = out;
    const bits16 *xs = x;
    VECTORISED
    for (size_t i = 0; i < count; i++)
        outs[i] = pskv_bfloat16_widen(xs[i]);
}

SPECIALISED void narrow_bfloat16(void *out, const void *x, size_t count)
{
    bits16 *outs = out;
    const single *xs = x;
    VECTORISED
    for (size_t i = 0; i < count; i++)
        outs[i] = pskv_bfloat16_narrow(xs[i]);
}

SPECIALISED float widen(pskv_dtype dtype, uint16_t x)
{
    return dtype == PSKV_FLOAT16 ? pskv_float16_widen(x) : pskv_bfloat16_widen(x);
}

SPECIALISED uint16_t narrow(pskv_dtype dtype, float x)
{
    return dtype == PSKV_FLOAT16 ? pskv_float16_narrow(x) : pskv_bfloat16_narrow(x);
}

SPECIALISED void prefetch_row(const void *row, size_t dim)
{
    pskv_memory_prefetch(row, PSKV_MIN(dim * sizeof(bits16), PREFETCHED_ROW_BYTES));
}

SPECIALISED void widen_each(const pskv_row_term *terms, size_t count, pskv_dtype dtype, size_t dim)
{
    for (const pskv_row_term *term = terms; term < terms + count; term++) {
        if (term + ROWS_AHEAD < terms + count)
            prefetch_row(term[ROWS_AHEAD].row, dim);
        (dtype == PSKV_FLOAT16 ? widen_float16 : widen_bfloat16)(term->to, term->row, dim);
    }
}

/* The least power of two that brings the row within float16's range. A row of float16 is then never
 * scaled down, and so travels exactly. */
SPECIALISED float scale_for(const single *xs, size_t dim)
{
    int32_t largest = 0;
    for (size_t i = 0; i < dim; i++)
        largest = PSKV_MAX(largest, (int32_t)(pskv_float_to_bits(xs[i]) & INT32_MAX));
    if (!isfinite(pskv_float_from_bits((uint32_t)largest)))
        return 1;
    uint32_t exponent = ((uint32_t)largest + 0x1fff) >> 23;
    return pskv_float_from_bits((PSKV_MAX(exponent, 16) - 15) << 23);
}

SPECIALISED void pack_each(uint8_t *to, size_t stride, const single *xs, size_t count, bool scales,
                           pskv_dtype dtype, size_t dim)
{
    for (; count > 0; count--, to += stride, xs += dim) {
        bits16 *outs = (bits16 *)to;
        const float scale = dtype == PSKV_FLOAT16 && scales ? scale_for(xs, dim) : 1,
                    inverse = 1 / scale;
        VECTORISED
        for (size_t i = 0; i < dim; i++)
            outs[i] = narrow(dtype, dtype == PSKV_FLOAT16 ? inverse * xs[i] : xs[i]);
        if (dtype == PSKV_FLOAT16)
            outs[dim] = pskv_bfloat16_narrow(scale);
    }
}

/* A sum starts from -0, which alone changes nothing that is added to it. */
SPECIALISED void add_each(const pskv_row_term *terms, size_t count, pskv_dtype dtype, size_t dim)
{
    for (const pskv_row_term *term = terms; term < terms + count; term++) {
        if (term + 2 * ROWS_AHEAD < terms + count)
            prefetch_row(term[2 * ROWS_AHEAD].row, dim);
        single *sums = term->to;
        const bits16 *xs = term->row;
        const float weight = (float)term->weight;
        const float scale = dtype == PSKV_FLOAT16 ? pskv_bfloat16_widen(xs[dim]) : 1;
        const uint32_t kept = -(uint32_t)term->adds, sign = ~kept & 0x80000000;
        VECTORISED
        for (size_t i = 0; i < dim; i++)
            sums[i] = pskv_float_from_bits((pskv_float_to_bits(sums[i]) & kept) | sign) +
                      weight * (scale * widen(dtype, xs[i]));
    }
}

/* 16 random bits for an element. Stored rows depend on them, so they must not change. */
SPECIALISED uint32_t draw(uint64_t seed, uint32_t element)
{
    uint32_t x = (uint32_t)seed + element * 0x9e3779b9;
    x = (x ^ x >> 16) * 0x7feb352d ^ (uint32_t)(seed >> 32);
    return (x ^ x >> 15) * 0x846ca68b >> 16;
}

/* Adds the random bits below the last place that is kept, and cuts them off. */
SPECIALISED uint32_t round_magnitude(pskv_dtype dtype, uint32_t magnitude, uint32_t random)
{
    if (dtype == PSKV_BFLOAT16)
        return PSKV_MIN((magnitude + random) >> 16, 0x7f7f);
    const uint32_t least_normal = pskv_float_to_bits(0x1p-14f);
    float small = pskv_float_from_bits(PSKV_MIN(magnitude, least_normal));
    uint32_t subnormal = ((uint32_t)(int32_t)(small * 0x1p40f) + random) >> 16;
    uint32_t normal = (magnitude - ((127u - 15) << 23) + (random >> 3)) >> 13;
    return magnitude < least_normal ? subnormal : PSKV_MIN(normal, 0x7bff);
}

SPECIALISED uint32_t round_element(pskv_dtype dtype, float x, uint32_t random)
{
    uint32_t bits = pskv_float_to_bits(x);
    return round_magnitude(dtype, bits & INT32_MAX, random) | (bits >> 16 & 0x8000);
}

SPECIALISED void round_sound_row(bits16 *outs, const single *xs, uint64_t seed, pskv_dtype dtype,
                                 size_t dim)
{
    size_t first = 0;
    /* In one loop, the 16-bit results would hold the rest to vectors of half the width. */
    for (; first + ROUNDED_AT_ONCE <= dim; first += ROUNDED_AT_ONCE) {
        uint32_t rounded[ROUNDED_AT_ONCE];
        VECTORISED
        for (uint32_t i = 0; i < ROUNDED_AT_ONCE; i++)
            rounded[i] = round_element(dtype, xs[first + i], draw(seed, (uint32_t)first + i));
        VECTORISED
        for (size_t i = 0; i < ROUNDED_AT_ONCE; i++)
            outs[first + i] = (uint16_t)rounded[i];
    }
    VECTORISED
    for (size_t i = first; i < dim; i++)
        outs[i] = (uint16_t)round_element(dtype, xs[i], draw(seed, (uint32_t)i));
}

/* Returns whether a finite element was too large, and so was left out. */
static __attribute__((cold)) bool round_unsound_row(bits16 *outs, const single *xs, uint64_t seed,
                                                    pskv_dtype dtype, size_t dim)
{
    bool overflowed = false;
    for (uint32_t i = 0; i < dim; i++) {
        if (!isfinite(xs[i]))
            outs[i] = narrow(dtype, xs[i]);
        else if (fabsf(xs[i]) > pskv_dtype_largest(dtype))
            overflowed = true;
        else
            outs[i] = (uint16_t)round_element(dtype, xs[i], draw(seed, i));
    }
    return overflowed;
}

SPECIALISED bool round_each(void *const *rows, const single *xs, uint64_t salt, const uint64_t *ids,
                            size_t count, pskv_dtype dtype, size_t dim)
{
    const uint32_t largest = pskv_float_to_bits((float)pskv_dtype_largest(dtype));
    uint64_t seeds[PSKV_ROWS_AT_ONCE];
    for (size_t row = 0; row < count; row++)
        seeds[row] = pskv_mix(salt ^ ids[row]);
    uint32_t unsound = 0;
    for (size_t i = 0; i < count * dim; i++)
        unsound |= largest - (pskv_float_to_bits(xs[i]) & INT32_MAX);
    bool overflowed = false;
    for (size_t row = 0; row < count; row++, xs += dim) {
        if (unsound > INT32_MAX)
            overflowed |= round_unsound_row(rows[row], xs, seeds[row], dtype, dim);
        else
            round_sound_row(rows[row], xs, seeds[row], dtype, dim);
    }
    return overflowed;
}

#define DEFINE_LOOPS(name, dtype)                                                                  \
    static void widen_##name##_rows(const pskv_row_term *terms, size_t count, size_t dim)          \
    {                                                                                              \
        BY_DIM(widen_each, terms, count, dtype);                                                   \
    }                                                                                              \
    static void pack_##name(void *to, size_t stride, const void *rows, size_t count, size_t dim,   \
                            bool scales)                                                           \
    {                                                                                              \
        BY_DIM(pack_each, to, stride, rows, count, scales, dtype);                                 \
    }                                                                                              \
    static void add_##name(const pskv_row_term *terms, size_t count, size_t dim)                   \
    {                                                                                              \
        BY_DIM(add_each, terms, count, dtype);                                                     \
    }                                                                                              \
    static bool round_##name(void *const *to, const void *rows, uint64_t salt,                     \
                             const uint64_t *ids, size_t count, size_t dim)                        \
    {                                                                                              \
        return BY_DIM(round_each, to, rows, salt, ids, count, dtype);                              \
    }                                                                                              \
    const pskv_half_loops PSKV_IN_SET(pskv_##name##_) = {                                          \
        widen_##name, narrow_##name, widen_##name##_rows, pack_##name, add_##name, round_##name};
DEFINE_LOOPS(float16, PSKV_FLOAT16)
DEFINE_LOOPS(bfloat16, PSKV_BFLOAT16)
