#include "common/checkpoint/safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "common/memory.h"

const char *pskv_safetensors_dtype(pskv_dtype dtype)
{
    static const char *const names[] = {"", "F32", "F64", "F16", "BF16", "I32", "I64"};
    return names[dtype];
}

static json_t *tensors_of(pskv_safetensors *header)
{
    if (!header->tensors)
        header->tensors = pskv_memory_must_have(json_object());
    return header->tensors;
}

bool pskv_safetensors_add(pskv_safetensors *header, const char *name, const char *dtype,
                          const uint64_t *shape, uint32_t ndim, uint64_t bytes)
{
    if (json_object_get(tensors_of(header), name) || strcmp(name, "__metadata__") == 0)
        return false;
    json_t *dimensions = json_array();
    for (uint32_t i = 0; i < ndim; i++)
        json_array_append_new(dimensions, json_integer((json_int_t)shape[i]));
    json_t *entry =
        json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtype, "shape", dimensions, "data_offsets",
                  (json_int_t)header->data_bytes, (json_int_t)(header->data_bytes + bytes));
    json_object_set_new(header->tensors, name, pskv_memory_must_have(entry));
    header->data_bytes += bytes;
    return true;
}

void pskv_safetensors_add_metadata(pskv_safetensors *header, const char *name, const char *text)
{
    json_t *metadata = json_object_get(tensors_of(header), "__metadata__");
    if (!metadata)
        json_object_set_new(header->tensors, "__metadata__", metadata = json_object());
    json_object_set_new(metadata, name, pskv_memory_must_have(json_string(text)));
}

pskv_buffer *pskv_safetensors_finish(pskv_safetensors *header)
{
    char *text = pskv_memory_must_have(json_dumps(tensors_of(header), JSON_COMPACT));
    uint64_t length = strlen(text), padded = (length + 7) / 8 * 8;
    pskv_buffer *bytes = pskv_buffer_small(sizeof padded + padded);
    memcpy(bytes->data, &padded, sizeof padded);
    memset(mempcpy(bytes->data + sizeof padded, text, length), ' ', padded - length);
    free(text);
    json_decref(header->tensors);
    header->tensors = NULL;
    return bytes;
}

json_t *pskv_safetensors_parse(const void *text, size_t size)
{
    json_t *parsed = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    if (json_is_object(parsed))
        return parsed;
    json_decref(parsed);
    return NULL;
}
