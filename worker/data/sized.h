/* Public structs that start with their size. `size` is that of the library's own definition, and
 * `name` is the struct's, for the message. */
#pragma once

#include <string.h>

#include "common/error.h"

static inline pskv_status pskv_sized_check(const void *given, size_t size, const char *name,
                                           pskv_error *error)
{
    if (!given || *(const size_t *)given < size)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a %s must start from its PSKV_*_INIT", name);
    return PSKV_OK;
}

/* A caller built with a newer header is served unless it sets a field that this library lacks. */
static inline pskv_status pskv_sized_read(const void *given, void *to, size_t size,
                                          const char *name, pskv_error *error)
{
    if (pskv_sized_check(given, size, name, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    for (size_t i = size; i < *(const size_t *)given; i++)
        if (((const char *)given)[i])
            return pskv_fail(error, PSKV_ERR_ARGUMENT, "the %s needs a newer libpskv", name);
    memcpy(to, given, size);
    return PSKV_OK;
}

/* Leaves the size of `to`, which was checked, as it is. */
static inline void pskv_sized_write(void *to, const void *from, size_t size)
{
    memcpy((size_t *)to + 1, (const size_t *)from + 1, size - sizeof(size_t));
}
