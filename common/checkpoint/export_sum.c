#include "common/checkpoint/export_sum.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "common/checkpoint/export_format.h"

/* Small enough to stay in the cache. A dense key is summed in blocks of just this size. */
#define BLOCK_BYTES ((size_t)128 << 10)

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
            *sum += pskv_export_sum_run(at / at_once, values, (filled + count) * width);
    }
    return PSKV_OK;
}

static pskv_status sum_table(const pskv_checkpoint *checkpoint, size_t number, uint8_t *values,
                             uint64_t *sum, pskv_error *error)
{
    const pskv_saved_key *key = &checkpoint->keys[number];
    size_t row_bytes = pskv_key_row_bytes(&key->spec),
           at_once = PSKV_MAX(1, BLOCK_BYTES / row_bytes);
    uint64_t *ids = pskv_memory_must_have(malloc(at_once * sizeof *ids));
    pskv_status status = PSKV_OK;
    for (size_t i = checkpoint->first_pieces[number]; i < checkpoint->first_pieces[number + 1];
         i++) {
        const pskv_saved_piece *piece = &checkpoint->pieces[i];
        const pskv_saved_file *file = &checkpoint->files[piece->file];
        for (uint64_t first = 0, count; first < piece->count && status == PSKV_OK; first += count) {
            count = PSKV_MIN(at_once, piece->count - first);
            status = pskv_piece_read(file, key, piece, PSKV_ARRAY_IDS, first, count, ids, error);
            if (status == PSKV_OK)
                status = pskv_piece_read(file, key, piece, PSKV_ARRAY_VALUE, first, count, values,
                                         error);
            if (status == PSKV_OK)
                *sum += pskv_export_sum_rows(ids, values, count, row_bytes);
        }
    }
    free(ids);
    return status;
}

uint64_t pskv_export_sum_rows(const uint64_t *ids, const void *rows, size_t count, size_t row_bytes)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += pskv_export_sum_run(ids[i], (const uint8_t *)rows + i * row_bytes, row_bytes);
    return sum;
}

uint64_t pskv_export_sum_dense(const void *values, size_t bytes)
{
    uint64_t sum = 0;
    for (size_t at = 0; at < bytes; at += BLOCK_BYTES)
        sum += pskv_export_sum_run(at / BLOCK_BYTES, (const uint8_t *)values + at,
                                   PSKV_MIN(BLOCK_BYTES, bytes - at));
    return sum;
}

pskv_status pskv_export_sum_saved(const pskv_checkpoint *checkpoint, size_t key, uint64_t *sum,
                                  pskv_error *error)
{
    const pskv_key_spec *spec = &checkpoint->keys[key].spec;
    uint8_t *values = pskv_memory_must_have(
        malloc(PSKV_MAX(BLOCK_BYTES, spec->table ? pskv_key_row_bytes(spec) : 0)));
    *sum = 0;
    pskv_status status = spec->table ? sum_table(checkpoint, key, values, sum, error)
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
