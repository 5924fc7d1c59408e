/* Finding the tensors in a checkpoint's files, and checking that they are the manifest's. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/format1.h"
#include "common/checkpoint/safetensors.h"

/* `*data_start` is where the tensors' offsets count from. */
static pskv_status read_header(const pskv_saved_file *file, json_t **header, uint64_t *data_start,
                               pskv_error *error)
{
    uint64_t size = 0;
    pskv_status status = pskv_saved_file_read(file, 0, &size, sizeof size, error);
    char *text = status == PSKV_OK && size < file->digest.bytes ? malloc(size + 1) : NULL;
    if (text)
        status = pskv_saved_file_read(file, sizeof size, text, size, error);
    *header = text && status == PSKV_OK ? pskv_safetensors_parse(text, size) : NULL;
    *data_start = sizeof size + size;
    free(text);
    if (status == PSKV_OK && !*header)
        return pskv_fail(error, PSKV_ERR_DATA, "%s is damaged: it has no safetensors header",
                         file->path);
    return status;
}

static bool locate(const pskv_saved_file *file, json_t *tensor, uint64_t data_start,
                   uint64_t *offset, uint64_t *bytes)
{
    json_int_t begin, end;
    if (json_unpack(tensor, "{s:[I, I]}", "data_offsets", &begin, &end) != 0 || begin < 0 ||
        end < begin || data_start + (uint64_t)end > file->digest.bytes)
        return false;
    *offset = data_start + (uint64_t)begin;
    *bytes = (uint64_t)(end - begin);
    return true;
}

/* The value's tensor stands for its piece, and the others are looked up by their names. */
static bool find_arrays(const pskv_checkpoint *checkpoint, json_t *header, uint64_t data_start,
                        pskv_saved_piece *piece)
{
    const pskv_saved_key *key = &checkpoint->keys[piece->key];
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++) {
        if (!pskv_saved_key_has(key, array) || pskv_format1_lacks(checkpoint, array))
            continue;
        json_t *tensor = json_object_get(
            header, pskv_tensor_name_make(key->spec.name, piece->first, array).text);
        uint64_t bytes, unit_bytes = pskv_saved_key_unit_bytes(key, array);
        if (!locate(&checkpoint->files[piece->file], tensor, data_start, &piece->offsets[array],
                    &bytes))
            return false;
        if (array == PSKV_ARRAY_VALUE)
            piece->count = bytes / unit_bytes;
        if (array == PSKV_ARRAY_CANDIDATES)
            piece->num_candidates = bytes / unit_bytes;
        uint64_t units = array == PSKV_ARRAY_CANDIDATES ? piece->num_candidates
                         : array == PSKV_ARRAY_DROPPED  ? 1
                                                        : piece->count;
        const char *dtype = json_string_value(json_object_get(tensor, "dtype"));
        if (bytes != units * unit_bytes || piece->count > UINT32_MAX || !dtype ||
            strcmp(dtype, pskv_saved_key_dtype(key, array)) != 0)
            return false;
    }
    return true;
}

static pskv_status index_part(pskv_checkpoint *checkpoint, uint32_t part, size_t *capacity,
                              pskv_error *error)
{
    json_t *header, *tensor;
    uint64_t data_start;
    const char *name;
    pskv_status status = read_header(&checkpoint->files[part], &header, &data_start, error);
    json_object_foreach(header, name, tensor)
    {
        pskv_saved_piece piece = {.file = part};
        pskv_array array;
        size_t length;
        if (!pskv_tensor_name_parse(name, &length, &piece.first, &array) ||
            array != PSKV_ARRAY_VALUE)
            continue;
        const pskv_saved_key *key = pskv_map_get(&checkpoint->keys_by_name, name, length);
        if (key && key->from_worker && part + 1 < checkpoint->num_parts)
            continue; /* the servers' key, whose place the worker's tensor took */
        piece.key = key ? (uint32_t)(key - checkpoint->keys) : 0;
        if (!key || !find_arrays(checkpoint, header, data_start, &piece)) {
            status = pskv_fail(error, PSKV_ERR_DATA,
                               "%s is damaged: tensor %s does not fit the manifest",
                               checkpoint->files[part].path, pskv_quote(name).text);
            break;
        }
        checkpoint->pieces = pskv_memory_grow(checkpoint->pieces, capacity,
                                              checkpoint->num_pieces + 1, sizeof piece);
        checkpoint->pieces[checkpoint->num_pieces++] = piece;
    }
    json_decref(header);
    return status;
}

static int compare_pieces(const void *left, const void *right)
{
    const pskv_saved_piece *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

static pskv_status index_residuals(pskv_checkpoint *checkpoint, pskv_error *error)
{
    const pskv_saved_file *file = &checkpoint->files[checkpoint->num_parts];
    json_t *header;
    uint64_t data_start, offset, bytes;
    size_t capacity = 0;
    pskv_status status = read_header(file, &header, &data_start, error);
    for (uint32_t key = 0; key < checkpoint->num_keys && status == PSKV_OK; key++) {
        const pskv_key_spec *spec = &checkpoint->keys[key].spec;
        for (uint32_t rank = 0; spec->coding.kind && rank < checkpoint->num_workers; rank++) {
            pskv_tensor_name name = pskv_residual_name(spec->name, rank);
            if (!locate(file, json_object_get(header, name.text), data_start, &offset, &bytes) ||
                bytes != spec->count * sizeof(float)) {
                status = pskv_fail(error, PSKV_ERR_DATA, "%s is damaged at tensor %s", file->path,
                                   pskv_quote(name.text).text);
                break;
            }
            checkpoint->residuals =
                pskv_memory_grow(checkpoint->residuals, &capacity, checkpoint->num_residuals + 1,
                                 sizeof *checkpoint->residuals);
            checkpoint->residuals[checkpoint->num_residuals++] =
                (pskv_saved_residual){key, rank, offset};
        }
    }
    json_decref(header);
    return status;
}

pskv_status pskv_checkpoint_index(pskv_checkpoint *checkpoint, pskv_error *error)
{
    size_t capacity = 0;
    for (uint32_t part = 0; part < checkpoint->num_parts; part++) {
        pskv_status status = index_part(checkpoint, part, &capacity, error);
        if (status != PSKV_OK)
            return status;
    }
    if (checkpoint->num_pieces > 0)
        qsort(checkpoint->pieces, checkpoint->num_pieces, sizeof *checkpoint->pieces,
              compare_pieces);
    checkpoint->first_pieces = pskv_memory_new(checkpoint->num_keys + 1, sizeof(size_t));
    for (size_t key = 0, i = 0; key < checkpoint->num_keys; key++) {
        const pskv_key_spec *spec = &checkpoint->keys[key].spec;
        uint64_t covered = 0;
        bool gapless = true;
        for (; i < checkpoint->num_pieces && checkpoint->pieces[i].key == key; i++) {
            gapless &= checkpoint->pieces[i].first == covered;
            covered += checkpoint->pieces[i].count;
        }
        checkpoint->first_pieces[key + 1] = i;
        if (!spec->table && (!gapless || covered != spec->count))
            return pskv_fail(error, PSKV_ERR_DATA, "the parts of %s do not hold all of key %s",
                             checkpoint->path.text, pskv_quote(spec->name).text);
    }
    return index_residuals(checkpoint, error);
}

pskv_status pskv_checkpoint_states(const pskv_checkpoint *checkpoint, pskv_bytes **states,
                                   pskv_error *error)
{
    pskv_saved_file file_start = checkpoint->files[checkpoint->num_parts];
    if (checkpoint->num_residuals > 0) /* residuals come last, and are large */
        file_start.digest.bytes = checkpoint->residuals[0].offset;
    const pskv_saved_file *file = &file_start;
    pskv_bytes *all = calloc(1, checkpoint->num_workers * sizeof *all + file->digest.bytes);
    if (!all)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to read %s", file->path);
    uint8_t *content = (uint8_t *)(all + checkpoint->num_workers);
    json_t *header;
    uint64_t data_start, offset;
    pskv_status status = read_header(file, &header, &data_start, error);
    if (status == PSKV_OK)
        status = pskv_saved_file_read(file, 0, content, file->digest.bytes, error);
    for (uint32_t rank = 0; rank < checkpoint->num_workers && status == PSKV_OK; rank++) {
        char name[16];
        snprintf(name, sizeof name, "%u", rank);
        json_t *tensor = json_object_get(header, name);
        if (tensor && locate(file, tensor, data_start, &offset, &all[rank].size))
            all[rank].data = content + offset;
        else if (tensor)
            status =
                pskv_fail(error, PSKV_ERR_DATA, "%s is damaged at tensor %s", file->path, name);
    }
    json_decref(header);
    if (status == PSKV_OK)
        *states = all;
    else
        free(all);
    return status;
}
