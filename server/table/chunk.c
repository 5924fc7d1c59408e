#include "server/table/chunk.h"

#include "common/base/id_set.h"
#include "server/table/blocks.h"

/* With room for fewer than this many times a call's rows, it reserves only for those that are new.
 */
#define AMPLE_ROOM 64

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

void pskv_table_reserve(table *self, const id_lists *lists, size_t cost,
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

void pskv_table_reserve_rows(table *self, const void *list, size_t size, pskv_id_layout layout)
{
    id_lists lists = {{.list = &(pskv_term){list, .size = size}, .count = 1}, layout};
    pskv_table_reserve(self, &lists, pskv_row_store_cost(self->rows, NULL), NULL);
}

pskv_store_result pskv_table_count_bytes(table *self)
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

pskv_row_store *pskv_table_start_afresh(table *self)
{
    pskv_row_store *former = self->rows;
    self->rows = pskv_row_store_new(self->store.spec);
    self->store.is_ready = true;
    return former;
}
