#include "server/table/store.h"

#include <string.h>

#include "common/base/id_set.h"
#include "common/wire/data.h"
#include "server/table/copy.h"
#include "server/table/sparse.h"

/* With room for fewer than this many times a call's rows, it reserves only for those that are new.
 */
#define AMPLE_ROOM 64

typedef struct table {
    pskv_chunk_store store;
    pskv_row_store *rows;
    uint32_t init_serial; /* of the last part of the first rows, and how that went */
    pskv_store_result init_result;
} table;

/* The most rows that the lists can add. Where room is short they are counted exactly, since what
 * one partition reserves in vain, another may lack. */
static uint64_t count_wanted(const table *self, const pskv_terms *lists, pskv_id_layout layout,
                             size_t cost)
{
    uint64_t count = pskv_sparse_count(lists, layout.stride);
    if (count < pskv_account_room(self->store.account) / cost / AMPLE_ROOM)
        return count;
    pskv_id_set new_ids;
    if (pskv_id_set_init(&new_ids, count)) {
        for (size_t i = 0; i <= lists->count; i++) {
            pskv_term list = pskv_sparse_term(lists, i);
            for (size_t each = 0; each < list.size / layout.stride; each++) {
                uint64_t id = pskv_id_at(list.data, layout, each);
                if (pskv_row_store_find(self->rows, id) == PSKV_NO_ROW)
                    pskv_id_set_add(&new_ids, id);
            }
        }
        count = new_ids.count;
    }
    pskv_id_set_clear(&new_ids);
    return count;
}

/* Reserves for the rows of the lists, and for what `optimizer`, unless
 * it is NULL, adds to the state of the others. Call count_bytes after the work. */
static void reserve(table *self, const pskv_terms *lists, pskv_id_layout layout,
                    const pskv_optimizer *optimizer)
{
    pskv_row_store *rows = self->rows;
    size_t cost = pskv_row_store_cost(rows, optimizer);
    uint64_t bytes = pskv_row_store_bytes(rows, optimizer);
    uint64_t growth = bytes > self->store.contents.bytes ? bytes - self->store.contents.bytes : 0;
    pskv_grant wanted = {self->store.spec->id, self->store.chunk,
                         growth + count_wanted(self, lists, layout, cost) * cost};
    uint64_t granted = pskv_account_reserve(self->store.account, wanted);
    self->store.charged_bytes += granted;
    rows->full = false;
    rows->cramped = granted < growth;
    rows->allowance = rows->cramped ? 0 : (granted - growth) / cost;
}

static void reserve_for(table *self, const void *list, size_t size, pskv_id_layout layout)
{
    reserve(self, &(pskv_terms){.list = &(pskv_term){list, .size = size}, .count = 1}, layout,
            NULL);
}

/* Brings the charge to what the rows take, and says how the work on them went. */
static pskv_store_result count_bytes(table *self)
{
    const pskv_row_store *rows = self->rows;
    pskv_contents contents = {pskv_row_store_bytes(rows, NULL), rows->count, rows->evictions};
    pskv_store_account_for(&self->store, contents, contents.bytes + PSKV_ROW_STORE_FIXED_BYTES);
    return (rows->full ? PSKV_STORE_FULL : 0) | (rows->no_memory ? PSKV_STORE_NO_MEMORY : 0);
}

/* Gives it no rows, and returns those that it had, or NULL. */
static pskv_row_store *start_afresh(table *self)
{
    pskv_row_store *former = self->rows;
    self->rows = pskv_row_store_new(self->store.spec);
    self->rows->evictions = self->store.contents.evictions;
    self->store.is_ready = true;
    return former;
}

static void clear(pskv_chunk_store *store)
{
    pskv_row_store_free(((table *)store)->rows);
}

static bool accepts_sum(const pskv_chunk_store *store, size_t size)
{
    return size % pskv_key_record_bytes(store->spec) == 0;
}

static bool accepts(const pskv_chunk_store *store, uint16_t verb, size_t size)
{
    if (verb == PSKV_PIECE_PUSH)
        return accepts_sum(store, size);
    size_t id_bytes = pskv_key_id_bytes(store->spec);
    return size % id_bytes == 0 && size / id_bytes <= store->spec->chunk_elements;
}

static pskv_store_result init(pskv_chunk_store *store, uint32_t serial, pskv_slice records)
{
    table *self = (table *)store;
    size_t record_bytes = pskv_key_record_bytes(store->spec);
    if (records.size % record_bytes != 0)
        return PSKV_STORE_REFUSED;
    if (!store->is_ready)
        start_afresh(self);
    else if ((int32_t)(serial - self->init_serial) <= 0)
        return self->init_result;
    self->init_serial = serial;
    reserve_for(self, records.data, records.size, pskv_key_records(store->spec));
    pskv_sparse_set(self->rows, records.data, records.size / record_bytes);
    return self->init_result = count_bytes(self);
}

static pskv_slice sum_terms(const pskv_chunk_store *store, const pskv_terms *terms)
{
    return pskv_sparse_sum(store->spec, store->kernels, terms);
}

static pskv_store_result apply(pskv_chunk_store *store, const pskv_update *update)
{
    table *self = (table *)store;
    reserve(self, &update->terms, pskv_key_records(store->spec), update->optimizer);
    if (!pskv_sparse_update(self->rows, store->kernels, update))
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
    if (query->creates)
        reserve_for(self, query->ids.data, query->ids.size, layout);
    pskv_sparse_read(self->rows, store->kernels, query->ids.data, count, query->creates, rows);
    *answer = (pskv_slice){owner, rows, size};
    return query->creates ? count_bytes(self) : 0;
}

static uint64_t describe(const pskv_chunk_store *store, pskv_saved_key *saved)
{
    const pskv_row_store *rows = ((const table *)store)->rows;
    saved->last = rows->optimizer;
    saved->steps = rows->steps;
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        saved->arrays |= (pskv_row_store_array_bytes(rows, array) > 0) << array;
    return rows->count;
}

static size_t scan(const pskv_chunk_store *store, pskv_array array, uint64_t offset, size_t size,
                   uint8_t *to)
{
    return pskv_row_store_export(((const table *)store)->rows, array, offset, size, to);
}

/* For a table that has grown: copies the values of the rows that the checkpoint cannot have. */
static void keep_rows(pskv_row_store *rows, const pskv_row_store *former, uint64_t first_id)
{
    rows->allowance = former->count;
    for (uint32_t row = 0; row < former->count; row++) {
        uint64_t id;
        pskv_row_store_export(former, PSKV_ARRAY_IDS, row * sizeof id, sizeof id, (uint8_t *)&id);
        uint32_t kept = id >= first_id ? pskv_row_store_use(rows, id) : PSKV_NO_ROW;
        if (kept != PSKV_NO_ROW)
            memcpy(pskv_row_store_value(rows, kept), pskv_row_store_value(former, row),
                   rows->row_bytes);
    }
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
    size_t record_bytes = store->is_ready ? pskv_row_store_saved_bytes(self->rows) : 0;
    if (load->kind != PSKV_LOAD_ROWS || record_bytes == 0 || load->size % record_bytes != 0)
        return PSKV_STORE_REFUSED;
    pskv_row_store_forget_copy(self->rows);
    reserve_for(self, load->data, load->size, (pskv_id_layout){sizeof(uint64_t), record_bytes});
    for (size_t offset = 0; offset < load->size; offset += record_bytes)
        pskv_row_store_put(self->rows, (const uint8_t *)load->data + offset);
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
    .describe = describe,
    .scan = scan,
    .load = load_part,
    .copy = copy,
    .accepts_sum = accepts_sum,
};
