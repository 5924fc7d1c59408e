/* What has changed in a table's chunk since each of its baselines: which rows, and which ids were
 * removed. Candidates say by their ages whether they have. It takes under 5 bytes a row, which a
 * row's charge allows for. Start from zeroes: it notes nothing before the first save. */
#pragma once

#include "server/store/view.h"
#include "server/table/bits.h"

/* An instant that was pinned for a save. */
typedef struct pskv_instant {
    uint64_t version;
    uint64_t removals, namings; /* so far: ids removed, and times that a candidate was named */
    uint32_t num_rows;
    uint32_t lapses; /* so far: the times that it has lost track */
} pskv_instant;

typedef struct pskv_baseline {
    pskv_instant instant;
    pskv_bits same; /* the rows that had not changed by the latest instant; no words if unknown */
} pskv_baseline;

typedef struct pskv_changes {
    pskv_bits same; /* the rows that have not changed since the latest instant */
    pskv_baseline baselines[PSKV_BASELINES];
    uint64_t *removed; /* the last `num_removed` of the `removals` */
    size_t num_removed, capacity;
    uint64_t removals;
    uint32_t lapses;
} pskv_changes;

/* Loses track, and frees all. Everything then counts as changed. */
void pskv_changes_forget(pskv_changes *self);
/* For an id that was deleted or evicted, from a chunk of so many rows and candidates. */
void pskv_changes_note_removal(pskv_changes *self, uint64_t id, uint64_t num_ids);
/* For a row that takes a lower number, which is no change to it. */
void pskv_changes_note_move(pskv_changes *self, uint32_t from, uint32_t to);
/* Begins to note changes from this instant, whose `removals` and `lapses` it sets. */
void pskv_changes_pin(pskv_changes *self, pskv_instant *instant);
/* Makes the latest instant a baseline. */
void pskv_changes_commit(pskv_changes *self, uint32_t baseline, const pskv_instant *instant);
