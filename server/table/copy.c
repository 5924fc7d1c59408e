#include "server/table/copy.h"

#include <stdlib.h>
#include <string.h>

#include "server/table/blocks.h"
#include "server/table/candidate_copy.h"
#include "server/table/record.h"
#include "server/table/saved_rows.h"

/* A record is the row's number, and then the row as it is saved. */
#define PREFIX_BYTES sizeof(uint32_t)

static void code_size(pskv_codec *codec, size_t *size)
{
    uint64_t wide = *size;
    pskv_codec_u64(codec, &wide);
    *size = wide;
}

/* The primary starts the copy anew when this changes, as rows that are there have room for no
 * other. */
static void code_slot_bytes(pskv_codec *codec, pskv_row_store *store, size_t slot)
{
    size_t bytes = store->slot_bytes[slot];
    code_size(codec, &bytes);
    size_t full = store->optimizer.rule == PSKV_RULE_ROWWISE_ADAGRAD
                      ? pskv_dtype_size(pskv_dtype_wide(store->spec->dtype))
                      : pskv_key_wide_row_bytes(store->spec);
    if (bytes == store->slot_bytes[slot] && (bytes == 0 || bytes == full))
        return;
    codec->failed |= store->count > 0 || bytes != full;
    if (!codec->failed)
        store->slot_bytes[slot] = bytes;
}

static void code_sweep(pskv_codec *codec, pskv_sweep *sweep)
{
    pskv_codec_u64(codec, &sweep->unseen);
    pskv_codec_u64(codec, &sweep->due);
}

static void code_store(pskv_codec *codec, pskv_row_store *store)
{
    pskv_store_code_optimizer(codec, store->spec, &store->optimizer);
    pskv_codec_u64(codec, &store->steps);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        code_slot_bytes(codec, store, slot);
    code_size(codec, &store->unfunded_bytes);
    pskv_codec_u32(codec, &store->most_rows);
    pskv_codec_u32(codec, &store->hand);
    pskv_codec_enum(codec, &store->sector, PSKV_SECTORS - 1);
    pskv_codec_u32(codec, &store->added);
    pskv_codec_u64(codec, &store->version);
    pskv_codec_u32(codec, &store->sweep_hand);
    code_sweep(codec, &store->row_sweep);
    code_sweep(codec, &store->candidate_sweep);
    pskv_codec_u64(codec, &store->candidates.random);
    pskv_codec_enum(codec, &store->candidates.next_swept, PSKV_CANDIDATE_SHARDS - 1);
    pskv_codec_dropped_rows(codec, &store->dropped);
}

static void code_start(pskv_codec *codec, table *chunk, bool *is_first)
{
    pskv_codec_bool(codec, is_first);
    pskv_codec_u32(codec, &chunk->init_serial);
    pskv_codec_u32(codec, &chunk->init_result);
}

void pskv_table_begin_copy(table_view *self, pskv_row_store *store)
{
    pskv_bits *chosen = &self->chosen[PSKV_CHANGED];
    if (self->view.baseline == PSKV_EMPTY_BACKUP)
        pskv_row_store_forget_copy(store);
    self->rows.is_for_backup = true;
    self->view.counts.is_whole = !store->copied.words;
    pskv_bits_fill(chosen, store->count);
    pskv_bits_keep(*chosen, store->copied, false);
    pskv_bits_keep(self->rows.kept.needed, *chosen, true);
    pskv_bits_fill(&store->copied, store->count);
    self->rows_left = pskv_bits_count(*chosen);
    self->view.extents[PSKV_CHANGED] =
        (pskv_extent){self->rows_left, .candidates = pskv_candidates_begin_copy(&self->candidates)};
}

void pskv_table_end_copy(const table_view *self, pskv_row_store *store)
{
    pskv_bits_keep(store->copied, self->chosen[PSKV_CHANGED], false);
    pskv_candidates_forget_copy(&store->candidates, self->candidates.released);
}

static void write_rows(table_view *self, pskv_codec *codec, size_t step_bytes)
{
    size_t record_bytes = PREFIX_BYTES + pskv_record_bytes(&self->rows.rows);
    size_t count = PSKV_MIN(step_bytes / record_bytes + 1, self->rows_left);
    size_t size = count * record_bytes;
    uint8_t *records = pskv_memory_new(count + 1, record_bytes);
    for (uint8_t *to = records; to < records + size; to += record_bytes) {
        uint32_t row = (uint32_t)pskv_bits_next(self->chosen[PSKV_CHANGED], self->next_row);
        pskv_pinned_rows_read(&self->rows, row, mempcpy(to, &row, sizeof row));
        pskv_bits_unset(self->chosen[PSKV_CHANGED], row);
        pskv_bits_unset(self->rows.kept.needed, row);
        self->next_row = row;
    }
    self->rows_left -= count;
    pskv_kept_release(&self->rows.kept, (uint32_t)self->next_row);
    pskv_codec_u32(codec, &self->rows.rows.count);
    pskv_codec_bytes(codec, &(const void *){records}, &size);
    free(records);
}

bool pskv_table_write_copy(pskv_chunk_view *view, pskv_codec *codec)
{
    table_view *self = (table_view *)view;
    table *chunk = (table *)view->store;
    /* As much as a piece of a request, so that a step takes no longer than one of those. */
    size_t step_bytes =
        view->store->spec->chunk_elements * pskv_key_record_bytes(view->store->spec);
    bool is_current = self->num_steps++ == 0;
    code_start(codec, chunk, &(bool){is_current && view->counts.is_whole});
    code_store(codec, &self->rows.rows);
    write_rows(self, codec, step_bytes);
    bool has_more =
        pskv_candidates_write_copy(codec, &self->candidates, step_bytes) || self->rows_left > 0;
    if (is_current && !has_more) /* no view follows */
        pskv_row_store_forget_copy(chunk->rows);
    return has_more;
}

static bool read_record(pskv_row_store *store, const uint8_t *record)
{
    uint32_t row;
    memcpy(&row, record, sizeof row);
    uint64_t id = pskv_id_at(record + PREFIX_BYTES, PSKV_ARRAY_OF_IDS, 0);
    /* Until a copy is whole, it can have an id in its old row and in its new one. */
    uint32_t former = pskv_row_store_find(store, id);
    store->may_share_tags |= former != PSKV_NO_ROW && former != row;
    if (row > store->count || row == PSKV_NO_ROW || !pskv_row_store_claim(store, row, id))
        return false;
    pskv_saved_row_write(store, row, record + PREFIX_BYTES);
    return true;
}

static void read_rows(pskv_codec *codec, pskv_row_store *store)
{
    const void *records = NULL;
    size_t size = 0;
    uint32_t count = 0;
    pskv_codec_u32(codec, &count);
    pskv_codec_bytes(codec, &records, &size);
    while (store->count > count && !codec->failed)
        pskv_row_store_remove(store, store->count - 1);
    size_t record_bytes = PREFIX_BYTES + pskv_record_bytes(store);
    codec->failed |= size % record_bytes != 0;
    for (size_t offset = 0; offset < size && !codec->failed; offset += record_bytes)
        codec->failed = !read_record(store, (const uint8_t *)records + offset);
}

void pskv_table_take_copy(pskv_chunk_store *store, pskv_codec *codec)
{
    table *self = (table *)store;
    bool is_first = false;
    code_start(codec, self, &is_first);
    if (is_first || !store->is_ready)
        pskv_row_store_free(pskv_table_start_afresh(self));
    code_store(codec, self->rows);
    read_rows(codec, self->rows);
    pskv_candidates_read_copy(codec, &self->rows->candidates);
    codec->failed |= pskv_table_count_bytes(self) & PSKV_STORE_NO_MEMORY;
}
