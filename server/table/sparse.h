/* The arithmetic of tables. A record is a row's id followed by its elements; nothing need be
 * aligned. A partial sum is a list of records too. */
#pragma once

#include "server/store/store.h"
#include "server/table/rows.h"

/* With `index` 0 the partial sum, which may be empty, and then each of the list. */
static inline pskv_term pskv_sparse_term(const pskv_terms *terms, size_t index)
{
    return index ? terms->list[index - 1]
                 : (pskv_term){terms->partial.data, .weight = 1, .size = terms->partial.size};
}

/* How many items of `stride` bytes the terms have. */
size_t pskv_sparse_count(const pskv_terms *terms, size_t stride);
/* Sums the records by id, in the terms' order. The result is the caller's, and has no owner when
 * memory is refused. */
pskv_slice pskv_sparse_sum(const pskv_key_spec *spec, const pskv_kernels *kernels,
                           const pskv_terms *terms);
/* Applies the rule to the rows of that sum. False, with nothing changed, if it was to be checked
 * and is not finite. */
bool pskv_sparse_update(pskv_row_store *store, const pskv_kernels *kernels,
                        const pskv_update *update);
/* Writes the rows of `count` ids. Without `create`, it changes nothing, and a missing row reads as
 * it would be created. */
void pskv_sparse_read(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                      size_t count, bool create, uint8_t *out);
/* Sets rows to the values of `count` records. */
void pskv_sparse_set(pskv_row_store *store, const uint8_t *records, size_t count);
