#include "worker/data/io/byte_vector.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

pskv_status pskv_byte_vector_reserve(pskv_byte_vector *vector, size_t more, pskv_error *error)
{
    if (vector->data && more <= vector->capacity - vector->size)
        return PSKV_OK;
    size_t capacity = PSKV_MAX(vector->size + more, 2 * vector->capacity + 64);
    void *data = more < SIZE_MAX / 4 ? realloc(vector->data, capacity) : NULL;
    if (!data)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for %s of data",
                         pskv_phrase_bytes(capacity).text);
    vector->data = data;
    vector->capacity = capacity;
    return PSKV_OK;
}

void pskv_byte_vector_free(pskv_byte_vector *vector)
{
    free(vector->data);
    *vector = (pskv_byte_vector){0};
}
