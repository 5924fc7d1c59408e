#include "server/table/store.h"

#include "common/wire/data.h"
#include "server/table/copy.h"
#include "server/table/life.h"
#include "server/table/resolve.h"
#include "server/table/totals.h"
#include "server/table/update.h"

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
    pskv_table_reserve_rows(self, records.data, records.size, layout);
    pskv_life_make_way(self->rows, records.size / layout.stride);
    for (size_t offset = 0; offset < records.size; offset += layout.stride)
        pskv_life_set(self->rows, pskv_id_at(records.data + offset, layout, 0),
                      records.data + offset + layout.id_bytes);
    return pskv_table_count_bytes(self);
}

static pskv_store_result init(pskv_chunk_store *store, uint32_t serial, pskv_slice records)
{
    table *self = (table *)store;
    if (!accepts(store, PSKV_PIECE_PUSH, records.size))
        return PSKV_STORE_REFUSED;
    if (!store->is_ready)
        pskv_table_start_afresh(self);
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
    pskv_table_reserve(self, &(id_lists){update->terms, pskv_key_records(store->spec)},
                       pskv_row_store_cost(self->rows, update->optimizer), update->optimizer);
    if (!pskv_rows_update(self->rows, store->kernels, update))
        return pskv_table_count_bytes(self) | PSKV_STORE_NONFINITE;
    return pskv_table_count_bytes(self) | (self->rows->overflowed ? PSKV_STORE_OVERFLOWED : 0);
}

static pskv_store_result read_rows(pskv_chunk_store *store, const pskv_query *query,
                                   pskv_slice *answer)
{
    return pskv_table_read((table *)store, NULL, query, answer);
}

static void prefetch_query(const pskv_chunk_store *store, pskv_slice ids, unsigned step)
{
    pskv_id_layout layout = pskv_key_query(store->spec);
    for (size_t i = 0; (i + 1) * layout.stride <= ids.size; i++)
        pskv_rows_prefetch(((const table *)store)->rows, pskv_id_at(ids.data, layout, i), step);
}

static pskv_store_result delete_rows(table *self, pskv_slice ids)
{
    pskv_id_layout layout = pskv_key_query(self->store.spec);
    for (size_t i = 0; i < ids.size / layout.stride; i++)
        pskv_life_delete(self->rows, pskv_id_at(ids.data, layout, i));
    return pskv_table_count_bytes(self);
}

static pskv_store_result run_command(pskv_chunk_store *store, pskv_command command,
                                     pskv_slice bytes, pskv_buffer **answer)
{
    table *self = (table *)store;
    if (command == PSKV_COMMAND_SET && accepts(store, PSKV_PIECE_PUSH, bytes.size))
        return set_rows(self, bytes);
    if (command == PSKV_COMMAND_DELETE && accepts(store, PSKV_PIECE_PULL, bytes.size))
        return delete_rows(self, bytes);
    return pskv_table_inspect(self, NULL, command, bytes, answer);
}

const pskv_store_kind pskv_table_store = {
    .struct_bytes = sizeof(table),
    .has_parts = true,
    .clear = clear,
    .prefetch_query = prefetch_query,
    .accepts = accepts,
    .init = init,
    .sum = sum_terms,
    .apply = apply,
    .read = read_rows,
    .run_command = run_command,
    .views = &pskv_table_view,
    .load = pskv_table_load,
    .take_copy = pskv_table_take_copy,
    .accepts_sum = accepts_sum,
};
