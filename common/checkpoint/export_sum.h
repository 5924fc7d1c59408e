/* The checksum of an export, which finds damage but not forgery. It stands before the values, in a
 * file that may go down a pipe. So it is a sum of terms that can be added in any order, and the
 * checkpoint gives the same as its export without being sorted. It is a stored format. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* The sum of a table's values is that of its rows, in any batches. */
uint64_t pskv_export_sum_rows(const uint64_t *ids, const void *rows, size_t count,
                              size_t row_bytes);
uint64_t pskv_export_sum_dense(const void *values, size_t bytes);
/* Sets `*sum` to that of a saved key's values. The row of `padding_id`, which may be NULL, counts
 * as zeros. */
pskv_status pskv_export_sum_saved(const pskv_checkpoint *checkpoint, size_t key,
                                  const uint64_t *padding_id, uint64_t *sum, pskv_error *error);

/* A key's term of the checksum, from its entry of the metadata and the sum of its values. */
uint64_t pskv_export_sum_key(const char *entry, const char *text, uint64_t values_sum);
/* As the metadata has it. */
pskv_phrase pskv_export_sum_text(uint64_t sum);
