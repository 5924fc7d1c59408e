/* Notices a column whose numbers differ, but hardly do in float32, as the Unix times of one minute.
 * Standardising cannot bring back what rounding took. */
#pragma once

#include <math.h>

#include "worker/data/io/text.h"

/* The range of one column's numbers as written. All fields are doubles, so that workers can take
 * the maximum of each. Nothing changes once `is_wide` is set, which most columns reach in their
 * first rows. */
typedef struct pskv_csv_rounding {
    double highest, negated_lowest, last;
    double has_merged; /* two different numbers became one float32 */
    double is_wide;    /* the range spans so many float32 that rounding hardly matters */
} pskv_csv_rounding;
#define PSKV_CSV_ROUNDING_INIT ((pskv_csv_rounding){-INFINITY, -INFINITY, NAN, 0, 0})

/* `value` is the finite number that was read from `field`. */
void pskv_csv_rounding_add(pskv_csv_rounding *rounding, pskv_text_span field, float value);
bool pskv_csv_rounding_wipes_out(const pskv_csv_rounding *rounding);
