/* A growing run of bytes whose size depends on input, so that running out of memory is an error
 * and not an abort. Start from zeroes. Growing may move `data`. */
#pragma once

#include <string.h>

#include "pskv.h"

typedef struct pskv_byte_vector {
    void *data;
    size_t size, capacity;
} pskv_byte_vector;

/* Makes room for `more` bytes after `size`, and leaves `data` non-NULL. */
pskv_status pskv_byte_vector_reserve(pskv_byte_vector *vector, size_t more, pskv_error *error);
void pskv_byte_vector_free(pskv_byte_vector *vector);

/* Adds `size` uninitialised bytes and returns them, or NULL for PSKV_ERR_MEMORY. */
static inline void *pskv_byte_vector_extend(pskv_byte_vector *vector, size_t size,
                                            pskv_error *error)
{
    if (size >= vector->capacity - vector->size &&
        pskv_byte_vector_reserve(vector, size, error) != PSKV_OK)
        return NULL;
    vector->size += size;
    return (char *)vector->data + vector->size - size;
}

static inline pskv_status pskv_byte_vector_add(pskv_byte_vector *vector, const void *bytes,
                                               size_t size, pskv_error *error)
{
    void *room = pskv_byte_vector_extend(vector, size, error);
    if (room && size)
        memcpy(room, bytes, size);
    return room ? PSKV_OK : PSKV_ERR_MEMORY;
}
