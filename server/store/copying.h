/* Copying a store to a new backup while it is in use: a view of all of it, and then views of what
 * has changed meanwhile, until one is so small that a single step gives it. */
#pragma once

#include "server/store/view.h"

/* Start from zeroes, which is also how a whole copy leaves it. */
typedef struct pskv_copying {
    pskv_chunk_view *view; /* or NULL */
    uint64_t given;        /* the rows and candidates of the views that are over */
    bool has_begun;
    bool is_outrun; /* the store changes as fast as it is copied */
} pskv_copying;

/* Writes the next step, and returns whether the backup then lacks anything. */
bool pskv_copying_step(pskv_copying *self, pskv_chunk_store *store, pskv_codec *codec);
/* Frees its view, if it has one. The next step goes on from what has been given. */
void pskv_copying_pause(pskv_copying *self);
