#include "worker/data/io/byte_vector.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"

pskv_status pskv_pile_reserve(pskv_pile *pile, size_t more, pskv_error *error)
{
    if (pile->data && more <= pile->capacity - pile->size)
        return PSKV_OK;
    size_t capacity = PSKV_MAX(pile->size + more, 2 * pile->capacity + 64);
    void *data = more < SIZE_MAX / 4 ? realloc(pile->data, capacity) : NULL;
    if (!data)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for %s of data",
                         pskv_phrase_bytes(capacity).text);
    pile->data = data;
    pile->capacity = capacity;
    return PSKV_OK;
}

void pskv_pile_free(pskv_pile *pile)
{
    free(pile->data);
    *pile = (pskv_pile){0};
}
