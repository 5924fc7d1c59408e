/* What pooling and its gradient share: the weight of an id in its bag, and a list of terms that is
 * summed whenever it is full. */
#pragma once

#include <math.h>

#include "worker/lib/rows/lookup.h"

typedef struct pskv_term_list {
    const pskv_kernels *kernels;
    const pskv_key_spec *spec;
    size_t count;
    double largest; /* magnitude of any sum so far */
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
} pskv_term_list;

static inline void pskv_term_list_start(pskv_term_list *list, const pskv_kernels *kernels,
                                        const pskv_key_spec *spec)
{
    list->kernels = kernels;
    list->spec = spec;
    list->count = 0;
    list->largest = 0;
}

static inline void pskv_term_list_flush(pskv_term_list *list)
{
    list->largest = fmax(list->largest, pskv_kernels_add_rows(list->kernels, list->spec->dtype,
                                                              list->terms, list->count,
                                                              list->spec->count));
    list->count = 0;
}

static inline void pskv_term_list_add(pskv_term_list *list, pskv_row_term term)
{
    list->terms[list->count] = term;
    if (++list->count == PSKV_ROWS_AT_ONCE)
        pskv_term_list_flush(list);
}

/* What the sum of a bag is divided by; 0 for the mean of nothing. */
static inline uint32_t pskv_bag_divisor(const pskv_lookup_feature *feature, uint32_t start,
                                        uint32_t end)
{
    if (feature->pooling != PSKV_POOL_MEAN)
        return 1;
    uint32_t count = end - start;
    for (uint32_t i = start; feature->has_padding && i < end; i++)
        count -= feature->places[i] == PSKV_NO_PLACE;
    return count;
}

static inline double pskv_id_weight(const pskv_lookup_feature *feature, uint32_t index)
{
    if (!feature->weights)
        return 1;
    return feature->table->spec->dtype == PSKV_FLOAT32 ? ((const float *)feature->weights)[index]
                                                       : ((const double *)feature->weights)[index];
}
