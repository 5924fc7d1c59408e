/* A partition's saved keys at one instant: a view (store/view.h) of each of its chunks. */
#pragma once

#include "server/partition/keys.h"
#include "server/store/view.h"

typedef struct pskv_view_entry {
    pskv_chunk_view *chunk;
    pskv_slice optimizer; /* the chunk's then */
} pskv_view_entry;

typedef struct pskv_pinned_keys {
    LIST_ENTRY(pskv_pinned_keys) link;
    uint64_t id;
    pskv_view_entry *entries; /* by key, and then by chunk */
    size_t num_entries;
    uint32_t *first_entries; /* by the id of a key, and then num_entries */
    size_t num_ids;
} pskv_pinned_keys;

/* Free it before the keys. */
pskv_pinned_keys *pskv_pinned_keys_new(const pskv_keys *keys, uint64_t id, uint32_t baseline);
/* Accepts NULL. */
void pskv_pinned_keys_free(pskv_pinned_keys *view);

/* NULL if it has no such chunk, or is NULL itself. */
const pskv_chunk_view *pskv_pinned_keys_find(const pskv_pinned_keys *view,
                                             const pskv_stored_key *key, uint32_t chunk);
/* What a checkpoint says of the entry's chunk. It borrows the name. */
pskv_saved_key pskv_pinned_keys_describe(const pskv_view_entry *entry);
