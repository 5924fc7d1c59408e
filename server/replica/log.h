/* The log that a primary sends to its backup: every event that it was given, in order. A message
 * carries a run of entries, and the payload of the last. */
#pragma once

#include "common/wire/codec.h"

typedef enum pskv_entry_kind {
    PSKV_ENTRY_CHOICE, /* `key`, `chunk` and `value`; it belongs to the next event */
    PSKV_ENTRY_PART,   /* `bytes` of a snapshot whose size is `value`, for the next event */
    /* Events. */
    PSKV_ENTRY_MESSAGE, /* from a worker; `bytes` is its header */
    PSKV_ENTRY_FINISH,  /* the task of `key` and `chunk` has ended */
    PSKV_ENTRY_ROSTER,  /* its number is `value`, its generation `key`, its payload `bytes` */
    /* Filling. Each of the first three has a snapshot. */
    PSKV_ENTRY_WORKERS,
    PSKV_ENTRY_ROWS,  /* some of a table's `chunk`; `value` is 1 if they are the first */
    PSKV_ENTRY_CHUNK, /* all else of it; events count for it from here on */
    PSKV_ENTRY_WHOLE
} pskv_entry_kind;

typedef struct pskv_entry {
    pskv_entry_kind kind;
    uint32_t key, chunk;
    uint64_t value;
    pskv_slice bytes; /* borrowed, with no owner */
    /* Of an event. */
    uint64_t now_us;
    bool over_budget;
} pskv_entry;

void pskv_codec_entry(pskv_codec *codec, pskv_entry *entry);
