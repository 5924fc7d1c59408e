#include "server/snapshot/checkpoint_part.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/safetensors.h"

#define WRITE_BYTES ((size_t)1 << 20)

/* An array of a store. */
typedef struct tensor {
    uint64_t end; /* counted from the end of the header */
    const pskv_chunk_store *store;
    pskv_array array;
} tensor;

struct pskv_checkpoint_part {
    uint32_t partition;
    pskv_safetensors builder;
    pskv_buffer *header;
    tensor *tensors;
    size_t num_tensors, capacity;
};

/* `units` are the chunk's elements, or its rows. */
static void add_array(pskv_checkpoint_part *part, const pskv_saved_key *saved,
                      const pskv_chunk_store *store, uint64_t units, pskv_array array)
{
    const pskv_key_spec *spec = &saved->spec;
    size_t unit_bytes = pskv_saved_key_unit_bytes(saved, array);
    if (array >= PSKV_ARRAY_CANDIDATES)
        units = array == PSKV_ARRAY_CANDIDATES ? store->contents.candidates : 1;
    uint64_t shape[2];
    uint32_t ndim = pskv_saved_key_shape(saved, array, units, shape);
    uint64_t piece = spec->table ? store->chunk : pskv_key_chunk_start(spec, store->chunk);
    pskv_safetensors_add(&part->builder, pskv_tensor_name_make(spec->name, piece, array).text,
                         pskv_saved_key_dtype(saved, array), shape, ndim, units * unit_bytes);
    part->tensors = pskv_memory_grow(part->tensors, &part->capacity, part->num_tensors + 1,
                                     sizeof *part->tensors);
    part->tensors[part->num_tensors++] = (tensor){part->builder.data_bytes, store, array};
}

static void add_chunk(pskv_checkpoint_part *part, const pskv_stored_key *key,
                      const pskv_chunk *chunk)
{
    pskv_saved_key saved = {key->spec, chunk->version, .last = PSKV_OPTIMIZER_INIT};
    if (chunk->optimizer.data)
        saved.spec.optimizer = *(const pskv_optimizer *)chunk->optimizer.data;
    uint64_t units = chunk->store->kind->describe(chunk->store, &saved);
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        if (pskv_saved_key_has(&saved, array))
            add_array(part, &saved, chunk->store, units, array);
    if (chunk->store->chunk > 0)
        return;
    json_t *json = pskv_saved_key_to_json(&saved);
    char *text = pskv_memory_must_have(json_dumps(json, JSON_COMPACT));
    pskv_safetensors_add_metadata(&part->builder, key->spec.name, text);
    free(text);
    json_decref(json);
}

pskv_checkpoint_part *pskv_part_new(const pskv_keys *keys)
{
    pskv_checkpoint_part *part = pskv_memory_new(1, sizeof *part);
    part->partition = keys->partition;
    for (size_t id = 0; id < keys->capacity; id++) {
        const pskv_stored_key *key = keys->by_id[id];
        for (uint32_t i = 0; key && !key->spec.unsaved && i < key->num_chunks; i++)
            if (key->chunks[i].store->is_ready)
                add_chunk(part, key, &key->chunks[i]);
    }
    part->header = pskv_safetensors_finish(&part->builder);
    return part;
}

void pskv_part_free(pskv_checkpoint_part *part)
{
    if (!part)
        return;
    pskv_buffer_unref(part->header);
    free(part->tensors);
    free(part);
}

uint64_t pskv_part_header_bytes(const pskv_checkpoint_part *part)
{
    return part->header->size;
}

uint64_t pskv_part_bytes(const pskv_checkpoint_part *part)
{
    return part->header->size + part->builder.data_bytes;
}

static const tensor *tensor_at(const pskv_checkpoint_part *part, uint64_t offset)
{
    size_t low = 0, high = part->num_tensors;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (part->tensors[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &part->tensors[low];
}

void pskv_part_read(const pskv_checkpoint_part *part, uint64_t offset, size_t size, uint8_t *to)
{
    for (size_t count; size > 0; offset += count, to += count, size -= count) {
        if (offset < part->header->size) {
            count = PSKV_MIN(size, part->header->size - offset);
            memcpy(to, part->header->data + offset, count);
            continue;
        }
        uint64_t at = offset - part->header->size;
        const tensor *found = tensor_at(part, at);
        uint64_t within = at - (found == part->tensors ? 0 : found[-1].end);
        count = PSKV_MIN(size, found->end - at);
        count = found->store->kind->scan(found->store, found->array, within, count, to);
    }
}

pskv_status pskv_part_write(const pskv_checkpoint_part *part, const char *draft,
                            pskv_digest *digest, pskv_error *error)
{
    *digest = (pskv_digest){0};
    pskv_file *file;
    /* Also where it sees the draft but may not write there, the worker can fetch the bytes. */
    if (access(pskv_path_join(draft, PSKV_DRAFT_MARK).text, F_OK) != 0 ||
        pskv_file_create(pskv_path_join(draft, pskv_part_name(part->partition).text).text, &file,
                         NULL) != PSKV_OK)
        return PSKV_OK;
    uint8_t *block = pskv_memory_new(WRITE_BYTES, 1);
    pskv_status status = PSKV_OK;
    uint64_t total = pskv_part_bytes(part);
    for (uint64_t offset = 0; offset < total && status == PSKV_OK; offset += WRITE_BYTES) {
        size_t count = PSKV_MIN(WRITE_BYTES, total - offset);
        pskv_part_read(part, offset, count, block);
        status = pskv_file_write(file, block, count, error);
    }
    free(block);
    return pskv_file_finish(file, status, digest, error);
}
