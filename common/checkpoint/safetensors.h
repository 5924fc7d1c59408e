/* The header of a safetensors file: its length as 64 bits, then JSON. */
#pragma once

#include <jansson.h>

#include "common/base/buffer.h"
#include "pskv.h"

/* Other readers refuse a longer one. */
#define PSKV_SAFETENSORS_MAX_HEADER_BYTES 100000000
/* The one name that no tensor can have. */
#define PSKV_SAFETENSORS_METADATA "__metadata__"

/* Members of a JSON object, as text: a tree of them would take ten times the memory. */
typedef struct pskv_json_members {
    char *text;
    size_t size, capacity;
} pskv_json_members;

/* Start from zeroes. */
typedef struct pskv_safetensors {
    pskv_json_members tensors, metadata;
    uint64_t data_bytes; /* of the tensors so far, whose bytes follow the header in that order */
} pskv_safetensors;

/* Such as "F32". */
const char *pskv_safetensors_dtype(pskv_dtype dtype);
/* Names must be distinct, and all texts UTF-8. */
void pskv_safetensors_add(pskv_safetensors *header, const char *name, const char *dtype,
                          const uint64_t *shape, uint32_t ndim, uint64_t bytes);
void pskv_safetensors_add_metadata(pskv_safetensors *header, const char *name, const char *text);
/* The bytes with which the file starts. It frees the header, but for `data_bytes`. */
pskv_buffer *pskv_safetensors_finish(pskv_safetensors *header);
