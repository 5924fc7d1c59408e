/* The layout and the header of an export, for whatever has values to write as one. */
#pragma once

#include "common/checkpoint/safetensors.h"
#include "common/checkpoint/saved_key.h"

/* A dense key has one, and a table two. */
typedef struct pskv_export_tensor {
    const pskv_saved_key *key; /* borrowed */
    pskv_array array;          /* PSKV_ARRAY_VALUE or PSKV_ARRAY_IDS */
    uint64_t count;            /* elements or rows */
    uint64_t sum;              /* of the key's values, as in export_sum.h; ids need none */
    bool has_padding;
    uint64_t padding_id;
} pskv_export_tensor;

uint64_t pskv_export_tensor_bytes(const pskv_export_tensor *tensor);
/* The id whose row is zeros, or NULL. */
const uint64_t *pskv_export_tensor_padding(const pskv_export_tensor *tensor);

/* Sorts the tensors into the order in which their bytes must follow the header, and adds them and
 * their metadata to it. A table's ids come before its rows. */
void pskv_export_header_fill(pskv_safetensors *header, pskv_export_tensor *tensors, size_t count);
