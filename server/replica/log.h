/* The log that a primary sends to its backup: all that it was given or has decided, in order. A
 * message carries a run of entries, and the payload of the last. */
#pragma once

#include "common/wire/codec.h"

typedef enum pskv_entry_kind {
    /* These belong to the next entry of the other kinds. */
    PSKV_ENTRY_GRANT, /* of `value` bytes, to `key` and `chunk` */
    PSKV_ENTRY_PART,  /* `bytes` of a copy whose size is `value` */

    PSKV_ENTRY_MESSAGE, /* a worker's batch or checkpoint operation; `bytes` is its header */
    PSKV_ENTRY_LOADS,   /* that the primary has read from files; they are the payload */
    PSKV_ENTRY_ROSTER,  /* its number is `value`, its generation `key`, its payload `bytes` */
    /* Decisions on the round of `key` and `chunk`. */
    PSKV_ENTRY_DEFER, /* for the rank `value` */
    PSKV_ENTRY_SUM,
    /* Filling a new backup. The first two have a copy. */
    PSKV_ENTRY_WORKERS,
    PSKV_ENTRY_CHUNK, /* from its last step on, the other entries count for the chunk */
    PSKV_ENTRY_WHOLE
} pskv_entry_kind;

typedef struct pskv_entry {
    pskv_entry_kind kind;
    uint32_t key, chunk;
    uint64_t value;
    pskv_slice bytes; /* borrowed */
} pskv_entry;

void pskv_codec_entry(pskv_codec *codec, pskv_entry *entry);
