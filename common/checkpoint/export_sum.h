/* The checksum of an export, which finds damage but not forgery. It stands before the values, in a
 * file that may go down a pipe. So it is a sum of terms that can be added in any order, and the
 * checkpoint gives the same as its export without being sorted. It is a stored format. */
#pragma once

#include <string.h>

#include "common/checkpoint/checkpoint.h"

static inline uint64_t pskv_export_sum_word(uint64_t word)
{
    __uint128_t product = (__uint128_t)word * UINT64_C(0xbf58476d1ce4e5b9);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* The sum of a row, whose `label` is its id, or of a numbered block of a dense key. Unlike in
 * pskv_hash, no word waits for the one before. */
static inline uint64_t pskv_export_sum_run(uint64_t label, const uint8_t *bytes, size_t size)
{
    const uint64_t step = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t place = pskv_mix(label + step), sum = place, word;
    for (; size >= sizeof word; size -= sizeof word, bytes += sizeof word, place += step) {
        memcpy(&word, bytes, sizeof word);
        sum += pskv_export_sum_word(word ^ place);
    }
    for (word = 0; size > 0; size--)
        word = word << 8 | bytes[size - 1];
    return sum + pskv_export_sum_word(word ^ place);
}

/* The sum of a table's values is that of its rows, in any batches. */
uint64_t pskv_export_sum_rows(const uint64_t *ids, const void *rows, size_t count,
                              size_t row_bytes);
uint64_t pskv_export_sum_dense(const void *values, size_t bytes);
/* Sets `*sum` to that of a saved key's values. A table must have only one layer, and no ttl. */
pskv_status pskv_export_sum_saved(const pskv_checkpoint *checkpoint, size_t key, uint64_t *sum,
                                  pskv_error *error);

/* A key's term of the checksum, from its entry of the metadata and the sum of its values. */
uint64_t pskv_export_sum_key(const char *entry, const char *text, uint64_t values_sum);
/* As the metadata has it. */
pskv_phrase pskv_export_sum_text(uint64_t sum);
