/* A store's contents at one instant, for a save, a new backup or observers, while the store goes on
 * changing. Pinning copies nothing. Before the store changes something that a view has yet to give,
 * the view keeps a copy of it, which is charged to the budget.
 *
 * A store also notes what has changed since each of its last few saves, and since its last view for
 * a backup. Those instants are called baselines. */
#pragma once

#include "server/store/store.h"

#define PSKV_BASELINES 4
/* Of the views that are not for a save. */
enum {
    PSKV_NO_BASELINE = PSKV_BASELINES, /* for observers */
    PSKV_EMPTY_BACKUP,
    PSKV_FILLING_BACKUP /* which has what the views before have given it */
};

typedef enum pskv_selection {
    PSKV_ALL,
    PSKV_CHANGED /* since the view's baseline; all, if the store has lost track of that */
} pskv_selection;

/* How many units there are in an array. */
typedef struct pskv_extent {
    uint64_t units; /* elements or rows */
    uint64_t candidates, removed;
} pskv_extent;

/* The start of each kind's own struct. */
typedef struct pskv_chunk_view {
    pskv_chunk_store *store;
    LIST_ENTRY(pskv_chunk_view) link;
    uint32_t baseline;
    pskv_chunk_counts counts; /* whole if its changes are all of it */
    uint32_t arrays;
    const pskv_optimizer *last; /* of its last update; NULL if it knows only the rule */
    pskv_extent extents[2];     /* by selection; guesses until it is measured */
} pskv_chunk_view;

/* Going through an array in order. `position` starts at 0, and only scanning knows its meaning. */
typedef struct pskv_scan {
    pskv_selection selection;
    pskv_array array;
    uint64_t position;
} pskv_scan;

typedef struct pskv_view_kind {
    size_t struct_bytes;
    /* Fills in a new view. */
    void (*pin)(pskv_chunk_view *view);
    void (*clear)(pskv_chunk_view *view);
    /* Whether memory was refused for a copy. Then it may only be cleared. */
    bool (*is_lost)(const pskv_chunk_view *view);
    /* Makes the view's instant its baseline, once that is saved. */
    void (*commit)(const pskv_chunk_view *view);

    /* For a save. */
    /* Makes the extents and the counts exact, in steps; NULL if they are. It takes the bytes that
     * it goes through off
     * `*work_bytes`, and returns false if they ran out first. */
    bool (*measure)(pskv_chunk_view *view, int64_t *work_bytes);
    /* From now on, only what has changed will be scanned. */
    void (*narrow)(pskv_chunk_view *view);
    void (*scan)(const pskv_chunk_view *view, pskv_scan *scan, size_t units, uint8_t *to);
    /* Nothing before this position, which may be UINT64_MAX, will be scanned again in any array
     * that has the same units. */
    void (*release)(pskv_chunk_view *view, const pskv_scan *scan);

    /* For a backup. Writes the next step of what has changed, for the store's `take_copy`, and
     * returns whether more is left. What is left when it is freed counts as changed again. */
    bool (*copy)(pskv_chunk_view *view, pskv_codec *codec);

    /* For observers: as the store's, but they change nothing. */
    pskv_store_result (*read)(const pskv_chunk_view *view, const pskv_query *query,
                              pskv_slice *answer);
    pskv_store_result (*run_command)(const pskv_chunk_view *view, pskv_command command,
                                     pskv_slice bytes, pskv_buffer **answer);
    /* Does a part of the next: removes up to `most` of the rows that the store has more than the
     * view, and returns how many. NULL for a dense key. */
    uint64_t (*trim)(const pskv_chunk_view *view, uint64_t most);
    /* Makes the store what such a view shows, if that is its newest. It may then only be freed. */
    pskv_store_result (*revert)(const pskv_chunk_view *view);
} pskv_view_kind;

/* Of a store that is ready. */
pskv_chunk_view *pskv_chunk_view_new(pskv_chunk_store *store, uint64_t version, uint32_t baseline);
void pskv_chunk_view_free(pskv_chunk_view *view);
