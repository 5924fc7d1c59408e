/* What a partition is given of a checkpoint. A checkpoint operation's payload is a run of these,
 * written with the codec. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/wire/codec.h"

typedef enum pskv_load_kind {
    PSKV_LOAD_KEY,      /* readies one chunk for the others, and creates its key if need be */
    PSKV_LOAD_ELEMENTS, /* part of an array of a dense chunk, from `offset` bytes into it */
    PSKV_LOAD_ROWS, /* for each: its id, its value, each array of state that it has, uses and age */
    PSKV_LOAD_CANDIDATES, /* each a pskv_saved_candidate */
    PSKV_LOAD_REMOVED,    /* ids, of 64 bits, whose rows are to go */
    PSKV_LOAD_NO_MORE     /* ends a PSKV_ROWS_COMPARED: the rows that did not come are to go */
} pskv_load_kind;

/* What becomes of the rows that a table's chunk has. */
typedef enum pskv_load_mode {
    PSKV_ROWS_DROPPED,
    /* For serving, where they are in use. */
    PSKV_ROWS_KEPT,    /* the loads bring the changes */
    PSKV_ROWS_COMPARED /* the loads bring all rows, and those that are the same cost no memory */
} pskv_load_mode;

typedef struct pskv_load {
    pskv_load_kind kind;
    pskv_saved_key
        saved; /* with its placement, and this chunk's state; reading allocates its name */
    pskv_load_mode mode;
    /* The job's key has more rows than the saved one, and keeps the values of those that it has
     * gained: in a table, those with an id from `saved_rows` on. */
    bool has_grown;
    uint64_t saved_rows;
    uint64_t expected_rows;    /* about how many are to come; or 0 */
    pskv_dropped_rows dropped; /* of the whole table, which its first chunk goes on from */
    uint32_t key, chunk;
    pskv_array array;
    uint64_t offset;
    const void *data; /* borrowed */
    size_t size;
} pskv_load;

void pskv_codec_load(pskv_codec *codec, pskv_load *load);
/* All but what only a coordinator knows. Reading allocates the name. */
void pskv_codec_saved_key(pskv_codec *codec, pskv_saved_key *saved);
