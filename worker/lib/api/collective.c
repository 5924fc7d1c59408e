#include "worker/lib/api/collective.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/background.h"
#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/request.h"
#include "worker/lib/checkpoint/tensors.h"

static pskv_status unpack(pskv_call *call, pskv_bytes **entries, size_t *count, pskv_error *error)
{
    pskv_buffer *packed = pskv_call_take_gathered(call);
    if (!packed) /* it was skipped, or an inspection has found no checkpoint */
        packed = pskv_gather_pack(NULL, 0);
    *entries = pskv_gather_unpack(packed, count);
    pskv_buffer_unref(packed);
    return *entries ? PSKV_OK
                    : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the workers' bytes");
}

/* The scheduler chose this worker to do the work, and tells everybody how it went. */
static void coordinate(pskv_store *store, pskv_call *call, const pskv_meeting *what)
{
    pskv_error outcome = {0};
    pskv_buffer *result = NULL;
    struct pskv_save_run *begun = NULL;
    pskv_bytes *given;
    size_t count;
    if (unpack(call, &given, &count, &outcome) == PSKV_OK) {
        pskv_store_leave(store, PSKV_OK, NULL);
        if (what->kind == PSKV_RESTORE || what->inspects)
            pskv_saver_look(store, what->directory);
        if (what->kind == PSKV_RESTORE)
            outcome.status =
                pskv_coordinator_restore(store, what->directory, &what->restore, what->reading,
                                         given, count, &result, &outcome);
        else if (what->inspects)
            outcome.status = pskv_coordinator_inspect(what->directory, what->restore.missing_ok,
                                                      &result, &outcome);
        else if (what->kind == PSKV_READ)
            outcome.status =
                pskv_coordinator_read(store, what->directory, given, count, &result, &outcome);
        else
            outcome.status = pskv_coordinator_save(store, given, count, &begun, &outcome);
        if (what->kind == PSKV_RESTORE || what->kind == PSKV_READ)
            free(given);
        pskv_store_enter(store, NULL);
    }
    pskv_client_coordinated(store->client, call, &outcome, result, begun);
    if (!begun)
        return;
    pskv_store_leave(store, PSKV_OK, NULL);
    pskv_background_start(store, begun);
    pskv_store_enter(store, NULL);
}

static pskv_status take_part(pskv_store *store, pskv_meeting *what, pskv_buffer *own,
                             pskv_error *error)
{
    if (pskv_client_check_worker(store->client, pskv_collective_name(what->kind), error) !=
        PSKV_OK) {
        pskv_buffer_unref(own);
        return PSKV_ERR_ARGUMENT;
    }
    if (what->kind == PSKV_READ && !what->inspects && pskv_client_is_returning(store->client)) {
        pskv_buffer_unref(own);
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a restarted worker cannot read a checkpoint before it is admitted");
    }
    pskv_call *call = pskv_client_collective(store->client, what->kind, own);
    pskv_call_lend_spans(call, what->tensors.spans, what->tensors.count, what->tensors.copy);
    pskv_status status = pskv_store_complete(store, call, error);
    /* A barrier may last through several saves. */
    while (pskv_call_must_coordinate(call)) {
        coordinate(store, call, what);
        status = pskv_store_complete(store, call, error);
    }
    /* No states would mean no checkpoint, and the program would begin its epochs again. */
    if (what->wants_states && pskv_call_was_skipped(call))
        status = pskv_fail(error, PSKV_ERR_SKIPPED,
                           "this worker was restarted and the job has gone on without it, so no "
                           "checkpoint's states say where it is: call barrier, and then take the "
                           "epoch from a key's version");
    bool has_result = pskv_status_completed(status) || pskv_call_has_result(call);
    if (has_result && what->kind != PSKV_BARRIER && what->kind != PSKV_SAVE &&
        unpack(call, &what->all, &what->count, error) != PSKV_OK)
        status = PSKV_ERR_MEMORY;
    what->background = pskv_call_take_background(call);
    pskv_client_release(store->client, call);
    return status;
}

pskv_status pskv_meet(pskv_store *store, pskv_meeting *what, pskv_error *error)
{
    const char *name = pskv_collective_name(what->kind);
    pskv_buffer *own = NULL;
    if (what->own.size > 0 && !what->own.data)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the bytes given to %s are NULL", name);
    if (what->own.size > PSKV_MAX_GATHER_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%s takes at most %s, but was given %s: use a key for tensors", name,
                         pskv_phrase_bytes(PSKV_MAX_GATHER_BYTES).text,
                         pskv_phrase_bytes(what->own.size).text);
    bool gives = what->kind == PSKV_ALLGATHER || what->kind == PSKV_SAVE || what->own.size > 0;
    if (what->kind == PSKV_SAVE)
        own = pskv_save_request_pack(store, what->directory, &what->save, what->is_async,
                                     what->tensors.encoded);
    else if (gives)
        own = pskv_buffer_copy(what->own.data, what->own.size);
    if (gives && !own)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the %s given to %s",
                         pskv_phrase_bytes(what->own.size).text, name);
    pskv_status status = pskv_store_enter_open(store, error);
    if (status == PSKV_OK)
        return pskv_store_leave(store, take_part(store, what, own, error), error);
    pskv_buffer_unref(own);
    return status;
}

pskv_status pskv_barrier(pskv_store *store, pskv_error *error)
{
    return pskv_meet(store, &(pskv_meeting){.kind = PSKV_BARRIER}, error);
}

pskv_status pskv_allgather(pskv_store *store, const void *data, uint64_t size, pskv_bytes **all,
                           pskv_error *error)
{
    if (!all)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "allgather needs a place for its result");
    pskv_meeting what = {.kind = PSKV_ALLGATHER, .own = {data, size}};
    pskv_status status = pskv_meet(store, &what, error);
    if (what.all)
        *all = what.all;
    return status;
}

void pskv_bytes_free(pskv_bytes *all)
{
    free(all);
}
