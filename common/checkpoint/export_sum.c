#include "common/checkpoint/export_sum.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "common/checkpoint/export_format.h"
#include "common/checkpoint/merge.h"

/* Small enough to stay in the cache. A dense key is summed in blocks of just this size. */
#define BLOCK_BYTES ((size_t)128 << 10)
#define PLACE_STEP UINT64_C(0x9e3779b97f4a7c15)
#define FACTOR UINT64_C(0xbf58476d1ce4e5b9)

static inline uint64_t fold(uint64_t word)
{
    __uint128_t product = (__uint128_t)word * FACTOR;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Unlike in pskv_hash, no word waits for the one before. `label` is an id or a block's number. */
static inline uint64_t sum_bytes(uint64_t label, const uint8_t *bytes, size_t size)
{
    uint64_t place = pskv_mix(label + PLACE_STEP), sum = place, word;
    for (; size >= sizeof word; size -= sizeof word, bytes += sizeof word, place += PLACE_STEP) {
        memcpy(&word, bytes, sizeof word);
        sum += fold(word ^ place);
    }
    for (word = 0; size > 0; size--)
        word = word << 8 | bytes[size - 1];
    return sum + fold(word ^ place);
}

static pskv_status sum_dense(const pskv_checkpoint *checkpoint, size_t number, uint8_t *values,
                             uint64_t *sum, pskv_error *error)
{
    const pskv_saved_key *key = &checkpoint->keys[number];
    size_t width = pskv_dtype_size(key->spec.dtype), at_once = BLOCK_BYTES / width;
    const pskv_saved_piece *piece = &checkpoint->pieces[checkpoint->first_pieces[number]];
    for (uint64_t at = 0, count; at < key->spec.count; at += count) {
        while (at == piece->first + piece->count)
            piece++;
        size_t filled = at % at_once;
        count = PSKV_MIN(piece->first + piece->count - at, at_once - filled);
        pskv_status status =
            pskv_piece_read(&checkpoint->files[piece->file], key, piece, PSKV_ARRAY_VALUE,
                            at - piece->first, count, values + filled * width, error);
        if (status != PSKV_OK)
            return status;
        if (filled + count == at_once || at + count == key->spec.count)
            *sum += sum_bytes(at / at_once, values, (filled + count) * width);
    }
    return PSKV_OK;
}

static pskv_status sum_chunk(pskv_merge *merge, const uint64_t *padding_id, uint8_t *values,
                             uint64_t *sum, pskv_error *error)
{
    const pskv_merged *block = &merge->block;
    size_t row_bytes = pskv_key_row_bytes(&merge->key->spec);
    uint64_t own = 0;
    pskv_status status;
    while ((status = pskv_merge_next(merge, error)) == PSKV_OK && block->piece) {
        if (block->count > 0)
            status = pskv_piece_read(&merge->files[block->piece->file], merge->key, block->piece,
                                     PSKV_ARRAY_VALUE, block->first, block->span, values, error);
        if (status != PSKV_OK)
            return status;
        for (size_t i = 0; i < block->count; i++) {
            uint8_t *row = values + block->places[i] * row_bytes;
            if (padding_id && block->ids[i] == *padding_id)
                memset(row, 0, row_bytes);
            own += sum_bytes(block->ids[i], row, row_bytes);
        }
    }
    *sum += own;
    return status;
}

static pskv_status sum_table(const pskv_checkpoint *checkpoint, size_t number,
                             const uint64_t *padding_id, uint8_t *values, uint64_t *sum,
                             pskv_error *error)
{
    const pskv_saved_key *key = &checkpoint->keys[number];
    size_t at_once = PSKV_MAX(1, BLOCK_BYTES / pskv_key_row_bytes(&key->spec));
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[number], end;
         i < checkpoint->first_pieces[number + 1] && status == PSKV_OK; i = end) {
        end = pskv_checkpoint_chunk_end(checkpoint, i);
        pskv_merge merge = {key, checkpoint->files, &checkpoint->pieces[i], end - i,
                            .most_at_once = at_once};
        status = sum_chunk(&merge, padding_id, values, sum, error);
        pskv_merge_clear(&merge);
    }
    return status;
}

uint64_t pskv_export_sum_rows(const uint64_t *ids, const void *rows, size_t count, size_t row_bytes)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += sum_bytes(ids[i], (const uint8_t *)rows + i * row_bytes, row_bytes);
    return sum;
}

uint64_t pskv_export_sum_dense(const void *values, size_t bytes)
{
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES)
        sum += sum_bytes(at / BLOCK_BYTES, (const uint8_t *)values + at,
                         PSKV_MIN(BLOCK_BYTES, bytes - at));
    return sum;
}

pskv_status pskv_export_sum_saved(const pskv_checkpoint *checkpoint, size_t key,
                                  const uint64_t *padding_id, uint64_t *sum, pskv_error *error)
{
    const pskv_key_spec *spec = &checkpoint->keys[key].spec;
    uint8_t *values = pskv_memory_must_have(
        malloc(PSKV_MAX(BLOCK_BYTES, spec->table ? pskv_key_row_bytes(spec) : 0)));
    *sum = 0;
    pskv_status status = spec->table ? sum_table(checkpoint, key, padding_id, values, sum, error)
                                     : sum_dense(checkpoint, key, values, sum, error);
    free(values);
    return status;
}

uint64_t pskv_export_sum_key(const char *entry, const char *text, uint64_t values_sum)
{
    const char *name = entry + strlen(PSKV_EXPORT_KEY_PREFIX);
    return pskv_mix(pskv_hash(entry, strlen(entry)) + pskv_hash(text, strlen(text))) +
           pskv_mix(pskv_hash(name, strlen(name)) + values_sum);
}

pskv_phrase pskv_export_sum_text(uint64_t sum)
{
    pskv_phrase phrase;
    snprintf(phrase.text, sizeof phrase.text, "%016" PRIx64, sum);
    return phrase;
}
