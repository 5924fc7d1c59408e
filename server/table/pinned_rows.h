/* A chunk's rows as they were at one instant, under the numbers that they had then. A row that has
 * not changed is read where it lies. */
#pragma once

#include "server/table/kept.h"
#include "server/table/rows.h"

struct pskv_pinned_rows {
    LIST_ENTRY(pskv_pinned_rows) link;
    /* The store as it was, with its own list of the blocks. Only its rows may be used. */
    pskv_row_store rows;
    pskv_kept kept;
    bool is_indexed;
    bool is_for_backup;   /* then a change of rule loses it, as all must be copied again */
    pskv_index index;     /* of the rows that were kept, if it is */
    uint64_t state_bytes; /* of a former rule's state, which is then the view's to free */
};

/* It must not move, and must be cleared before the store. With `is_indexed`, it can find ids. */
void pskv_pinned_rows_init(pskv_pinned_rows *self, pskv_row_store *store, pskv_budget *budget,
                           bool is_indexed);
void pskv_pinned_rows_clear(pskv_pinned_rows *self);

/* For the store: before a row changes, and before all state is freed, which this may take. */
void pskv_pinned_rows_keep(const pskv_row_store *store, uint32_t row);
void pskv_pinned_rows_take_state(pskv_row_store *store);

/* Gives a serving store, which has no more rows than this, these rows back, under the same numbers.
 * Memory that is refused, now or before, is noted in the store. */
void pskv_pinned_rows_revert(const pskv_pinned_rows *self, pskv_row_store *store);

/* Copies one field of the next `count` rows that are `chosen`, from `*row`, and moves that on. */
void pskv_pinned_rows_scan(const pskv_pinned_rows *self, pskv_bits chosen, pskv_array array,
                           uint64_t *row, size_t count, uint8_t *to);
void pskv_pinned_rows_read(const pskv_pinned_rows *self, uint32_t row, uint8_t *record);
uint64_t pskv_pinned_rows_id(const pskv_pinned_rows *self, uint32_t row);
const uint8_t *pskv_pinned_rows_value(const pskv_pinned_rows *self, uint32_t row);
bool pskv_pinned_rows_has_expired(const pskv_pinned_rows *self, uint32_t row);
/* The row that an id had, if that has been kept; or PSKV_NO_ROW. */
uint32_t pskv_pinned_rows_find_kept(const pskv_pinned_rows *self, uint64_t id);
