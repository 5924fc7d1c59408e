/* The checksum of an export, which finds damage but not forgery. It stands before the values, in a
 * file that may go down a pipe. So it is a sum of terms that can be added in any order, and the
 * checkpoint gives the same as its export without being sorted. It is a stored format. */
#pragma once

#include "common/checkpoint/checkpoint.h"

/* The term for an entry of the metadata. */
uint64_t pskv_export_sum_entry(const char *name, const char *text);
/* Adds the term for a key's values to `*sum`. The row of `padding_id`, which may be NULL, counts as
 * zeros. */
pskv_status pskv_export_sum_key(const pskv_checkpoint *checkpoint, size_t key,
                                const uint64_t *padding_id, uint64_t *sum, pskv_error *error);
/* As the metadata has it. */
pskv_phrase pskv_export_sum_text(uint64_t sum);
