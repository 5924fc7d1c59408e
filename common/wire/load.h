/* What a worker that restores a checkpoint sends to a partition. A checkpoint operation's payload
 * is a run of these, written with the codec. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/wire/codec.h"

typedef enum pskv_load_kind {
    PSKV_LOAD_KEY,      /* creates the key, or empties it, with `saved` and its placement */
    PSKV_LOAD_ELEMENTS, /* part of an array of a dense chunk, from `offset` bytes into it */
    PSKV_LOAD_ROWS, /* for each: its id, its value, each array of state that it has, uses and age */
    PSKV_LOAD_CANDIDATES /* each a pskv_saved_candidate; they come after all rows */
} pskv_load_kind;

typedef struct pskv_load {
    pskv_load_kind kind;
    pskv_saved_key saved; /* reading allocates its name */
    /* The job's key has more rows than the saved one, and keeps the values of those that it has
     * gained: in a table, those with an id from `saved_rows` on. */
    bool has_grown;
    uint64_t saved_rows;
    pskv_dropped_rows dropped; /* of the whole table, which its first chunk goes on from */
    uint32_t key, chunk;
    pskv_array array;
    uint64_t offset;
    const void *data; /* borrowed */
    size_t size;
} pskv_load;

void pskv_codec_load(pskv_codec *codec, pskv_load *load);
