#include "common/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/format1.h"
#include "common/model/optimizer.h"

pskv_status pskv_checkpoint_verify(const pskv_checkpoint *checkpoint, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (uint32_t i = 0; i < checkpoint->num_files && status == PSKV_OK; i++)
        status = pskv_saved_file_verify(&checkpoint->files[i], error);
    return status;
}

pskv_status pskv_checkpoint_open(const pskv_path *path, bool verify, pskv_checkpoint *checkpoint,
                                 pskv_error *error)
{
    pskv_status status = pskv_manifest_read(path, checkpoint, error);
    if (status != PSKV_OK ||
        (verify && (status = pskv_checkpoint_verify(checkpoint, error)) != PSKV_OK))
        return status;
    status = pskv_checkpoint_index(checkpoint, error);
    if (status == PSKV_OK)
        status = pskv_checkpoint_index_residuals(checkpoint, error);
    /* A damaged header can make any file look wrong. */
    if (status == PSKV_ERR_DATA && !verify)
        pskv_checkpoint_verify(checkpoint, error);
    return status;
}

void pskv_checkpoint_close(pskv_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        pskv_key_clear(&checkpoint->keys[i].spec);
    for (uint32_t i = 0; i < checkpoint->num_files; i++) {
        if (checkpoint->files[i].descriptor >= 0)
            close(checkpoint->files[i].descriptor);
        free(checkpoint->files[i].path);
    }
    pskv_map_clear(&checkpoint->keys_by_name);
    free(checkpoint->keys);
    free(checkpoint->files);
    free(checkpoint->pieces);
    free(checkpoint->residuals);
    free(checkpoint->first_pieces);
}

size_t pskv_checkpoint_chunk_end(const pskv_checkpoint *checkpoint, size_t first)
{
    const pskv_saved_piece *pieces = checkpoint->pieces;
    size_t end = first + 1;
    while (end < checkpoint->first_pieces[pieces[first].key + 1] &&
           pieces[end].chunk == pieces[first].chunk)
        end++;
    return end;
}

void pskv_checkpoint_table_counts(const pskv_checkpoint *checkpoint, size_t key,
                                  pskv_chunk_counts *counts)
{
    *counts = (pskv_chunk_counts){0};
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1];
         i = pskv_checkpoint_chunk_end(checkpoint, i)) {
        const pskv_chunk_counts *own = &checkpoint->pieces[i].counts;
        counts->rows += own->rows;
        counts->candidates += own->candidates;
        pskv_dropped_rows_add(&counts->dropped, own->dropped);
    }
}

uint64_t pskv_checkpoint_count(const pskv_checkpoint *checkpoint, size_t key)
{
    pskv_chunk_counts counts = {.rows = checkpoint->keys[key].spec.count};
    if (checkpoint->keys[key].spec.table)
        pskv_checkpoint_table_counts(checkpoint, key, &counts);
    return counts.rows;
}

pskv_saved_key pskv_piece_key(const pskv_saved_key *key, const pskv_saved_piece *piece)
{
    pskv_saved_key own = *key;
    own.version = piece->counts.version;
    own.steps = piece->counts.steps;
    if (piece->counts.rule != key->last.rule && piece->counts.rule == key->spec.optimizer.rule)
        own.last = key->spec.optimizer;
    else if (piece->counts.rule != key->last.rule)
        pskv_optimizer_defaults((pskv_rule)piece->counts.rule, &own.last, NULL);
    for (pskv_array array = PSKV_ARRAY_MASTER; array < PSKV_ARRAY_IDS; array++)
        own.arrays = (own.arrays & ~(1u << array)) | (piece->offsets[array] > 0) << array;
    return own;
}

pskv_status pskv_piece_read(const pskv_saved_file *file, const pskv_saved_key *key,
                            const pskv_saved_piece *piece, pskv_array array, uint64_t first,
                            size_t count, void *data, pskv_error *error)
{
    if (array == PSKV_ARRAY_USES && !piece->offsets[array]) {
        pskv_format1_make_up_uses(piece, first, count, data);
        return PSKV_OK;
    }
    size_t unit_bytes = pskv_saved_key_unit_bytes(key, array);
    return pskv_saved_file_read(file, piece->offsets[array] + first * unit_bytes, data,
                                count * unit_bytes, error);
}

pskv_status pskv_checkpoint_lacks_key(const pskv_checkpoint *checkpoint, const char *name,
                                      pskv_status status, pskv_error *error)
{
    pskv_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        pskv_suggestion_offer(&suggestion, checkpoint->keys[i].spec.name);
    pskv_fail(error, status, "%s has no key %s", checkpoint->path.text, pskv_quote(name).text);
    if (suggestion.best)
        pskv_text_append(error->message, sizeof error->message, " (did you mean %s?)",
                         pskv_quote(suggestion.best).text);
    else
        pskv_text_append(error->message, sizeof error->message,
                         ": `checkpoint inspect` lists them");
    return status;
}
