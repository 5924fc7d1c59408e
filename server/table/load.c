/* Loading a checkpoint into a table's chunk: in place of its rows, or into them while they serve.
 */
#include <string.h>

#include "server/table/blocks.h"
#include "server/table/chunk.h"
#include "server/table/expiry.h"
#include "server/table/life.h"
#include "server/table/record.h"
#include "server/table/saved_rows.h"

#define IDS_AHEAD 16
#define BYTES_AHEAD 512 /* of a record, which another core has just written */

/* For a table that has grown: copies the values of the rows that the checkpoint cannot have. */
static void keep_rows(pskv_row_store *rows, const pskv_row_store *former, uint64_t first_id)
{
    rows->allowance_bytes = (uint64_t)former->count * pskv_row_store_cost(rows, NULL);
    for (uint32_t row = 0; row < former->count; row++)
        if (*id_of(former, row) >= first_id && !has_expired(former, row))
            pskv_life_set(rows, *id_of(former, row), pskv_row_store_value(former, row));
}

static void expect_rows(table *self, uint64_t count)
{
    pskv_row_store *rows = self->rows;
    uint64_t room = pskv_account_room(self->store.account) / pskv_row_store_cost(rows, NULL);
    uint32_t most = rows->most_rows ? rows->most_rows : PSKV_NO_ROW;
    pskv_index_expect(&rows->index, (uint32_t)PSKV_MIN(PSKV_MIN(count, room), most));
}

static void replace_rows(table *self, const pskv_load *load)
{
    const pskv_saved_key *saved = &load->saved;
    pskv_row_store *former = pskv_table_start_afresh(self);
    size_t slot_bytes[PSKV_STEP_SLOTS];
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        slot_bytes[slot] = pskv_saved_key_has(saved, PSKV_ARRAY_SLOT + slot)
                               ? pskv_saved_key_unit_bytes(saved, PSKV_ARRAY_SLOT + slot)
                               : 0;
    pskv_row_store_resume(self->rows, &saved->last, saved->steps, slot_bytes);
    self->rows->version = saved->version;
    if (!load->has_grown)
        expect_rows(self, load->expected_rows);
    else if (former)
        keep_rows(self->rows, former, load->saved_rows);
    pskv_row_store_free(former);
}

static pskv_store_result load_key(table *self, const pskv_load *load)
{
    if (load->mode == PSKV_ROWS_DROPPED && !LIST_EMPTY(&self->store.views))
        return PSKV_STORE_REFUSED;
    if (load->mode == PSKV_ROWS_DROPPED || !self->store.is_ready)
        replace_rows(self, load);
    if (load->mode == PSKV_ROWS_COMPARED)
        pskv_saved_rows_mark_stale(self->rows);
    pskv_expiry_advance(self->rows, load->saved.version);
    self->load_mode = load->mode;
    self->rows->dropped = self->store.chunk == 0 ? load->dropped : (pskv_dropped_rows){0};
    return pskv_table_count_bytes(self);
}

static void load_record(table *self, pskv_load_kind kind, const uint8_t *saved)
{
    pskv_saved_candidate candidate;
    if (kind == PSKV_LOAD_REMOVED)
        pskv_life_delete(self->rows, pskv_id_at(saved, PSKV_ARRAY_OF_IDS, 0));
    else if (kind == PSKV_LOAD_CANDIDATES)
        pskv_saved_candidate_restore(
            self->rows, *(pskv_saved_candidate *)memcpy(&candidate, saved, sizeof candidate));
    else if (self->load_mode == PSKV_ROWS_DROPPED)
        pskv_saved_row_restore(self->rows, saved);
    else
        pskv_saved_row_update(self->rows, saved);
}

/* The place of a record's id in the index, and a later record. */
static void prefetch(const pskv_row_store *rows, const pskv_load *load, pskv_id_layout layout,
                     size_t i)
{
    size_t later = (i + IDS_AHEAD) * layout.stride;
    for (size_t at = 0; later < load->size && at < PSKV_MIN(layout.stride, BYTES_AHEAD);
         at += PSKV_CACHE_LINE)
        __builtin_prefetch((const uint8_t *)load->data + later + at);
    __builtin_prefetch(
        pskv_index_bucket(&rows->index, tag_of(pskv_id_at(load->data, layout, i)), 0));
}

static bool load_records(table *self, const pskv_load *load)
{
    pskv_row_store *rows = self->rows;
    bool of_rows = load->kind == PSKV_LOAD_ROWS;
    pskv_id_layout layout = {sizeof(uint64_t), of_rows ? pskv_record_bytes(rows)
                                               : load->kind == PSKV_LOAD_REMOVED
                                                   ? sizeof(uint64_t)
                                                   : sizeof(pskv_saved_candidate)};
    if (load->size % layout.stride != 0)
        return false;
    size_t count = load->size / layout.stride;
    pskv_expiry_keep_pace(rows, count);
    id_lists lists = {{.list = &(pskv_term){load->data, .size = load->size}, .count = 1}, layout};
    if (load->kind != PSKV_LOAD_REMOVED)
        pskv_table_reserve(self, &lists,
                           of_rows ? pskv_row_store_cost(rows, NULL) : PSKV_CANDIDATE_BYTES, NULL);
    bool appends = of_rows && self->load_mode == PSKV_ROWS_DROPPED;
    for (size_t i = 0, ahead = 0, taken; i < count; i += PSKV_MAX(taken, 1)) {
        for (; ahead < PSKV_MIN(i + 2 * IDS_AHEAD, count); ahead++)
            prefetch(rows, load, layout, ahead);
        const uint8_t *record = (const uint8_t *)load->data + i * layout.stride;
        taken = appends ? pskv_saved_rows_append(rows, record, PSKV_MIN(IDS_AHEAD, count - i)) : 0;
        if (taken == 0)
            load_record(self, load->kind, record);
    }
    return true;
}

pskv_store_result pskv_table_load(pskv_chunk_store *store, const pskv_load *load)
{
    table *self = (table *)store;
    if (load->kind == PSKV_LOAD_KEY)
        return load_key(self, load);
    if (!store->is_ready || load->kind == PSKV_LOAD_ELEMENTS)
        return PSKV_STORE_REFUSED;
    pskv_dropped_rows dropped = self->rows->dropped;
    if (load->kind == PSKV_LOAD_NO_MORE)
        pskv_saved_rows_drop_stale(self->rows);
    else if (!load_records(self, load))
        return PSKV_STORE_REFUSED;
    if (self->load_mode != PSKV_ROWS_DROPPED) /* the checkpoint has counted them */
        self->rows->dropped = dropped;
    return pskv_table_count_bytes(self);
}
