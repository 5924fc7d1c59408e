#include "server/table/copy.h"

#include <stdlib.h>
#include <string.h>

#include "server/table/blocks.h"
#include "server/table/record.h"
#include "server/table/saved_rows.h"

/* A store is outrun when it has sent each of its rows and candidates this often, on average. */
#define MOST_PASSES 3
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
    pskv_codec_dropped_rows(codec, &store->dropped);
}

void pskv_rows_write_copy(pskv_codec *codec, pskv_row_store *store, pskv_copy_progress *progress)
{
    /* As much as a piece of a request, so that a step takes no longer than one of those. */
    size_t step_bytes = store->spec->chunk_elements * pskv_key_record_bytes(store->spec);
    size_t record_bytes = PREFIX_BYTES + pskv_record_bytes(store);
    size_t most = step_bytes / record_bytes + 1, count = 0;
    uint32_t *cursor = &progress->position;
    *cursor = store->copied.words ? PSKV_MIN(*cursor, store->count) : 0;
    if (!store->copied.words)
        pskv_bits_fill(&store->copied, 0);
    uint8_t *records = pskv_memory_new(PSKV_MIN(most, store->count) + 1, record_bytes);
    uint8_t *to = records;
    progress->has_more = false;
    for (uint32_t seen = 0; seen < store->count; seen++, ++*cursor) {
        uint32_t row = *cursor = *cursor < store->count ? *cursor : 0;
        if (pskv_bits_get(store->copied, row))
            continue;
        if ((progress->has_more = count == most))
            break;
        pskv_bits_set(&store->copied, row);
        pskv_record_read(store, row, mempcpy(to, &row, sizeof row));
        to += record_bytes;
        count++;
    }
    size_t size = (size_t)(to - records);
    code_store(codec, store);
    pskv_codec_u32(codec, &store->count);
    pskv_codec_bytes(codec, &(const void *){records}, &size);
    free(records);
    progress->sent += count;
    progress->has_more |=
        pskv_candidates_write_copy(codec, &store->candidates, step_bytes, &progress->sent);
    progress->is_outrun = progress->has_more &&
                          progress->sent >= MOST_PASSES * (store->count + store->candidates.count);
    if (!progress->has_more)
        pskv_row_store_forget_copy(store);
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

void pskv_rows_read_copy(pskv_codec *codec, pskv_row_store *store)
{
    const void *records = NULL;
    size_t size = 0;
    uint32_t count = 0;
    code_store(codec, store);
    pskv_codec_u32(codec, &count);
    pskv_codec_bytes(codec, &records, &size);
    while (store->count > count && !codec->failed)
        pskv_row_store_remove(store, store->count - 1);
    size_t record_bytes = PREFIX_BYTES + pskv_record_bytes(store);
    codec->failed |= size % record_bytes != 0;
    for (size_t offset = 0; offset < size && !codec->failed; offset += record_bytes)
        codec->failed = !read_record(store, (const uint8_t *)records + offset);
    pskv_candidates_read_copy(codec, &store->candidates);
}
