#include "server/table/copy.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

/* A store is outrun when it has sent each of its rows this often, on average. */
#define MOST_PASSES 3
/* A record is the row's number, its heat, and then the row as it is saved. */
#define PREFIX_BYTES (sizeof(uint32_t) + 1)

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
                      ? pskv_dtype_size(store->spec->dtype)
                      : store->row_bytes;
    if (bytes == store->slot_bytes[slot] && (bytes == 0 || bytes == full))
        return;
    codec->failed |= store->count > 0 || bytes != full;
    if (!codec->failed)
        store->slot_bytes[slot] = bytes;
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
    pskv_codec_u64(codec, &store->evictions);
}

static uint8_t *write_record(const pskv_row_store *store, uint32_t row, uint8_t *to)
{
    to = mempcpy(to, &row, sizeof row);
    *to++ = *pskv_row_store_heat(store, row);
    for (pskv_array i = 0; i < PSKV_NUM_ARRAYS; i++) {
        pskv_array array = (PSKV_ARRAY_IDS + i) % PSKV_NUM_ARRAYS;
        size_t bytes = pskv_row_store_array_bytes(store, array);
        if (bytes > 0)
            to += pskv_row_store_export(store, array, (uint64_t)row * bytes, bytes, to);
    }
    return to;
}

void pskv_rows_write_copy(pskv_codec *codec, pskv_row_store *store, pskv_copy_progress *progress)
{
    /* As much as a piece of a request, so that a step takes no longer than one of those. */
    size_t step_bytes = store->spec->chunk_elements * pskv_key_record_bytes(store->spec);
    size_t record_bytes = PREFIX_BYTES + pskv_row_store_saved_bytes(store);
    size_t most = step_bytes / record_bytes + 1, count = 0;
    uint32_t *cursor = &progress->position;
    if (!store->copied)
        *cursor = 0;
    store->copied = pskv_memory_grow(store->copied, &store->copied_capacity, store->count / 64 + 1,
                                     sizeof *store->copied);
    uint8_t *records = pskv_memory_new(PSKV_MIN(most, store->count) + 1, record_bytes);
    uint8_t *to = records;
    progress->has_more = false;
    for (uint32_t seen = 0; seen < store->count; seen++, ++*cursor) {
        uint32_t row = *cursor = *cursor < store->count ? *cursor : 0;
        if (store->copied[row / 64] >> row % 64 & 1)
            continue;
        if ((progress->has_more = count == most))
            break;
        store->copied[row / 64] |= UINT64_C(1) << row % 64;
        to = write_record(store, row, to);
        count++;
    }
    size_t size = (size_t)(to - records);
    code_store(codec, store);
    pskv_codec_bytes(codec, &(const void *){records}, &size);
    free(records);
    progress->sent += count;
    progress->is_outrun =
        progress->has_more && progress->sent >= MOST_PASSES * (uint64_t)store->count;
    if (!progress->has_more)
        pskv_row_store_forget_copy(store);
}

void pskv_rows_read_copy(pskv_codec *codec, pskv_row_store *store)
{
    const void *records = NULL;
    size_t size = 0;
    code_store(codec, store);
    pskv_codec_bytes(codec, &records, &size);
    size_t record_bytes = PREFIX_BYTES + pskv_row_store_saved_bytes(store);
    codec->failed |= size % record_bytes != 0;
    for (size_t offset = 0; offset < size && !codec->failed; offset += record_bytes) {
        const uint8_t *record = (const uint8_t *)records + offset;
        uint32_t row;
        uint64_t id;
        memcpy(&row, record, sizeof row);
        memcpy(&id, record + PREFIX_BYTES, sizeof id);
        codec->failed = !pskv_row_store_claim(store, row, id);
        if (codec->failed)
            return;
        *pskv_row_store_heat(store, row) = record[sizeof row];
        pskv_row_store_write(store, row, record + PREFIX_BYTES);
    }
}
