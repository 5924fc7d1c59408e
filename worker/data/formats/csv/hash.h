/* The ids of hashed CSV features. They are the same on every host and in every release. */
#pragma once

#include "common/base/random.h"
#include "worker/data/formats/csv/syntax.h"

/* `place` counts the features from 0. */
static inline uint64_t pskv_csv_hash_column(size_t place)
{
    return pskv_mix(place + 1);
}

/* Turns `*id` from the column's id into that of this category in the column. Spellings that depend
 * only on what wrote the file give one id: quotes, 7 and 7.0, true and 1, and all that mean
 * "missing". */
pskv_status pskv_csv_hash_category(const pskv_csv_dialect *dialect, pskv_text_span field,
                                   bool quoted, pskv_byte_vector *scratch, uint64_t *id,
                                   pskv_error *error);
