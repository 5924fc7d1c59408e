/* Copying a partition to a new backup, chunk by chunk, while it goes on serving. A chunk is paused
 * only until its task ends, and a table's is copied in many such turns. */
#pragma once

#include "server/replica/primary.h"

/* Start from zeroes. */
typedef struct pskv_fill_state {
    size_t id;      /* of the key that it has come to */
    uint32_t index; /* of the chunk in that key */
    bool found_any; /* in this pass over the keys; new ones may appear behind it */
    uint32_t row;
    uint64_t rows_sent;
} pskv_fill_state;

typedef enum pskv_fill_result {
    PSKV_FILL_WAITS,
    PSKV_FILL_WENT_ON,
    PSKV_FILL_DONE
} pskv_fill_result;

/* Logs about one burst of snapshots. */
pskv_fill_result pskv_fill_step(pskv_fill_state *fill, pskv_partition *partition,
                                pskv_leader *leader, uint32_t epoch);
/* Lets a paused chunk go on. */
void pskv_fill_abandon(const pskv_fill_state *fill, pskv_partition *partition);
