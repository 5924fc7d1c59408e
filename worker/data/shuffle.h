/* A shard in shuffled order, in bounded memory.
 *
 * The dataset is cut into small blocks, which are permuted and dealt to the shards. A reader fills
 * a window with many of its blocks, which come from all over the files, and shuffles the records in
 * it. Its share of the sequential files is first copied into blocks of a spool. */
#pragma once

#include "worker/data/io/spool.h"
#include "worker/data/record_cursor.h"

/* The shuffle owns all its pointers but `cursor`. */
typedef struct pskv_shuffle {
    pskv_record_cursor *cursor;
    pskv_shard_options shard;
    bool prepared;
    uint64_t *starts;     /* of each file and after the last, with sequential files left out */
    uint64_t block_units; /* a block's length, in the unit of the files' extents */
    uint64_t all_blocks, own_blocks;
    pskv_spool spool;
    pskv_byte_vector window; /* entries, each followed by its bytes */
    pskv_byte_vector order;  /* size_t: where they lie in the window */
    uint64_t next_block;
    /* The position: the block with which the window begins, and how many records of it are read. */
    uint64_t first_block, taken;
    bool loaded;
} pskv_shuffle;

/* Reads nothing yet. `first_block` and `taken` are 0, or a position that was reached before. */
pskv_shuffle pskv_shuffle_start(pskv_record_cursor *cursor, const pskv_shard_options *shard,
                                uint64_t first_block, uint64_t taken);
/* Sets `*data` to NULL at the end of the shard. The bytes last until the next call. */
pskv_status pskv_shuffle_next(pskv_shuffle *shuffle, pskv_record_entry *entry, const char **data,
                              pskv_error *error);
void pskv_shuffle_free(pskv_shuffle *shuffle);
