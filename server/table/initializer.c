#include "server/table/initializer.h"

#include <math.h>
#include <string.h>

#include "common/base/random.h"
#include "common/base/stable_hash.h"

/* The C library's logarithm differs in its last bit between releases and processors. This one is
 * good to 1e-12, for x in (0, 1]. */
static double portable_log(double x)
{
    int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < M_SQRT1_2) {
        fraction *= 2;
        exponent--;
    }
    double z = (fraction - 1) / (fraction + 1), square = z * z, series = 0;
    static const double terms[] = {1.0 / 13, 1.0 / 11, 1.0 / 9, 1.0 / 7, 1.0 / 5, 1.0 / 3, 1};
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = series * square + terms[i];
    return 2 * z * series + exponent * M_LN2;
}

/* Marsaglia's polar method. */
static void draw_normal_pair(uint64_t *state, double pair[2])
{
    double radius;
    do {
        uint64_t bits = pskv_random_next(state);
        pair[0] = (double)(bits >> 32) * 0x1p-31 - 1;
        pair[1] = (double)(bits & UINT32_MAX) * 0x1p-31 - 1;
        radius = pair[0] * pair[0] + pair[1] * pair[1];
    } while (radius >= 1 || radius == 0);
    double factor = sqrt(-2 * portable_log(radius) / radius);
    pair[0] *= factor;
    pair[1] *= factor;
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
    double pair[2];
    for (size_t i = 0; i < spec->count; i++) {
        if (i % 2 == 0)
            draw_normal_pair(&state, pair);
        double wide = pair[i % 2] * spec->std;
        float narrow = (float)wide;
        if (spec->dtype == PSKV_FLOAT64)
            row = mempcpy(row, &wide, sizeof wide);
        else
            row = mempcpy(row, &narrow, sizeof narrow);
    }
}
