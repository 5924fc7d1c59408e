/* The public calls by which a thread reads from one checkpoint. */
#include "common/base/error.h"
#include "worker/lib/driver/store.h"

static pskv_status begin(pskv_store *store, uint64_t *number, pskv_error *error)
{
    bool is_served = store->is_served;
    if (!is_served && !store->options.checkpoint)
        return pskv_fail(
            error, PSKV_ERR_ARGUMENT,
            "only an observer of a serving job takes a snapshot, as a job that trains "
            "has no instant at which all keys stand still: save checkpoints, and attach "
            "to pskv-launch --serve");
    pskv_user *user = pskv_store_user(store);
    if (is_served && user->snapshot_depth == 0 &&
        !(user->snapshot = pskv_client_hold_checkpoint(store->client)))
        return pskv_fail(error, PSKV_ERR_NO_KEY,
                         "the job serves no checkpoint yet: wait_version waits for one");
    user->snapshot_depth++;
    if (number)
        *number = is_served ? user->snapshot : 1;
    return PSKV_OK;
}

pskv_status pskv_snapshot_begin(pskv_store *store, uint64_t *number, pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    return status != PSKV_OK ? status : pskv_store_leave(store, begin(store, number, error), error);
}

pskv_status pskv_snapshot_end(pskv_store *store, pskv_error *error)
{
    pskv_status status = pskv_store_enter(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_user *user = pskv_store_user(store);
    if (user->snapshot_depth == 0) {
        status = pskv_fail(error, PSKV_ERR_ARGUMENT, "this thread has begun no snapshot");
    } else if (--user->snapshot_depth == 0) {
        pskv_client_let_go_checkpoint(store->client, user->snapshot);
        user->snapshot = 0;
    }
    return pskv_store_leave(store, status, error);
}
