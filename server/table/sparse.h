/* The arithmetic of tables. These functions touch only their arguments, so any thread may run
 * them. A record is a row's id followed by its elements; nothing need be aligned. */
#pragma once

#include "server/dense/update.h"
#include "server/table/rows.h"

/* Sums the records of the terms by id, in the terms' order, divides a weighted sum by
 * `total_weight`, and applies the rule to those rows. With `vet`, a sum that is not finite changes
 * nothing and gives false. */
bool pskv_sparse_update(pskv_row_store *store, const pskv_sum *sum, double total_weight,
                        const pskv_optimizer *optimizer, bool vet);
/* Writes the rows of `count` ids. Without `create`, it changes nothing, and a missing row reads as
 * it would be created. */
void pskv_sparse_read(pskv_row_store *store, const uint8_t *ids, size_t count, bool create,
                      uint8_t *rows);
/* Sets rows to the values of `count` records. */
void pskv_sparse_set(pskv_row_store *store, const uint8_t *records, size_t count);
