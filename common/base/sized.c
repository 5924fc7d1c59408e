#include "common/base/sized.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

/* No struct will ever be larger. */
#define MAX_STRUCT_BYTES 4096

static size_t size_of(const void *given)
{
    return *(const size_t *)given;
}

pskv_status pskv_sized_check(const void *given, const char *name, pskv_error *error)
{
    if (!given || size_of(given) <= sizeof(size_t) || size_of(given) > MAX_STRUCT_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a %s must start from its PSKV_*_INIT", name);
    return PSKV_OK;
}

pskv_status pskv_sized_read(const void *given, void *known, size_t size, const char *name,
                            pskv_error *error)
{
    if (!given)
        return PSKV_OK;
    if (pskv_sized_check(given, name, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    for (size_t i = size; i < size_of(given); i++)
        if (((const char *)given)[i])
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "the %s needs a newer libpskv than " PSKV_VERSION, name);
    memcpy(known, given, PSKV_MIN(size, size_of(given)));
    return PSKV_OK;
}

void pskv_sized_write(void *to, const void *from, size_t size)
{
    memcpy((size_t *)to + 1, (const size_t *)from + 1,
           PSKV_MIN(size, size_of(to)) - sizeof(size_t));
}
