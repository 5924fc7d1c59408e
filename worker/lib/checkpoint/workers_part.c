#include "worker/lib/checkpoint/workers_part.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/safetensors.h"
#include "worker/lib/checkpoint/tensors.h"

/* A reader counts a piece's elements in 32 bits. */
#define PIECE_ELEMENTS (UINT64_C(1) << 30)

static pskv_status add_next(pskv_workers_part *part, pskv_codec *list, uint32_t rank,
                            pskv_error *error)
{
    pskv_saved_key *key = pskv_memory_new(1, sizeof *key);
    part->keys =
        pskv_memory_grow(part->keys, &part->capacity, part->num_keys + 1, sizeof(pskv_saved_key *));
    part->keys[part->num_keys++] = key;
    if (pskv_tensor_list_next(list, key, error) != PSKV_OK)
        return PSKV_ERR_DATA;
    const char *name = key->spec.name;
    if (pskv_map_get(&part->keys_by_name, name, strlen(name)))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "tensor %s was given twice, the second time by worker %u: each needs a "
                         "name of its own",
                         pskv_quote(name).text, rank);
    pskv_map_put(&part->keys_by_name, name, strlen(name), key);
    part->bytes[rank] += key->spec.count * pskv_dtype_size(key->spec.dtype);
    return PSKV_OK;
}

pskv_status pskv_workers_part_plan(pskv_workers_part *part, const pskv_bytes *lists,
                                   uint32_t num_workers, pskv_error *error)
{
    part->bytes = pskv_memory_new(num_workers, sizeof *part->bytes);
    pskv_status status = PSKV_OK;
    for (uint32_t rank = 0; rank < num_workers; rank++) {
        pskv_codec list;
        pskv_codec_read(&list, (pskv_slice){.data = lists[rank].data, .size = lists[rank].size});
        while (status == PSKV_OK && !pskv_codec_done(&list))
            status = add_next(part, &list, rank, error);
    }
    return status;
}

static void add_pieces(pskv_safetensors *header, const pskv_key_spec *spec)
{
    uint64_t first = 0;
    do {
        uint64_t count = PSKV_MIN(PIECE_ELEMENTS, spec->count - first);
        pskv_safetensors_add(
            header, pskv_tensor_name_make(spec->name, first, PSKV_ARRAY_VALUE).text,
            pskv_safetensors_dtype(spec->dtype), &count, 1, count * pskv_dtype_size(spec->dtype));
        first += count;
    } while (first < spec->count);
}

pskv_status pskv_workers_part_write(const pskv_workers_part *part, pskv_store *store,
                                    pskv_manifest_writer *manifest, pskv_error *error)
{
    pskv_safetensors header = {0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < part->num_keys && status == PSKV_OK; i++) {
        add_pieces(&header, &part->keys[i]->spec);
        status = pskv_manifest_add_key(manifest, part->keys[i], error);
    }
    pskv_buffer *start = pskv_safetensors_finish(&header);
    pskv_file_name name = pskv_part_name(store->num_partitions, 0);
    pskv_file *file = NULL;
    if (status == PSKV_OK)
        status =
            pskv_file_create(pskv_path_join(manifest->draft->text, name.text).text, &file, error);
    if (status == PSKV_OK)
        status = pskv_file_write(file, start->data, start->size, error);
    pskv_buffer_unref(start);
    for (uint32_t rank = 0; rank < store->num_workers && status == PSKV_OK; rank++)
        status = pskv_stream_fetch(&(pskv_stream){.store = store, .rank = rank}, part->bytes[rank],
                                   file, error);
    pskv_digest digest;
    if ((status = pskv_file_finish(file, status, &digest, error)) == PSKV_OK)
        pskv_manifest_add_file(manifest, name.text, &digest);
    return status;
}

void pskv_workers_part_clear(pskv_workers_part *part)
{
    for (size_t i = 0; i < part->num_keys; i++) {
        pskv_key_clear(&part->keys[i]->spec);
        free(part->keys[i]);
    }
    pskv_map_clear(&part->keys_by_name);
    free(part->keys);
    free(part->bytes);
}
