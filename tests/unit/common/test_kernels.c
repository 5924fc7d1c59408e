#include <stdio.h>

#include "common/base/memory.h"
#include "common/tensor/half.h"
#include "common/tensor/loops.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/unit.h"

static const pskv_dtype halves[] = {PSKV_FLOAT16, PSKV_BFLOAT16};

static void sets_are_chosen_by_name(void)
{
    const pskv_kernels *set, *best = pskv_kernels_select("auto"), *last = NULL;
    for (size_t cursor = 0; (set = next_set(&cursor)); last = set) {
        printf("%s ", pskv_kernels_name(set));
        CU_ASSERT(pskv_kernels_select(pskv_kernels_name(set)) == set);
    }
    CU_ASSERT(best && best == last);
    CU_ASSERT_STRING_EQUAL(pskv_kernels_name(pskv_kernels_select("portable")), "portable");
    CU_ASSERT(!pskv_kernels_select("sse9") && !pskv_kernels_select(""));
    CU_ASSERT(!pskv_kernels_select("neon") || !pskv_kernels_select("avx2"));
}

static void every_half_widens_exactly(void)
{
    static uint16_t all[65536];
    static uint32_t first[65536], wide[65536];
    for (size_t i = 0; i < 65536; i++)
        all[i] = (uint16_t)i;
    for (size_t d = 0; d < 2; d++) {
        pskv_kernels_widen(pskv_kernels_select("portable"), halves[d], first, all, 65536);
        for (size_t i = 0; i < 65536; i++) {
            float expected = (float)half_decode(halves[d], all[i]);
            CU_ASSERT_FATAL(isnan(expected) ? isnan(pskv_float_from_bits(first[i]))
                                            : first[i] == pskv_float_to_bits(expected));
        }
        const pskv_kernels *set;
        for (size_t cursor = 0; (set = next_set(&cursor));) {
            pskv_kernels_widen(set, halves[d], wide, all, 65536);
            CU_ASSERT(memcmp(wide, first, sizeof wide) == 0);
        }
    }
}

/* Whole, and again in runs too short for any vector. */
static void check_narrowing(pskv_dtype dtype, const uint32_t *wide, size_t count)
{
    uint16_t *expected = pskv_memory_new(count, 2), *got = pskv_memory_new(count, 2);
    for (size_t i = 0; i < count; i++)
        expected[i] = half_encode(dtype, pskv_float_from_bits(wide[i]));
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));) {
        pskv_kernels_narrow(set, dtype, got, wide, count);
        CU_ASSERT(memcmp(got, expected, count * 2) == 0);
        memset(got, 0xff, count * 2);
        for (size_t i = 0; i < count; i += 3)
            pskv_kernels_narrow(set, dtype, got + i, wide + i, PSKV_MIN(count - i, 3));
        CU_ASSERT(memcmp(got, expected, count * 2) == 0);
    }
    free(expected);
    free(got);
}

static void narrowing_rounds_at_every_boundary(void)
{
    static uint32_t wide[0x8000 * 8];
    for (size_t d = 0; d < 2; d++) {
        size_t count = 0;
        for (unsigned bits = 0; bits < half_infinity(halves[d]); bits++) {
            double low = half_magnitude(halves[d], bits);
            double high = half_magnitude(halves[d], bits + 1);
            uint32_t tie = pskv_float_to_bits((float)((low + high) / 2));
            const uint32_t cases[] = {pskv_float_to_bits((float)low), tie - 1, tie, tie + 1};
            for (size_t i = 0; i < 8; i++)
                wide[count++] = cases[i / 2] | (i % 2 ? 0x80000000u : 0);
        }
        check_narrowing(halves[d], wide, count);
    }
}

static void narrowing_handles_any_float(void)
{
    static uint32_t wide[50000] = {0x7f800000, 0xff800000, 0x7f800001, 0xff800001, 0x7fffffff,
                                   0xffffffff, 0x7f7fffff, 0xff7fffff, 0x00000001, 0x80000001};
    uint64_t seed = 1;
    fill_bits(wide + 10, sizeof wide - 10 * sizeof *wide, &seed);
    for (size_t d = 0; d < 2; d++)
        check_narrowing(halves[d], wide, PSKV_COUNT(wide));
}

static void max_abs_finds_any_position(void)
{
    static const double planted[] = {-3.5, 2, INFINITY, -INFINITY, NAN, -NAN};
    uint64_t seed = 2;
    for (int round = 0; round < 2000; round++) {
        pskv_dtype dtype = PSKV_FLOAT32 + pskv_random_below(&seed, 4);
        size_t count = pskv_random_below(&seed, 200), kind = pskv_random_below(&seed, 8);
        void *data = odd_new(count * pskv_dtype_size(dtype), &seed);
        fill_ordinary(dtype, data, count, &seed);
        if (count && kind < PSKV_COUNT(planted))
            element_set(dtype, data, pskv_random_below(&seed, count), planted[kind]);
        double expected = 0;
        for (size_t i = 0; i < count; i++) {
            double x = element_get(dtype, data, i);
            expected = fmax(expected, isnan(x) ? INFINITY : fabs(x));
        }
        const pskv_kernels *set;
        for (size_t cursor = 0; (set = next_set(&cursor));)
            CU_ASSERT_FATAL(pskv_kernels_max_abs(set, dtype, data, count) == expected);
        odd_free(data);
    }
    const int32_t like_nan = 0x7fffffff;
    CU_ASSERT(pskv_kernels_max_abs(pskv_kernels_select("auto"), PSKV_INT32, &like_nan, 1) == 0);
}

static void copy_touches_exactly_its_bytes(void)
{
    static _Alignas(4096) char from[8192], to[8192], expected[8192];
    uint64_t seed = 3;
    fill_bits(from, sizeof from, &seed);
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));) {
        pskv_kernels_copy(set, NULL, NULL, 0);
        for (int round = 0; round < 2000; round++) {
            size_t source = pskv_random_below(&seed, 128), target = pskv_random_below(&seed, 128);
            size_t size = pskv_random_below(&seed, 8000);
            memset(to, 0, sizeof to);
            memset(expected, 0, sizeof expected);
            memcpy(expected + target, from + source, size);
            /* The processor decides which of these the public calls use. */
            void (*const copies[])(void *, const void *, size_t) = {set->copy, set->stream,
                                                                    set->copy_ahead};
            if (round % 5 < 3)
                copies[round % 5](to + target, from + source, size);
            else
                (round % 2 ? pskv_kernels_copy : pskv_kernels_stream)(set, to + target,
                                                                      from + source, size);
            pskv_kernels_settle();
            CU_ASSERT_FATAL(memcmp(to, expected, sizeof to) == 0);
        }
    }
}

static void every_set_gives_the_digest_that_positions_store(void)
{
    uint8_t bytes[301];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i * i + 7);
    for (size_t size = 0; size < sizeof bytes; size++) {
        uint64_t expected = 0;
        for (size_t at = 0; at < size; at += 8) {
            uint64_t x = 0;
            memcpy(&x, bytes + 1 + at, PSKV_MIN(size - at, sizeof x));
            x ^= (at / 8 + 1) * UINT64_C(0x9e3779b97f4a7c15);
            expected += x + (x & UINT32_MAX) * (x >> 32);
        }
        const pskv_kernels *set;
        for (size_t cursor = 0; (set = next_set(&cursor));)
            CU_ASSERT_FATAL(pskv_kernels_digest(set, bytes + 1, size) == expected);
    }
}

UNIT_CASES(UNIT_CASE(every_set_gives_the_digest_that_positions_store),
           UNIT_CASE(sets_are_chosen_by_name), UNIT_CASE(every_half_widens_exactly),
           UNIT_CASE(narrowing_rounds_at_every_boundary), UNIT_CASE(narrowing_handles_any_float),
           UNIT_CASE(max_abs_finds_any_position), UNIT_CASE(copy_touches_exactly_its_bytes))
