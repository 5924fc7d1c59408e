/* A lookup's rows as its loops read them. Those of a 16-bit table are widened first, one table at a
 * time, so that they stay in the cache. */
#pragma once

#include "worker/lib/rows/lookup.h"

typedef struct pskv_wide_rows {
    const pskv_lookup *lookup;
    pskv_buffer *buffer;            /* NULL if no table has 16 bits */
    const pskv_lookup_table *table; /* whose rows it has */
} pskv_wide_rows;

/* For a lookup that has its rows. Clear it after success. */
pskv_status pskv_wide_rows_init(pskv_wide_rows *self, const pskv_lookup *lookup, pskv_error *error);
void pskv_wide_rows_clear(pskv_wide_rows *self);
/* By place, until the next call. */
const void *const *pskv_wide_rows_of(pskv_wide_rows *self, const pskv_lookup_table *table);
