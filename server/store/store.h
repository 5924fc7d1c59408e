/* What holds the contents of one chunk. There are two kinds, for dense keys and for tables, behind
 * this one interface: apply, read, pin and load. A store knows nothing of workers or rounds, and
 * one thread uses it at a time. Unless it says otherwise, a call borrows all that it is given. */
#pragma once

#include <sys/queue.h>

#include "common/wire/command.h"
#include "common/wire/load.h"
#include "server/store/budget.h"

/* One worker's part in an update. */
typedef struct pskv_term {
    const void *data; /* as it was pushed; need not be aligned */
    double weight;    /* ignored unless the key reduces by mean */
    size_t size;
    /* `size` bytes, perhaps `data` itself, where the update may leave what a read would give; or
     * NULL. */
    uint8_t *reply;
} pskv_term;

/* The terms of an update, in rank order. Its bits do not depend on how many of them were summed
 * beforehand. There is a partial sum, or at least one term. */
typedef struct pskv_terms {
    pskv_slice partial; /* of those before the list; or empty */
    const pskv_term *list;
    size_t count;
} pskv_terms;

typedef struct pskv_update {
    pskv_terms terms;
    double total_weight; /* above 0 */
    const pskv_optimizer *optimizer;
    bool check_finite;
} pskv_update;

typedef struct pskv_query {
    pskv_slice ids;
    bool is_use;     /* otherwise it creates no row, and changes nothing */
    pskv_slice room; /* whose start the answer may be written to, if it fits; or empty */
} pskv_query;

/* How a call went: any of these, or 0. */
typedef unsigned pskv_store_result;
enum {
    PSKV_STORE_REFUSED = 1 << 0,    /* what it was given does not fit the chunk */
    PSKV_STORE_NO_MEMORY = 1 << 1,  /* the system refused it */
    PSKV_STORE_FULL = 1 << 2,       /* the budget had no room for some rows, or for their state */
    PSKV_STORE_NONFINITE = 1 << 3,  /* the sum was not finite, so nothing has changed */
    PSKV_STORE_OVERFLOWED = 1 << 4, /* some elements were left out, to keep them finite */
    PSKV_STORE_REPLIED = 1 << 5     /* the terms' replies are written */
};

#define PSKV_PREFETCH_STEPS 3

typedef struct pskv_store_kind pskv_store_kind;
typedef LIST_HEAD(pskv_chunk_views, pskv_chunk_view) pskv_chunk_views;

/* The start of each kind's own struct, whose other fields begin as zeroes. */
typedef struct pskv_chunk_store {
    const pskv_store_kind *kind;
    const pskv_key_spec *spec;
    const pskv_kernels *kernels;
    pskv_account *account; /* which the store charges for its contents */
    uint32_t chunk;
    bool is_ready; /* it has been given its first value, or loaded */
    pskv_contents contents;
    uint64_t charged_bytes;
    pskv_chunk_views views; /* see view.h; none may be left when it is cleared */
} pskv_chunk_store;

struct pskv_store_kind {
    size_t struct_bytes;
    bool has_parts;     /* a push may come in several pieces */
    bool sums_in_place; /* adding to a partial sum costs no more than the new terms */
    void (*clear)(pskv_chunk_store *store);
    /* Says that an update is about to come. May be NULL. */
    void (*prefetch)(const pskv_chunk_store *store);
    /* The same for a query, in PSKV_PREFETCH_STEPS calls, each of which uses what the one before
     * has fetched. May be NULL. */
    void (*prefetch_query)(const pskv_chunk_store *store, pskv_slice ids, unsigned step);

    /* Whether a push, or with PSKV_PIECE_PULL for its verb a query, may have so many bytes. */
    bool (*accepts)(const pskv_chunk_store *store, uint16_t verb, size_t size);
    /* Takes the first value, or a part of it. A repeat changes nothing. */
    pskv_store_result (*init)(pskv_chunk_store *store, uint32_t serial, pskv_slice bytes);
    /* Returns the terms' partial sum, which is the caller's; or empty, when memory is refused. It
     * may have changed the former one. */
    pskv_slice (*sum)(const pskv_chunk_store *store, const pskv_terms *terms);
    pskv_store_result (*apply)(pskv_chunk_store *store, const pskv_update *update);
    /* Sets `answer`, which is the caller's and never changes. */
    pskv_store_result (*read)(pskv_chunk_store *store, const pskv_query *query, pskv_slice *answer);

    /* NULL for a dense key. It may set `answer`, which is then the caller's. */
    pskv_store_result (*run_command)(pskv_chunk_store *store, pskv_command command,
                                     pskv_slice bytes, pskv_buffer **answer);

    const struct pskv_view_kind *views;
    /* A PSKV_LOAD_KEY readies it for the other loads. */
    pskv_store_result (*load)(pskv_chunk_store *store, const pskv_load *load);

    /* In a backup: reads a step that a view of the primary's store has written. */
    void (*take_copy)(pskv_chunk_store *store, pskv_codec *codec);
    /* Whether a partial sum that came with such a copy may have this size. */
    bool (*accepts_sum)(const pskv_chunk_store *store, size_t size);
};

/* Tells the account what the store has now, and what it is charged in all. */
void pskv_store_account_for(pskv_chunk_store *store, pskv_contents contents, uint64_t charge_bytes);
/* Makes it as it was before its first value. It must have no views. */
void pskv_store_reset(pskv_chunk_store *store);
/* Reading fails unless the key could have the optimizer. */
void pskv_store_code_optimizer(pskv_codec *codec, const pskv_key_spec *spec,
                               pskv_optimizer *optimizer);
/* An array that may be NULL. Returns it, or frees it and returns what was read. */
void *pskv_store_code_array(pskv_codec *codec, void *array, size_t size);
