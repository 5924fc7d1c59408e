/* Normal deviates, by Marsaglia's polar method. Stored rows rest on them, so they must not change.
 */
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/tensor/dtype.h"
#include "common/tensor/half.h"
#include "common/tensor/loops.h"

/* Points become deviates so many at a time, whatever rows they are for. */
#define POINTS 128

typedef float single PSKV_ANYWHERE;
typedef uint16_t bits16 PSKV_ANYWHERE;

typedef union real {
    double value;
    uint64_t bits;
} real;

/* The C library's logarithm differs in its last bit between releases and processors. This one is
 * good to 1e-12, for x in [2^-1022, 1]. */
SPECIALISED double portable_log(double x)
{
    /* x is fraction * 2^exponent, with the fraction from sqrt(1/2) to before sqrt(2). */
    const uint64_t bits = (real){x}.bits, one = (real){1}.bits;
    uint64_t biased = (bits - (real){M_SQRT1_2}.bits + one) >> 52;
    double fraction = (real){.bits = bits - (biased << 52) + one}.value;
    double z = (fraction - 1) / (fraction + 1), square = z * z, series = 1.0 / 13;
    series = ((series * square + 1.0 / 11) * square + 1.0 / 9) * square + 1.0 / 7;
    series = ((series * square + 1.0 / 5) * square + 1.0 / 3) * square + 1;
    return 2 * z * series + ((int32_t)biased - 1023) * M_LN2;
}

typedef struct part {
    uint8_t *to;
    size_t count; /* elements */
} part;

typedef struct drawing {
    double xs[POINTS], ys[POINTS];
    part parts[POINTS];
    size_t num_points, num_parts;
} drawing;

/* A point outside the unit circle is overwritten by the next. */
SPECIALISED void draw_points(drawing *self, uint64_t *state, size_t count)
{
    const size_t end = self->num_points + count;
    for (size_t i = self->num_points; i < end;) {
        uint64_t bits = pskv_random_next(state);
        double x = self->xs[i] = (double)(bits >> 32) * 0x1p-31 - 1;
        double y = self->ys[i] = (double)(bits & UINT32_MAX) * 0x1p-31 - 1;
        double radius = x * x + y * y;
        i += (radius < 1) & (radius > 0);
    }
    self->num_points = end;
}

SPECIALISED void write_part(pskv_dtype dtype, uint8_t *to, const double *from, size_t count)
{
    if (dtype == PSKV_FLOAT64)
        memcpy(to, from, count * sizeof *from);
    for (size_t i = 0; dtype == PSKV_FLOAT32 && i < count; i++)
        ((single *)to)[i] = (float)from[i];
    for (size_t i = 0; dtype == PSKV_FLOAT16 && i < count; i++)
        ((bits16 *)to)[i] = pskv_float16_narrow((float)from[i]);
    for (size_t i = 0; dtype == PSKV_BFLOAT16 && i < count; i++)
        ((bits16 *)to)[i] = pskv_bfloat16_narrow((float)from[i]);
}

static void write_parts(drawing *self, pskv_dtype dtype, double std)
{
    double deviates[2 * POINTS];
    for (size_t i = 0; i < self->num_points; i++) {
        double x = self->xs[i], y = self->ys[i], radius = x * x + y * y;
        double factor = sqrt(-2 * portable_log(radius) / radius);
        deviates[2 * i] = x * factor * std;
        deviates[2 * i + 1] = y * factor * std;
    }
    const double *next = deviates;
    for (const part *each = self->parts; each < self->parts + self->num_parts; each++) {
        write_part(dtype, each->to, next, each->count);
        next += each->count + each->count % 2;
    }
    self->num_points = self->num_parts = 0;
}

void PSKV_IN_SET(pskv_draw_normal_)(pskv_dtype dtype, void *const *rows, uint64_t salt,
                                    const uint64_t *ids, size_t count, size_t dim, double std)
{
    const size_t element_bytes = pskv_dtype_size(dtype);
    drawing self;
    self.num_points = self.num_parts = 0;
    for (size_t row = 0; row < count; row++) {
        uint64_t state = pskv_mix(salt ^ pskv_mix(ids[row]));
        for (size_t done = 0, some; done < dim; done += some) {
            some = PSKV_MIN(dim - done, 2 * (POINTS - self.num_points));
            draw_points(&self, &state, (some + 1) / 2);
            self.parts[self.num_parts++] =
                (part){(uint8_t *)rows[row] + done * element_bytes, some};
            if (self.num_points == POINTS)
                write_parts(&self, dtype, std);
        }
    }
    write_parts(&self, dtype, std);
}
