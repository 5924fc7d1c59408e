/* The mean and spread of a stream of values, for standardising features. Start from zeroes. */
#pragma once

#include <math.h>

typedef struct pskv_moments {
    double count, mean, squares; /* `squares` sums the squared distances from the mean */
} pskv_moments;

/* Welford's update, which stays accurate for large values that hardly differ. NaN is left out. */
static inline void pskv_moments_add(pskv_moments *m, double value, double times)
{
    if (isnan(value) || times == 0)
        return;
    double gap = value - m->mean;
    m->count += times;
    m->mean += gap * times / m->count;
    m->squares += times * gap * (value - m->mean);
}

/* One over the standard deviation, or 0 if the values do not vary. */
static inline float pskv_moments_scale(const pskv_moments *m)
{
    float scale = (float)sqrt(m->count / m->squares);
    return isfinite(scale) ? scale : 0;
}
