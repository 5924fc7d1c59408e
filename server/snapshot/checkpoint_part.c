#include "server/snapshot/checkpoint_part.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/safetensors.h"
#include "server/partition/state.h"

#define WRITE_BYTES ((size_t)1 << 20)

/* One tensor: bytes that lie together, or an array of a table. */
typedef struct segment {
    uint64_t end; /* counted from the end of the header */
    const uint8_t *data;
    const pskv_row_store *rows;
    pskv_array array;
} segment;

struct pskv_image {
    uint32_t partition;
    pskv_safetensors builder;
    pskv_buffer *header;
    segment *segments;
    size_t num_segments, capacity;
};

/* It borrows the key's name. */
static pskv_saved_key describe(const pskv_stored_key *key, const pskv_chunk *chunk)
{
    const pskv_row_store *rows = chunk->table ? chunk->table->rows : NULL;
    pskv_saved_key saved = {key->spec, chunk->version, PSKV_OPTIMIZER_INIT,
                            .steps = chunk->state.steps};
    if (chunk->optimizer.data)
        saved.spec.optimizer = *(const pskv_optimizer *)chunk->optimizer.data;
    /* A chunk that was restored, or whose last round was skipped, may know only the last rule. */
    if (saved.spec.optimizer.rule == chunk->state.rule)
        saved.last = saved.spec.optimizer;
    else
        pskv_optimizer_defaults(chunk->state.rule, &saved.last, NULL);
    if (rows) {
        saved.last = rows->optimizer;
        saved.steps = rows->steps;
    }
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        if (rows ? pskv_row_store_array_bytes(rows, array) > 0
                 : pskv_chunk_array(chunk, array) != NULL)
            saved.arrays |= 1u << array;
    return saved;
}

static void add_array(pskv_image *image, const pskv_saved_key *saved, const pskv_chunk *chunk,
                      uint32_t number, pskv_array array)
{
    const pskv_key_spec *spec = &saved->spec;
    const pskv_row_store *rows = chunk->table ? chunk->table->rows : NULL;
    size_t unit_bytes = pskv_saved_key_unit_bytes(saved, array);
    uint64_t shape[] = {rows ? rows->count : pskv_key_chunk_elements(spec, number),
                        unit_bytes / pskv_dtype_size(spec->dtype)};
    uint64_t piece = rows ? number : pskv_key_chunk_start(spec, number);
    bool ids = array == PSKV_ARRAY_IDS;
    pskv_safetensors_add(&image->builder, pskv_tensor_name_make(spec->name, piece, array).text,
                         pskv_saved_key_dtype(saved, array), shape, rows && !ids ? 2 : 1,
                         shape[0] * unit_bytes);
    image->segments = pskv_memory_grow(image->segments, &image->capacity, image->num_segments + 1,
                                       sizeof *image->segments);
    image->segments[image->num_segments++] = (segment){
        image->builder.data_bytes, rows ? NULL : pskv_chunk_array(chunk, array), rows, array};
}

static void add_key(pskv_image *image, const pskv_partition_config *config,
                    const pskv_stored_key *key)
{
    uint32_t number = pskv_key_first_chunk(&key->spec, config->index, config->num_partitions);
    for (uint32_t i = 0; i < key->num_chunks; i++, number += config->num_partitions) {
        const pskv_chunk *chunk = &key->chunks[i];
        if (!chunk->value && !chunk->table)
            continue;
        pskv_saved_key saved = describe(key, chunk);
        for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
            if (pskv_saved_key_has(&saved, array))
                add_array(image, &saved, chunk, number, array);
        if (number > 0)
            continue;
        json_t *json = pskv_saved_key_to_json(&saved);
        char *text = pskv_memory_must_have(json_dumps(json, JSON_COMPACT));
        pskv_safetensors_add_metadata(&image->builder, key->spec.name, text);
        free(text);
        json_decref(json);
    }
}

pskv_image *pskv_image_new(const pskv_partition *partition)
{
    pskv_image *image = pskv_memory_new(1, sizeof *image);
    image->partition = partition->config.index;
    for (size_t id = 0; id < partition->keys_capacity; id++)
        if (partition->keys[id] && !partition->keys[id]->spec.unsaved)
            add_key(image, &partition->config, partition->keys[id]);
    image->header = pskv_safetensors_finish(&image->builder);
    return image;
}

void pskv_image_free(pskv_image *image)
{
    if (!image)
        return;
    pskv_buffer_unref(image->header);
    free(image->segments);
    free(image);
}

uint64_t pskv_image_header_bytes(const pskv_image *image)
{
    return image->header->size;
}

uint64_t pskv_image_bytes(const pskv_image *image)
{
    return image->header->size + image->builder.data_bytes;
}

static const segment *segment_at(const pskv_image *image, uint64_t offset)
{
    size_t low = 0, high = image->num_segments;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (image->segments[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &image->segments[low];
}

void pskv_image_read(const pskv_image *image, uint64_t offset, size_t size, uint8_t *to)
{
    for (size_t count; size > 0; offset += count, to += count, size -= count) {
        if (offset < image->header->size) {
            count = PSKV_MIN(size, image->header->size - offset);
            memcpy(to, image->header->data + offset, count);
            continue;
        }
        uint64_t at = offset - image->header->size;
        const segment *found = segment_at(image, at);
        uint64_t within = at - (found == image->segments ? 0 : found[-1].end);
        count = PSKV_MIN(size, found->end - at);
        if (found->rows)
            count = pskv_row_store_export(found->rows, found->array, within, count, to);
        else
            memcpy(to, found->data + within, count);
    }
}

pskv_status pskv_image_write(const pskv_image *image, const char *draft, pskv_digest *digest,
                             pskv_error *error)
{
    *digest = (pskv_digest){0};
    pskv_file *file;
    /* Also where it sees the draft but may not write there, the worker can fetch the bytes. */
    if (access(pskv_path_join(draft, PSKV_DRAFT_MARK).text, F_OK) != 0 ||
        pskv_file_create(pskv_path_join(draft, pskv_part_name(image->partition).text).text, &file,
                         NULL) != PSKV_OK)
        return PSKV_OK;
    uint8_t *block = pskv_memory_new(WRITE_BYTES, 1);
    pskv_status status = PSKV_OK;
    uint64_t total = pskv_image_bytes(image);
    for (uint64_t offset = 0; offset < total && status == PSKV_OK; offset += WRITE_BYTES) {
        size_t count = PSKV_MIN(WRITE_BYTES, total - offset);
        pskv_image_read(image, offset, count, block);
        status = pskv_file_write(file, block, count, error);
    }
    free(block);
    return pskv_file_finish(file, status, digest, error);
}
