#include "common/checkpoint/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/checkpoint/format1.h"

static pskv_status check_size(const pskv_saved_file *file, pskv_error *error)
{
    uint64_t bytes = (uint64_t)file->facts.st_size;
    if (bytes != file->digest.bytes)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is damaged: it has %" PRIu64 " bytes, and the manifest says %" PRIu64,
                         file->path, bytes, file->digest.bytes);
    return PSKV_OK;
}

pskv_status pskv_checkpoint_verify(const pskv_checkpoint *checkpoint, uint32_t number,
                                   pskv_error *error)
{
    const pskv_saved_file *file = &checkpoint->files[number];
    pskv_digest digest;
    pskv_status status = pskv_saved_file_digest(file, &digest, error);
    if (status == PSKV_OK && strcmp(digest.sha256, file->digest.sha256) != 0)
        return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: it does not match its checksum",
                         file->path);
    return status;
}

pskv_status pskv_checkpoint_open(const pskv_path *path, bool verify, pskv_checkpoint *checkpoint,
                                 pskv_error *error)
{
    *checkpoint = (pskv_checkpoint){.path = *path};
    pskv_status status = pskv_manifest_read(checkpoint, error);
    for (uint32_t i = 0; i <= checkpoint->num_parts && status == PSKV_OK; i++) {
        status = check_size(&checkpoint->files[i], error);
        if (status == PSKV_OK && verify)
            status = pskv_checkpoint_verify(checkpoint, i, error);
    }
    return status != PSKV_OK ? status : pskv_checkpoint_index(checkpoint, error);
}

void pskv_checkpoint_close(pskv_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        pskv_key_clear(&checkpoint->keys[i].spec);
    for (uint32_t i = 0; checkpoint->files && i <= checkpoint->num_parts; i++) {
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

uint64_t pskv_checkpoint_count(const pskv_checkpoint *checkpoint, size_t key)
{
    uint64_t count = 0;
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++)
        count += checkpoint->pieces[i].count;
    return count;
}

pskv_status pskv_checkpoint_table_counts(const pskv_checkpoint *checkpoint, size_t key,
                                         uint64_t *candidates, pskv_dropped_rows *dropped,
                                         pskv_error *error)
{
    *candidates = 0;
    *dropped = (pskv_dropped_rows){0};
    for (size_t i = checkpoint->first_pieces[key]; i < checkpoint->first_pieces[key + 1]; i++) {
        pskv_dropped_rows own;
        pskv_status status = pskv_checkpoint_read(checkpoint, &checkpoint->pieces[i],
                                                  PSKV_ARRAY_DROPPED, 0, 1, &own, error);
        if (status != PSKV_OK)
            return status;
        *candidates += checkpoint->pieces[i].num_candidates;
        pskv_dropped_rows_add(dropped, own);
    }
    return PSKV_OK;
}

pskv_status pskv_checkpoint_read(const pskv_checkpoint *checkpoint, const pskv_saved_piece *piece,
                                 pskv_array array, uint64_t first, size_t count, void *data,
                                 pskv_error *error)
{
    if (pskv_format1_lacks(checkpoint, array)) {
        pskv_format1_make_up(piece, array, first, count, data);
        return PSKV_OK;
    }
    const pskv_saved_file *file = &checkpoint->files[piece->file];
    size_t unit_bytes = pskv_saved_key_unit_bytes(&checkpoint->keys[piece->key], array);
    return pskv_saved_file_read(file, piece->offsets[array] + first * unit_bytes, data,
                                count * unit_bytes, error);
}
