#include "worker/data/formats/csv/rounding.h"

#include "worker/data/io/number.h"

/* Both are relative to a number's size. NARROW_RANGE is 8 to 16 steps of float32. NOISE is what
 * arithmetic in doubles leaves between numbers that were meant to be equal. */
#define NARROW_RANGE 0x1p-20f
#define NOISE 0x1p-48

static bool are_merged(double a, double b)
{
    return (float)a == (float)b && fabs(a - b) > NOISE * fabs(a);
}

static bool is_wide(const pskv_csv_rounding *r)
{
    float highest = (float)r->highest, lowest = (float)-r->negated_lowest;
    return highest - lowest > NARROW_RANGE * fabsf(highest);
}

void pskv_csv_rounding_add(pskv_csv_rounding *r, pskv_text_span field, float value)
{
    double number = pskv_number_as_double(field.text, field.text + field.size, value);
    r->highest = fmax(r->highest, number);
    r->negated_lowest = fmax(r->negated_lowest, -number);
    r->has_merged = r->has_merged || are_merged(number, r->last);
    r->last = number;
    r->is_wide = is_wide(r);
}

bool pskv_csv_rounding_wipes_out(const pskv_csv_rounding *r)
{
    return !is_wide(r) && (r->has_merged || are_merged(r->highest, -r->negated_lowest));
}
