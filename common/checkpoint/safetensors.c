#include "common/checkpoint/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

const char *pskv_safetensors_dtype(pskv_dtype dtype)
{
    static const char *const names[] = {"", "F32", "F64", "F16", "BF16", "I32", "I64"};
    return names[dtype];
}

static int append(const char *text, size_t size, void *context)
{
    pskv_json_members *members = context;
    members->text = pskv_memory_grow(members->text, &members->capacity, members->size + size, 1);
    memcpy(members->text + members->size, text, size);
    members->size += size;
    return 0;
}

/* Takes over `object`, which has one member. */
static void add_member(pskv_json_members *members, json_t *object)
{
    if (members->size > 0)
        append(",", 1, members);
    PSKV_ASSERT(json_dump_callback(object, append, members, JSON_COMPACT | JSON_EMBED) == 0);
    json_decref(object);
}

void pskv_safetensors_add(pskv_safetensors *header, const char *name, const char *dtype,
                          const uint64_t *shape, uint32_t ndim, uint64_t bytes)
{
    json_t *dimensions = json_array();
    for (uint32_t i = 0; i < ndim; i++)
        json_array_append_new(dimensions, json_integer((json_int_t)shape[i]));
    json_int_t begin = (json_int_t)header->data_bytes;
    header->data_bytes += bytes;
    add_member(&header->tensors,
               json_pack("{s:{s:s, s:o, s:[I, I]}}", name, "dtype", dtype, "shape", dimensions,
                         "data_offsets", begin, (json_int_t)header->data_bytes));
}

void pskv_safetensors_add_metadata(pskv_safetensors *header, const char *name, const char *text)
{
    add_member(&header->metadata, json_pack("{s:s}", name, text));
}

pskv_buffer *pskv_safetensors_finish(pskv_safetensors *header)
{
    const pskv_json_members *tensors = &header->tensors, *metadata = &header->metadata;
    const char *opening = metadata->size ? "{\"" PSKV_SAFETENSORS_METADATA "\":{" : "{";
    const char *between = !metadata->size ? "" : tensors->size ? "}," : "}";
    uint64_t length = strlen(opening) + metadata->size + strlen(between) + tensors->size + 1;
    uint64_t padded = (length + 7) / 8 * 8;
    pskv_buffer *bytes = pskv_buffer_small(sizeof padded + padded);
    char *to = stpcpy(mempcpy(bytes->data, &padded, sizeof padded), opening);
    to = stpcpy(metadata->size ? mempcpy(to, metadata->text, metadata->size) : to, between);
    to = tensors->size ? mempcpy(to, tensors->text, tensors->size) : to;
    *to = '}';
    memset(to + 1, ' ', padded - length);
    free(tensors->text);
    free(metadata->text);
    *header = (pskv_safetensors){.data_bytes = header->data_bytes};
    return bytes;
}
