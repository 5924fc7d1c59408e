/* Blocks of bytes that are written once and then read in any order. They stay in memory up to a
 * limit, and go on in a nameless temporary file. Start from zeroes and the limit. */
#pragma once

#include <stdbool.h>

#include "worker/data/io/byte_vector.h"

typedef struct pskv_spool {
    uint64_t memory_bytes;
    pskv_byte_vector tail; /* the blocks that are not in the file */
    pskv_byte_vector ends; /* uint64_t: where each block ends */
    uint64_t file_bytes;
    bool has_file;
    int fd;
} pskv_spool;

static inline uint64_t pskv_spool_count(const pskv_spool *spool)
{
    return spool->ends.size / sizeof(uint64_t);
}

pskv_status pskv_spool_add(pskv_spool *spool, const pskv_byte_vector *block, pskv_error *error);
/* Appends block number `index` to `to`. */
pskv_status pskv_spool_read(const pskv_spool *spool, uint64_t index, pskv_byte_vector *to,
                            pskv_error *error);
void pskv_spool_free(pskv_spool *spool);
