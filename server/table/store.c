#include "server/table/store.h"

#include <string.h>

#include "common/base/id_set.h"
#include "common/wire/data.h"
#include "server/table/blocks.h"
#include "server/table/copy.h"
#include "server/table/expiry.h"
#include "server/table/life.h"
#include "server/table/read.h"
#include "server/table/saved_rows.h"
#include "server/table/totals.h"
#include "server/table/update.h"

/* With room for fewer than this many times a call's rows, it reserves only for those that are new.
 */
#define AMPLE_ROOM 64

typedef struct table {
    pskv_chunk_store store;
    pskv_row_store *rows;
    uint32_t init_serial; /* of the last part of the first rows, and how that went */
    pskv_store_result init_result;
} table;

/* Lists of ids that lie alike, and a partial sum. */
typedef struct id_lists {
    pskv_terms terms;
    pskv_id_layout layout;
} id_lists;

static pskv_slice list_at(const table *self, const id_lists *lists, size_t index,
                          pskv_id_layout *layout)
{
    *layout = index ? lists->layout : pskv_key_wide_records(self->store.spec);
    if (index == 0)
        return lists->terms.partial;
    return (pskv_slice){NULL, lists->terms.list[index - 1].data, lists->terms.list[index - 1].size};
}

/* The most rows that the lists can add. Where room is short they are counted exactly, since what
 * one partition reserves in vain, another may lack. */
static uint64_t count_wanted(const table *self, const id_lists *lists, size_t cost)
{
    pskv_id_layout layout;
    uint64_t count = 0;
    for (size_t i = 0; i <= lists->terms.count; i++) {
        pskv_slice list = list_at(self, lists, i, &layout);
        count += list.size / layout.stride;
    }
    if (count < pskv_account_room(self->store.account) / cost / AMPLE_ROOM)
        return count;
    pskv_id_set new_ids;
    if (pskv_id_set_init(&new_ids, count)) {
        for (size_t i = 0; i <= lists->terms.count; i++) {
            pskv_slice list = list_at(self, lists, i, &layout);
            for (size_t each = 0; each < list.size / layout.stride; each++) {
                uint64_t id = pskv_id_at(list.data, layout, each);
                uint32_t row = pskv_row_store_find(self->rows, id);
                if (row == PSKV_NO_ROW || has_expired(self->rows, row))
                    pskv_id_set_add(&new_ids, id);
            }
        }
        count = new_ids.count;
    }
    pskv_id_set_clear(&new_ids);
    return count;
}

/* Reserves `cost` for each new id of the lists, and for what `optimizer`, unless it is NULL, adds
 * to the state of the others. Call count_bytes after the work. */
static void reserve(table *self, const id_lists *lists, size_t cost,
                    const pskv_optimizer *optimizer)
{
    pskv_row_store *rows = self->rows;
    uint64_t bytes = pskv_row_store_bytes(rows, optimizer);
    uint64_t growth = bytes > self->store.contents.bytes ? bytes - self->store.contents.bytes : 0;
    pskv_grant wanted = {self->store.spec->id, self->store.chunk,
                         growth + count_wanted(self, lists, cost) * cost};
    uint64_t granted = pskv_account_reserve(self->store.account, wanted);
    self->store.charged_bytes += granted;
    rows->cramped = granted < growth;
    rows->allowance_bytes = rows->cramped ? 0 : granted - growth;
}

static void reserve_rows(table *self, const void *list, size_t size, pskv_id_layout layout)
{
    id_lists lists = {{.list = &(pskv_term){list, .size = size}, .count = 1}, layout};
    reserve(self, &lists, pskv_row_store_cost(self->rows, NULL), NULL);
}

/* Brings the charge to what the rows take, and says how the work on them went. */
static pskv_store_result count_bytes(table *self)
{
    pskv_row_store *rows = self->rows;
    pskv_contents contents = {pskv_row_store_bytes(rows, NULL), rows->count, rows->candidates.count,
                              rows->dropped};
    size_t fixed_bytes =
        PSKV_ROW_STORE_FIXED_BYTES + (rows->candidates.shards ? PSKV_CANDIDATES_FIXED_BYTES : 0);
    pskv_store_account_for(&self->store, contents, contents.bytes + fixed_bytes);
    bool was_full = rows->full;
    rows->full = false;
    return (was_full ? PSKV_STORE_FULL : 0) | (rows->no_memory ? PSKV_STORE_NO_MEMORY : 0);
}

/* Gives it no rows, and returns those that it had, or NULL. */
static pskv_row_store *start_afresh(table *self)
{
    pskv_row_store *former = self->rows;
    self->rows = pskv_row_store_new(self->store.spec);
    self->store.is_ready = true;
    return former;
}

static void clear(pskv_chunk_store *store)
{
    pskv_row_store_free(((table *)store)->rows);
}

static bool accepts_sum(const pskv_chunk_store *store, size_t size)
{
    return size % pskv_key_wide_records(store->spec).stride == 0;
}

static bool accepts(const pskv_chunk_store *store, uint16_t verb, size_t size)
{
    if (verb == PSKV_PIECE_PUSH)
        return size % pskv_key_record_bytes(store->spec) == 0;
    size_t id_bytes = pskv_key_id_bytes(store->spec);
    return size % id_bytes == 0 && size / id_bytes <= store->spec->chunk_elements;
}

static pskv_store_result set_rows(table *self, pskv_slice records)
{
    pskv_id_layout layout = pskv_key_records(self->store.spec);
    reserve_rows(self, records.data, records.size, layout);
    pskv_life_make_way(self->rows, records.size / layout.stride);
    for (size_t offset = 0; offset < records.size; offset += layout.stride)
        pskv_life_set(self->rows, pskv_id_at(records.data + offset, layout, 0),
                      records.data + offset + layout.id_bytes);
    return count_bytes(self);
}

static pskv_store_result init(pskv_chunk_store *store, uint32_t serial, pskv_slice records)
{
    table *self = (table *)store;
    if (!accepts(store, PSKV_PIECE_PUSH, records.size))
        return PSKV_STORE_REFUSED;
    if (!store->is_ready)
        start_afresh(self);
    else if ((int32_t)(serial - self->init_serial) <= 0)
        return self->init_result;
    self->init_serial = serial;
    return self->init_result = set_rows(self, records);
}

static pskv_slice sum_terms(const pskv_chunk_store *store, const pskv_terms *terms)
{
    return pskv_totals_partial_sum(store->spec, store->kernels, terms);
}

static pskv_store_result apply(pskv_chunk_store *store, const pskv_update *update)
{
    table *self = (table *)store;
    reserve(self, &(id_lists){update->terms, pskv_key_records(store->spec)},
            pskv_row_store_cost(self->rows, update->optimizer), update->optimizer);
    if (!pskv_rows_update(self->rows, store->kernels, update))
        return count_bytes(self) | PSKV_STORE_NONFINITE;
    return count_bytes(self) | (self->rows->overflowed ? PSKV_STORE_OVERFLOWED : 0);
}

static pskv_store_result read_rows(pskv_chunk_store *store, const pskv_query *query,
                                   pskv_slice *answer)
{
    table *self = (table *)store;
    pskv_id_layout layout = pskv_key_query(store->spec);
    size_t count = query->ids.size / layout.stride, size = count * self->rows->row_bytes;
    if (count == 0)
        return 0;
    bool fits = size <= query->room.size;
    pskv_buffer *owner = fits ? pskv_buffer_ref(query->room.owner) : pskv_buffer_new(size);
    if (!owner)
        return PSKV_STORE_NO_MEMORY;
    uint8_t *rows = fits ? (uint8_t *)query->room.data : owner->data;
    bool creates = query->is_use && store->spec->min_count == 1;
    if (creates)
        reserve_rows(self, query->ids.data, query->ids.size, layout);
    pskv_rows_read(self->rows, store->kernels, query->ids.data, count, query->is_use, rows);
    *answer = (pskv_slice){owner, rows, size};
    return creates ? count_bytes(self) : 0;
}

static pskv_store_result delete_rows(table *self, pskv_slice ids)
{
    pskv_id_layout layout = pskv_key_query(self->store.spec);
    for (size_t i = 0; i < ids.size / layout.stride; i++)
        pskv_life_delete(self->rows, pskv_id_at(ids.data, layout, i));
    return count_bytes(self);
}

static pskv_store_result run_command(pskv_chunk_store *store, pskv_command command,
                                     pskv_slice bytes, pskv_buffer **answer)
{
    table *self = (table *)store;
    if (command == PSKV_COMMAND_SET && accepts(store, PSKV_PIECE_PUSH, bytes.size))
        return set_rows(self, bytes);
    if (command == PSKV_COMMAND_DELETE && accepts(store, PSKV_PIECE_PULL, bytes.size))
        return delete_rows(self, bytes);
    pskv_scan_cursor scan;
    pskv_count_cursor count;
    if (command == PSKV_COMMAND_SCAN && bytes.size == sizeof scan) {
        memcpy(&scan, bytes.data, sizeof scan);
        if (scan.order >= PSKV_SCAN_END)
            return PSKV_STORE_REFUSED;
        *answer = pskv_rows_scan(self->rows, store->kernels, scan);
    } else if (command == PSKV_COMMAND_COUNT && bytes.size == sizeof count) {
        memcpy(&count, bytes.data, sizeof count);
        pskv_expiry_count(self->rows, &count);
        *answer = pskv_buffer_copy(&count, sizeof count);
    } else {
        return PSKV_STORE_REFUSED;
    }
    return *answer ? 0 : PSKV_STORE_NO_MEMORY;
}

static pskv_store_result drop_expired(pskv_chunk_store *store)
{
    pskv_expiry_finish(((table *)store)->rows);
    return count_bytes((table *)store);
}

static uint64_t describe(const pskv_chunk_store *store, pskv_saved_key *saved)
{
    const pskv_row_store *rows = ((const table *)store)->rows;
    saved->last = rows->optimizer;
    saved->steps = rows->steps;
    saved->arrays = 1u << PSKV_ARRAY_VALUE | pskv_saved_key_table_arrays(store->spec);
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        saved->arrays |= (rows->slot_bytes[slot] > 0) << (PSKV_ARRAY_SLOT + slot);
    return rows->count;
}

static size_t scan(const pskv_chunk_store *store, pskv_array array, uint64_t offset, size_t size,
                   uint8_t *to)
{
    return pskv_saved_rows_export(((const table *)store)->rows, array, offset, size, to);
}

/* For a table that has grown: copies the values of the rows that the checkpoint cannot have. */
static void keep_rows(pskv_row_store *rows, const pskv_row_store *former, uint64_t first_id)
{
    rows->allowance_bytes = (uint64_t)former->count * pskv_row_store_cost(rows, NULL);
    for (uint32_t row = 0; row < former->count; row++)
        if (*id_of(former, row) >= first_id && !has_expired(former, row))
            pskv_life_set(rows, *id_of(former, row), pskv_row_store_value(former, row));
}

static void load_key(table *self, const pskv_load *load)
{
    const pskv_saved_key *saved = &load->saved;
    pskv_row_store *former = start_afresh(self);
    size_t slot_bytes[PSKV_STEP_SLOTS];
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        slot_bytes[slot] = pskv_saved_key_has(saved, PSKV_ARRAY_SLOT + slot)
                               ? pskv_saved_key_unit_bytes(saved, PSKV_ARRAY_SLOT + slot)
                               : 0;
    pskv_row_store_resume(self->rows, &saved->last, saved->steps, slot_bytes);
    self->rows->version = saved->version;
    if (self->store.chunk == 0)
        self->rows->dropped = load->dropped;
    if (former && load->has_grown)
        keep_rows(self->rows, former, load->saved_rows);
    pskv_row_store_free(former);
}

static pskv_store_result load_part(pskv_chunk_store *store, const pskv_load *load)
{
    table *self = (table *)store;
    if (load->kind == PSKV_LOAD_KEY) {
        load_key(self, load);
        return count_bytes(self);
    }
    if (!store->is_ready || load->kind == PSKV_LOAD_ELEMENTS)
        return PSKV_STORE_REFUSED;
    bool of_rows = load->kind == PSKV_LOAD_ROWS;
    pskv_saved_candidate candidate;
    size_t stride = of_rows ? pskv_saved_row_bytes(self->rows) : sizeof candidate;
    if (load->size % stride != 0)
        return PSKV_STORE_REFUSED;
    pskv_row_store_forget_copy(self->rows);
    id_lists lists = {{.list = &(pskv_term){load->data, .size = load->size}, .count = 1},
                      {sizeof(uint64_t), stride}};
    reserve(self, &lists, of_rows ? pskv_row_store_cost(self->rows, NULL) : PSKV_CANDIDATE_BYTES,
            NULL);
    for (size_t offset = 0; offset < load->size; offset += stride) {
        const uint8_t *saved = (const uint8_t *)load->data + offset;
        if (of_rows)
            pskv_saved_row_restore(self->rows, saved);
        else
            pskv_saved_candidate_restore(
                self->rows, *(pskv_saved_candidate *)memcpy(&candidate, saved, sizeof candidate));
    }
    return count_bytes(self);
}

static void copy(pskv_chunk_store *store, pskv_codec *codec, pskv_copy_progress *progress)
{
    table *self = (table *)store;
    if (!codec->reading && progress->sent == 0) /* an earlier backup may have had some rows */
        pskv_row_store_forget_copy(self->rows);
    bool is_first = !codec->reading && !self->rows->copied;
    pskv_codec_bool(codec, &is_first);
    pskv_codec_u32(codec, &self->init_serial);
    pskv_codec_u32(codec, &self->init_result);
    if (!codec->reading) {
        pskv_rows_write_copy(codec, self->rows, progress);
        return;
    }
    if (is_first || !store->is_ready)
        pskv_row_store_free(start_afresh(self));
    pskv_rows_read_copy(codec, self->rows);
    codec->failed |= count_bytes(self) & PSKV_STORE_NO_MEMORY;
}

const pskv_store_kind pskv_table_store = {
    .struct_bytes = sizeof(table),
    .has_parts = true,
    .clear = clear,
    .accepts = accepts,
    .init = init,
    .sum = sum_terms,
    .apply = apply,
    .read = read_rows,
    .run_command = run_command,
    .drop_expired = drop_expired,
    .describe = describe,
    .scan = scan,
    .load = load_part,
    .copy = copy,
    .accepts_sum = accepts_sum,
};
