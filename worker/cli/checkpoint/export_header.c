#include "worker/cli/checkpoint/export_header.h"

#include <stdlib.h>
#include <string.h>

#include "common/checkpoint/export_format.h"
#include "common/checkpoint/export_sum.h"

uint64_t pskv_export_tensor_bytes(const pskv_export_tensor *tensor)
{
    return tensor->count * pskv_saved_key_unit_bytes(tensor->key, tensor->array);
}

const uint64_t *pskv_export_tensor_padding(const pskv_export_tensor *tensor)
{
    return tensor->has_padding ? &tensor->padding_id : NULL;
}

/* The largest power of two, up to the widest element, that divides the tensor's size. */
static uint64_t alignment_after(const pskv_export_tensor *tensor)
{
    return UINT64_C(1) << __builtin_ctzll(pskv_export_tensor_bytes(tensor) | sizeof(uint64_t));
}

/* In this order every tensor is aligned, and most tables have their rows right after their ids, so
 * that one sort serves both. */
static int compare_tensors(const void *left, const void *right)
{
    const pskv_export_tensor *a = left, *b = right;
    if (alignment_after(a) != alignment_after(b))
        return alignment_after(a) > alignment_after(b) ? -1 : 1;
    return a->key != b->key ? strcmp(a->key->spec.name, b->key->spec.name)
                            : (int)b->array - (int)a->array;
}

static void add_tensor(pskv_safetensors *header, const pskv_export_tensor *tensor)
{
    const pskv_key_spec *spec = &tensor->key->spec;
    uint64_t shape[2];
    uint32_t ndim = pskv_saved_key_shape(tensor->key, tensor->array, tensor->count, shape);
    pskv_safetensors_add(header, pskv_export_tensor_name(tensor->key, tensor->array).text,
                         pskv_saved_key_dtype(tensor->key, tensor->array),
                         spec->table ? shape : spec->shape, spec->table ? ndim : spec->ndim,
                         pskv_export_tensor_bytes(tensor));
}

/* Returns the key's terms of the checksum. */
static uint64_t add_key(pskv_safetensors *header, const pskv_export_tensor *values)
{
    pskv_tensor_name entry;
    snprintf(entry.text, sizeof entry.text, PSKV_EXPORT_KEY_PREFIX "%.*s",
             (int)pskv_saved_key_export_length(values->key), values->key->spec.name);
    char *text = pskv_export_describe(values->key, pskv_export_tensor_padding(values));
    pskv_safetensors_add_metadata(header, entry.text, text);
    uint64_t sum = pskv_export_sum_key(entry.text, text, values->sum);
    free(text);
    return sum;
}

void pskv_export_header_fill(pskv_safetensors *header, pskv_export_tensor *tensors, size_t count)
{
    if (count > 0)
        qsort(tensors, count, sizeof *tensors, compare_tensors);
    /* Transformers refuses a file that has metadata, but not this entry. */
    pskv_safetensors_add_metadata(header, "format", "pt");
    pskv_safetensors_add_metadata(header, PSKV_EXPORT_FORMAT_ENTRY, PSKV_EXPORT_FORMAT);
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        add_tensor(header, &tensors[i]);
        sum += tensors[i].array == PSKV_ARRAY_VALUE ? add_key(header, &tensors[i]) : 0;
    }
    pskv_safetensors_add_metadata(header, PSKV_EXPORT_SUM_ENTRY, pskv_export_sum_text(sum).text);
}
