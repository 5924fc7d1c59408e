/* The loops over 16-bit rows, in every instruction set. */
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/tensor/dtype.h"
#include "common/tensor/half.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/unit.h"

static const pskv_dtype dtypes[] = {PSKV_FLOAT16, PSKV_BFLOAT16};

static float widen(pskv_dtype dtype, uint16_t bits)
{
    return dtype == PSKV_FLOAT16 ? pskv_float16_widen(bits) : pskv_bfloat16_widen(bits);
}

static bool round_row(const pskv_kernels *set, pskv_dtype dtype, uint16_t *to, const float *row,
                      uint64_t seed, size_t dim)
{
    return pskv_kernels_round_rows(set, dtype, &(void *){to}, row, 0, &seed, 1, dim);
}

/* Rows of every finite number, and of those a random part of the way to the next. */
static void rounding_gives_a_neighbour_and_the_same_in_every_set(void)
{
    static const size_t dims[] = {1, 7, 16, 32, 64, 101};
    const pskv_kernels *portable = pskv_kernels_select("portable"), *set;
    uint64_t random = 1;
    for (size_t d = 0; d < PSKV_COUNT(dtypes) * PSKV_COUNT(dims); d++) {
        pskv_dtype dtype = dtypes[d % 2];
        size_t dim = dims[d / 2], largest = dtype == PSKV_FLOAT16 ? 0x7bff : 0x7f7f;
        for (size_t first = 0; first < 2 * largest; first += dim) {
            float row[101];
            uint16_t below[101], expected[101], got[101];
            for (size_t i = 0; i < dim; i++) {
                below[i] =
                    (uint16_t)((first + i) / 2 % largest | (pskv_random_next(&random) & 0x8000));
                double low = widen(dtype, below[i]), high = widen(dtype, below[i] + 1);
                row[i] =
                    (float)((first + i) % 2 ? low + (high - low) * pskv_random_unit(&random) : low);
            }
            CU_ASSERT_FATAL(!round_row(portable, dtype, expected, row, random, dim));
            for (size_t i = 0; i < dim; i++)
                CU_ASSERT_FATAL(expected[i] == below[i] ||
                                ((first + i) % 2 && expected[i] == below[i] + 1));
            for (size_t cursor = 0; (set = next_set(&cursor));)
                CU_ASSERT_FATAL(!round_row(set, dtype, got, row, random, dim) &&
                                memcmp(got, expected, dim * sizeof *got) == 0);
        }
    }
}

/* In each place of a row, and with no bond between neighbours: within five standard deviations. */
static void rounding_keeps_the_mean(void)
{
    enum {
        DIM = 16,
        TRIALS = 20000
    };
    static const uint16_t belows[] = {0, 3, 0x3c00, 0xbfff, 0x7000};
    static const double parts[] = {1.0 / 256, 0.25, 0.5, 0.875};
    for (size_t c = 0; c < 2 * PSKV_COUNT(belows) * PSKV_COUNT(parts); c++) {
        pskv_dtype dtype = dtypes[c % 2];
        uint16_t below = belows[c / 2 % PSKV_COUNT(belows)], got[DIM];
        double part = parts[c / 2 / PSKV_COUNT(belows)], ups[DIM] = {0}, pairs[DIM] = {0};
        double low = widen(dtype, below), high = widen(dtype, below + 1);
        float row[DIM];
        for (size_t i = 0; i < DIM; i++)
            row[i] = (float)(low + (high - low) * part);
        for (uint64_t trial = 0; trial < TRIALS; trial++) {
            round_row(pskv_kernels_select("auto"), dtype, got, row, pskv_mix(trial), DIM);
            for (size_t i = 0; i < DIM; i++) {
                ups[i] += got[i] != below;
                pairs[i] += got[i] != below && got[(i + 1) % DIM] != below;
            }
        }
        for (size_t i = 0; i < DIM; i++) {
            CU_ASSERT(fabs(ups[i] - TRIALS * part) < 5 * sqrt(TRIALS * part * (1 - part)));
            CU_ASSERT(fabs(pairs[i] - TRIALS * part * part) < 5 * sqrt(TRIALS) * part + 2);
        }
    }
}

static void rounding_makes_nothing_infinite(void)
{
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));) {
        for (uint64_t seed = 0; seed < 200; seed++) {
            pskv_dtype dtype = dtypes[seed % 2];
            float most = (float)pskv_dtype_largest(dtype);
            float row[] = {most, -most, 1, INFINITY, NAN, nextafterf(most, INFINITY)};
            uint16_t got[] = {0, 0, 0, 0, 0, 77};
            CU_ASSERT(!round_row(set, dtype, got, row, pskv_mix(seed), 2));
            CU_ASSERT(isfinite(widen(dtype, got[0])) && got[1] == (got[0] | 0x8000));
            CU_ASSERT(!round_row(set, dtype, got, row, pskv_mix(seed), 5));
            CU_ASSERT(round_row(set, dtype, got, row, pskv_mix(seed), 6));
            CU_ASSERT(widen(dtype, got[2]) == 1 && isinf(widen(dtype, got[3])) &&
                      isnan(widen(dtype, got[4])) && got[5] == 77);
        }
    }
}

typedef struct wide_record {
    float row[2];
} wide_record;

static wide_record send(const pskv_kernels *set, pskv_dtype dtype, wide_record given)
{
    uint16_t sent[3];
    wide_record got = {{NAN, NAN}};
    pskv_kernels_pack_rows(set, dtype, sent, sizeof sent, given.row, 1, 2, true);
    pskv_kernels_add_packed_rows(set, dtype, &(pskv_row_term){got.row, sent, .weight = 1}, 1, 2);
    return got;
}

static void a_gradient_travels_with_its_dtypes_precision_at_any_size(void)
{
    const pskv_kernels *set;
    uint64_t random = 2;
    for (size_t cursor = 0; (set = next_set(&cursor));) {
        for (uint16_t bits = 0; bits < 0x7c00; bits++) {
            wide_record exact = {{pskv_float16_widen(bits), -0x1p-24f}};
            wide_record got = send(set, PSKV_FLOAT16, exact);
            CU_ASSERT_FATAL(got.row[0] == exact.row[0] && got.row[1] == exact.row[1]);
            float size = ldexpf(1 + (float)pskv_random_unit(&random), bits % 240 - 120);
            got = send(set, dtypes[bits % 2], (wide_record){.row = {size, -size / 3}});
            float error = bits % 2 ? 0x1p-8f : 0x1p-11f;
            CU_ASSERT_FATAL(fabsf(got.row[0] / size - 1) <= error &&
                            fabsf(got.row[1] / (size / 3) + 1) <= error);
        }
    }
}

UNIT_CASES(UNIT_CASE(rounding_gives_a_neighbour_and_the_same_in_every_set),
           UNIT_CASE(rounding_keeps_the_mean), UNIT_CASE(rounding_makes_nothing_infinite),
           UNIT_CASE(a_gradient_travels_with_its_dtypes_precision_at_any_size))
