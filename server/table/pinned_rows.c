#include "server/table/pinned_rows.h"

#include <stdlib.h>
#include <string.h>

#include "server/table/arrays.h"
#include "server/table/blocks.h"
#include "server/table/record.h"

#define INDEX_BYTES_PER_ROW 16

void pskv_pinned_rows_init(pskv_pinned_rows *self, pskv_row_store *store, pskv_budget *budget,
                           bool is_indexed)
{
    *self = (pskv_pinned_rows){.rows = *store, .is_indexed = is_indexed};
    size_t num_blocks = store->count ? place_of(store, store->count - 1).block + 1 : 0;
    self->rows.blocks = pskv_memory_new(num_blocks, sizeof *store->blocks);
    self->rows.blocks_capacity = num_blocks;
    if (num_blocks > 0)
        memcpy(self->rows.blocks, store->blocks, num_blocks * sizeof *store->blocks);
    /* Spare bytes in each record stand for its place in the index. */
    pskv_kept_init(&self->kept, budget, store->count,
                   pskv_record_bytes(store) + is_indexed * INDEX_BYTES_PER_ROW);
    LIST_INSERT_HEAD(&store->pinned, self, link);
}

void pskv_pinned_rows_clear(pskv_pinned_rows *self)
{
    LIST_REMOVE(self, link);
    for (size_t i = 0; self->state_bytes && i < self->rows.blocks_capacity; i++)
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
            pskv_array_free(self->rows.blocks[i].slots[slot], true);
    self->kept.budget->pinned_bytes -= self->state_bytes;
    pskv_kept_clear(&self->kept);
    pskv_index_clear(&self->index);
    free(self->rows.blocks);
}

void pskv_pinned_rows_keep(const pskv_row_store *store, uint32_t row)
{
    pskv_pinned_rows *self;
    LIST_FOREACH (self, &store->pinned, link) {
        uint8_t *record =
            pskv_bits_get(self->kept.needed, row) ? pskv_kept_add(&self->kept, row) : NULL;
        if (record)
            pskv_record_read(&self->rows, row, record);
        if (record && self->is_indexed)
            self->kept.is_lost |= !pskv_index_add(&self->index, tag_of(*id_of(store, row)), row);
    }
}

/* State that a block has got since the instant is as it started, in the rows that have not changed.
 */
static void take_state(pskv_pinned_rows *self, pskv_row_store *store)
{
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        self->state_bytes += self->rows.slot_bytes[slot] * self->rows.count;
    self->kept.budget->pinned_bytes += self->state_bytes;
    for (size_t i = 0; self->state_bytes && i < self->rows.blocks_capacity; i++) {
        memcpy(self->rows.blocks[i].slots, store->blocks[i].slots, sizeof store->blocks->slots);
        memset(store->blocks[i].slots, 0, sizeof store->blocks->slots);
    }
}

/* Beside a backup's there is one view at most, a save's. */
void pskv_pinned_rows_take_state(pskv_row_store *store)
{
    pskv_pinned_rows *self;
    LIST_FOREACH (self, &store->pinned, link) {
        if (self->is_for_backup) {
            pskv_kept_release(&self->kept, self->kept.count);
            self->kept.is_lost = true;
        } else if (!self->state_bytes) {
            take_state(self, store);
        }
    }
}

static const row_mark *mark_in_record(const pskv_pinned_rows *self, const uint8_t *record)
{
    return (const row_mark *)(record + pskv_record_offset(&self->rows, PSKV_ARRAY_USES));
}

void pskv_pinned_rows_revert(const pskv_pinned_rows *self, pskv_row_store *store)
{
    store->no_memory |= self->kept.is_lost;
    store->version = self->rows.version;
    store->dropped = self->rows.dropped;
    /* Every row from the store's count on has been kept, so each of those is the next. */
    for (uint32_t row = 0; row < self->rows.count && !store->no_memory; row++) {
        const uint8_t *record = pskv_kept_find(&self->kept, row);
        if (record) {
            uint64_t id = pskv_pinned_rows_id(self, row);
            bool is_in_place = row < store->count && *id_of(store, row) == id;
            if (!is_in_place && !pskv_row_store_claim(store, row, id))
                return;
            before_change(store, row);
            memcpy(pskv_row_store_value(store, row), pskv_pinned_rows_value(self, row),
                   store->row_bytes);
            set_age(store, uses_of(store, row), mark_in_record(self, record)->stamp);
        }
        *uses_of(store, row) = 1; /* as every load that ends leaves them */
    }
}

/* How many rows from `first` on, up to `most`, are chosen and lie together as they were. */
static size_t count_run(const pskv_pinned_rows *self, pskv_bits chosen, uint32_t first, size_t most)
{
    row_place place = place_of(&self->rows, first);
    size_t count = 0;
    most = PSKV_MIN(most, place.block_rows - place.within);
    while (count < most) {
        size_t word = (first + count) / 64, bit = (first + count) % 64;
        uint64_t others = ~(chosen.words[word] & self->kept.needed.words[word]) >> bit;
        count += others ? (size_t)__builtin_ctzll(others) : 64 - bit;
        if (others)
            break;
    }
    return PSKV_MIN(count, most);
}

void pskv_pinned_rows_scan(const pskv_pinned_rows *self, pskv_bits chosen, pskv_array array,
                           uint64_t *row, size_t count, uint8_t *to)
{
    size_t offset = pskv_record_offset(&self->rows, array);
    size_t bytes = pskv_record_field_bytes(&self->rows, array);
    for (size_t run; count > 0; count -= run, *row += run) {
        uint32_t first = (uint32_t)(*row = pskv_bits_next(chosen, *row));
        run = count_run(self, chosen, first, count);
        if (run > 0)
            to = pskv_record_read_field(&self->rows, array, first, run, to);
        else
            to = mempcpy(to, pskv_kept_find(&self->kept, first) + offset, bytes);
        run = PSKV_MAX(run, 1);
    }
}

void pskv_pinned_rows_read(const pskv_pinned_rows *self, uint32_t row, uint8_t *record)
{
    const uint8_t *kept = pskv_kept_find(&self->kept, row);
    if (kept)
        memcpy(record, kept, pskv_record_bytes(&self->rows));
    else
        pskv_record_read(&self->rows, row, record);
}

uint64_t pskv_pinned_rows_id(const pskv_pinned_rows *self, uint32_t row)
{
    const uint8_t *record = pskv_kept_find(&self->kept, row);
    return record ? pskv_id_at(record, PSKV_ARRAY_OF_IDS, 0) : *id_of(&self->rows, row);
}

const uint8_t *pskv_pinned_rows_value(const pskv_pinned_rows *self, uint32_t row)
{
    const uint8_t *record = pskv_kept_find(&self->kept, row);
    return record ? record + sizeof(uint64_t) : value_at(&self->rows, place_of(&self->rows, row));
}

bool pskv_pinned_rows_has_expired(const pskv_pinned_rows *self, uint32_t row)
{
    const uint8_t *record = self->rows.spec->ttl ? pskv_kept_find(&self->kept, row) : NULL;
    if (!record)
        return self->rows.spec->ttl && has_expired(&self->rows, row);
    return mark_in_record(self, record)->stamp > self->rows.spec->ttl;
}

uint32_t pskv_pinned_rows_find_kept(const pskv_pinned_rows *self, uint64_t id)
{
    pskv_index_cursor cursor = pskv_index_search(&self->index, tag_of(id));
    uint32_t row;
    do
        row = pskv_index_next(&cursor);
    while (row != PSKV_NO_ROW && pskv_pinned_rows_id(self, row) != id);
    return row;
}
