/* Copying a partition to a new backup, chunk by chunk, while it goes on serving. */
#pragma once

#include "server/partition/copy.h"

/* Start from zeroes. */
typedef struct pskv_resync {
    size_t id;      /* of the key that it has come to */
    uint32_t index; /* of the chunk in that key */
    bool found_any; /* in this pass over the keys; new ones may appear behind it */
} pskv_resync;

/* The next step of the copy, which is the caller's; or empty when all is copied in this epoch. */
pskv_slice pskv_resync_next(pskv_resync *resync, pskv_partition *partition, uint32_t epoch);
