/* The public calls for memory that servers on this host use in place. */
#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/lib/driver/store.h"

pskv_status pskv_shared_alloc(pskv_store *store, uint64_t bytes, void **memory, pskv_error *error)
{
    if (!memory)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "pskv_shared_alloc needs a place for the address");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    void *made = pskv_region_alloc(store->region, bytes);
    if (made)
        *memory = made;
    else
        status = pskv_fail(error, PSKV_ERR_MEMORY, "no memory for a buffer of %s",
                           pskv_phrase_bytes(bytes).text);
    return pskv_store_leave(store, status, error);
}

void pskv_shared_free(void *memory)
{
    if (memory)
        pskv_region_free(memory);
}
