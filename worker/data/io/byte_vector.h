/* A growing run of bytes whose size depends on input, so that running out of memory is an error
 * and not an abort. Start from zeroes. Growing may move `data`. */
#pragma once

#include <string.h>

#include "pskv.h"

typedef struct pskv_pile {
    void *data;
    size_t size, capacity;
} pskv_pile;

/* Makes room for `more` bytes after `size`, and leaves `data` non-NULL. */
pskv_status pskv_pile_reserve(pskv_pile *pile, size_t more, pskv_error *error);
void pskv_pile_free(pskv_pile *pile);

/* Adds `size` uninitialised bytes and returns them, or NULL for PSKV_ERR_MEMORY. */
static inline void *pskv_pile_extend(pskv_pile *pile, size_t size, pskv_error *error)
{
    if (size >= pile->capacity - pile->size && pskv_pile_reserve(pile, size, error) != PSKV_OK)
        return NULL;
    pile->size += size;
    return (char *)pile->data + pile->size - size;
}

static inline pskv_status pskv_pile_add(pskv_pile *pile, const void *bytes, size_t size,
                                        pskv_error *error)
{
    void *room = pskv_pile_extend(pile, size, error);
    if (room && size)
        memcpy(room, bytes, size);
    return room ? PSKV_OK : PSKV_ERR_MEMORY;
}
