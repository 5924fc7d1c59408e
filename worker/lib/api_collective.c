/* The public calls in which all workers meet. */
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/sized.h"
#include "common/text.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/performer.h"
#include "worker/lib/checkpoint/request.h"

#define DEFAULT_KEEP 3

typedef struct meeting {
    pskv_collective kind;
    pskv_bytes own; /* for an allgather or a save */
    const char *directory;
    pskv_save_options save;
    pskv_restore_options restore;
    pskv_bytes *all; /* the result of an allgather or a restore */
    size_t count;
} meeting;

static pskv_status unpack(pskv_call *call, pskv_bytes **entries, size_t *count, pskv_error *error)
{
    pskv_buffer *packed = pskv_call_take_gathered(call);
    *entries = pskv_gather_unpack(packed, count);
    pskv_buffer_unref(packed);
    return *entries ? PSKV_OK
                    : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the workers' bytes");
}

/* The scheduler chose this worker to do the work, and tells everybody how it went. */
static void perform(pskv_store *store, pskv_call *call, const meeting *what)
{
    pskv_error outcome = {0};
    pskv_buffer *result = NULL;
    pskv_bytes *given;
    size_t count;
    if (unpack(call, &given, &count, &outcome) == PSKV_OK) {
        pskv_store_leave(store, PSKV_OK, NULL);
        if (what->kind != PSKV_RESTORE)
            outcome.status = pskv_perform_save(store, given, count, &outcome);
        else
            outcome.status = pskv_perform_restore(store, what->directory, &what->restore, given,
                                                  count, &result, &outcome);
        free(given);
        pskv_store_enter(store, NULL);
    }
    pskv_client_performed(store->client, call, &outcome, result);
}

static pskv_status take_part(pskv_store *store, meeting *what, pskv_buffer *own, pskv_error *error)
{
    if (pskv_client_check_worker(store->client, pskv_collective_name(what->kind), error) !=
        PSKV_OK) {
        pskv_buffer_unref(own);
        return PSKV_ERR_ARGUMENT;
    }
    pskv_call *call = pskv_client_collective(store->client, what->kind, own);
    pskv_status status = pskv_store_complete(store, call, error);
    /* A barrier may last through several saves. */
    while (pskv_call_must_perform(call)) {
        perform(store, call, what);
        status = pskv_store_complete(store, call, error);
    }
    if (pskv_status_completed(status) &&
        (what->kind == PSKV_ALLGATHER || what->kind == PSKV_RESTORE) &&
        unpack(call, &what->all, &what->count, error) != PSKV_OK)
        status = PSKV_ERR_MEMORY;
    pskv_client_release(store->client, call);
    return status;
}

static pskv_status meet(pskv_store *store, meeting *what, pskv_error *error)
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
    if (what->kind == PSKV_ALLGATHER)
        own = pskv_buffer_copy(what->own.data, what->own.size);
    else if (what->kind == PSKV_SAVE)
        own = pskv_save_request_pack(store, what->directory,
                                     what->save.keep ? what->save.keep : DEFAULT_KEEP, what->own);
    if (!own && (what->kind == PSKV_ALLGATHER || what->kind == PSKV_SAVE))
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
    return meet(store, &(meeting){.kind = PSKV_BARRIER}, error);
}

pskv_status pskv_allgather(pskv_store *store, const void *data, uint64_t size, pskv_bytes **all,
                           pskv_error *error)
{
    if (!all)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "allgather needs a place for its result");
    meeting what = {.kind = PSKV_ALLGATHER, .own = {data, size}};
    pskv_status status = meet(store, &what, error);
    if (what.all)
        *all = what.all;
    return status;
}

static pskv_status check_directory(const meeting *what, pskv_error *error)
{
    const char *name = pskv_collective_name(what->kind);
    if (!what->directory || !*what->directory)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%s needs a directory", name);
    if (strlen(what->directory) > PSKV_MAX_DIRECTORY_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the path given to %s is longer than %d bytes",
                         name, PSKV_MAX_DIRECTORY_BYTES);
    return PSKV_OK;
}

pskv_status pskv_save(pskv_store *store, const char *directory, const pskv_save_options *options,
                      pskv_error *error)
{
    meeting what = {.kind = PSKV_SAVE, .directory = directory};
    if (check_directory(&what, error) != PSKV_OK ||
        pskv_sized_read(options, &what.save, sizeof what.save, "pskv_save_options", error) !=
            PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    what.own = what.save.state;
    /* The request is packed from the store, which must therefore be usable. */
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_store_leave(store, PSKV_OK, NULL);
    return meet(store, &what, error);
}

pskv_status pskv_restore(pskv_store *store, const char *directory,
                         const pskv_restore_options *options, pskv_bytes **states,
                         uint32_t *num_states, pskv_error *error)
{
    meeting what = {.kind = PSKV_RESTORE, .directory = directory};
    if (check_directory(&what, error) != PSKV_OK ||
        pskv_sized_read(options, &what.restore, sizeof what.restore, "pskv_restore_options",
                        error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = meet(store, &what, error);
    if (what.all && num_states)
        *num_states = (uint32_t)what.count;
    if (what.all && states)
        *states = what.all;
    else
        free(what.all);
    return status;
}

void pskv_bytes_free(pskv_bytes *all)
{
    free(all);
}
