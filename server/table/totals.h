/* Summing the pushes to a table by id, in the wide dtype. A push is a list of records, and a
 * partial sum one of wide records; nothing need be aligned. */
#pragma once

#include "common/base/id_set.h"
#include "server/store/store.h"

/* The total of each distinct id of some terms. Set the first two fields, and leave the rest zero.
 */
typedef struct pskv_totals {
    size_t stride;    /* of the slots, whose last bytes are a wide row */
    bool fills_slots; /* even for an id with one record */
    pskv_id_set ids;
    pskv_buffer *buffer; /* with a slot for each id by its number, and a spare */
    const void **rows;   /* where each total is: in its slot, or in its only record */
} pskv_totals;

/* Sums in the terms' order, and borrows them until it is cleared. False when memory is refused.
 * Either way, call pskv_totals_clear. */
bool pskv_totals_make(pskv_totals *self, const pskv_key_spec *spec, const pskv_kernels *kernels,
                      const pskv_terms *terms);
void pskv_totals_clear(pskv_totals *self);
/* The result is the caller's, and has no owner when memory is refused. */
pskv_slice pskv_totals_partial_sum(const pskv_key_spec *spec, const pskv_kernels *kernels,
                                   const pskv_terms *terms);
