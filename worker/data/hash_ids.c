/* The ids of strings. They are the same on every host and in every release. */
#include <inttypes.h>

#include "common/base/error.h"
#include "common/base/stable_hash.h"

pskv_status pskv_hash_ids(const char *bytes, const uint64_t *offsets, uint64_t count, uint64_t *ids,
                          pskv_error *error)
{
    if (count && !(bytes && offsets && ids))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "bytes, offsets or ids is NULL");
    for (uint64_t i = 0; i < count; i++)
        if (offsets[i + 1] < offsets[i])
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "string %" PRIu64 " ends before it starts: offsets must not decrease",
                             i);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t hash = pskv_hash(bytes + offsets[i], offsets[i + 1] - offsets[i]);
        ids[i] = hash ? hash : 1;
    }
    return PSKV_OK;
}
