#include "server/table/initializer.h"

#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "common/tensor/half.h"

/* So many are drawn at a time, by loops with no branch that depends on a draw. */
#define PAIRS 32

typedef union real {
    double value;
    int64_t bits;
} real;

/* The C library's logarithm differs in its last bit between releases and processors. This one is
 * good to 1e-12, for x in [2^-1022, 1]. */
static double portable_log(real x)
{
    /* x is fraction * 2^exponent, with the fraction from sqrt(1/2) to before sqrt(2). */
    int64_t exponent = (x.bits - (real){M_SQRT1_2}.bits) >> 52;
    double fraction = (real){.bits = x.bits - exponent * (INT64_C(1) << 52)}.value;
    double z = (fraction - 1) / (fraction + 1), square = z * z, series = 1.0 / 13;
    series = ((series * square + 1.0 / 11) * square + 1.0 / 9) * square + 1.0 / 7;
    series = ((series * square + 1.0 / 5) * square + 1.0 / 3) * square + 1;
    return 2 * z * series + (double)exponent * M_LN2;
}

/* Marsaglia's polar method. A point outside the unit circle is overwritten by the next. */
static void draw_normal_pairs(uint64_t *state, double std, size_t count, double pairs[][2])
{
    real radii[PAIRS];
    for (size_t i = 0; i < count;) {
        uint64_t bits = pskv_random_next(state);
        double x = pairs[i][0] = (double)(bits >> 32) * 0x1p-31 - 1;
        double y = pairs[i][1] = (double)(bits & UINT32_MAX) * 0x1p-31 - 1;
        double radius = radii[i].value = x * x + y * y;
        i += (radius < 1) & (radius > 0);
    }
    double logs[PAIRS];
    for (size_t i = 0; i < count; i++)
        logs[i] = portable_log(radii[i]);
    for (size_t i = 0; i < count; i++) {
        double factor = sqrt(-2 * logs[i] / radii[i].value);
        pairs[i][0] = pairs[i][0] * factor * std;
        pairs[i][1] = pairs[i][1] * factor * std;
    }
}

uint64_t pskv_fill_salt(const pskv_key_spec *spec)
{
    return pskv_mix(pskv_hash(spec->name, strlen(spec->name)) + pskv_mix(spec->seed));
}

void pskv_fill_row(const pskv_key_spec *spec, uint64_t salt, uint64_t id, void *row)
{
    if (spec->fill == PSKV_INIT_ZEROS) {
        memset(row, 0, pskv_key_row_bytes(spec));
        return;
    }
    uint64_t state = pskv_mix(salt ^ pskv_mix(id));
    for (size_t left = spec->count, count; left > 0; left -= count) {
        double pairs[PAIRS][2];
        count = PSKV_MIN(left, 2 * PAIRS);
        draw_normal_pairs(&state, spec->std, (count + 1) / 2, pairs);
        if (spec->dtype == PSKV_FLOAT64) {
            row = mempcpy(row, pairs, count * sizeof(double));
            continue;
        }
        for (size_t i = 0; spec->dtype == PSKV_FLOAT32 && i < count; i++)
            row = mempcpy(row, &(float){(float)pairs[i / 2][i % 2]}, sizeof(float));
        for (size_t i = 0; spec->dtype == PSKV_FLOAT16 && i < count; i++)
            row = mempcpy(row, &(uint16_t){pskv_float16_narrow((float)pairs[i / 2][i % 2])}, 2);
        for (size_t i = 0; spec->dtype == PSKV_BFLOAT16 && i < count; i++)
            row = mempcpy(row, &(uint16_t){pskv_bfloat16_narrow((float)pairs[i / 2][i % 2])}, 2);
    }
}
