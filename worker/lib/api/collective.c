/* The public calls in which all workers meet. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/sized.h"
#include "common/base/text.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/request.h"
#include "worker/lib/checkpoint/tensors.h"

typedef struct collective_call {
    pskv_collective kind;
    pskv_bytes own; /* for an allgather or a save */
    const char *directory;
    pskv_save_options save;
    pskv_restore_options restore;
    pskv_tensor_list tensors; /* that a save gives, or a read wants */
    bool inspects;            /* a read that wants no tensors, but what the checkpoint holds */
    bool wants_states;        /* of a restore */
    pskv_bytes *all;          /* the result of an allgather, a read or a restore */
    size_t count;
} collective_call;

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
static void coordinate(pskv_store *store, pskv_call *call, const collective_call *what)
{
    pskv_error outcome = {0};
    pskv_buffer *result = NULL;
    pskv_bytes *given;
    size_t count;
    if (unpack(call, &given, &count, &outcome) == PSKV_OK) {
        pskv_store_leave(store, PSKV_OK, NULL);
        if (what->kind == PSKV_RESTORE || what->inspects)
            pskv_saver_look(store, what->directory);
        if (what->kind == PSKV_RESTORE)
            outcome.status = pskv_coordinator_restore(store, what->directory, &what->restore, given,
                                                      count, &result, &outcome);
        else if (what->inspects)
            outcome.status = pskv_coordinator_inspect(what->directory, what->restore.missing_ok,
                                                      &result, &outcome);
        else if (what->kind == PSKV_READ)
            outcome.status =
                pskv_coordinator_read(store, what->directory, given, count, &result, &outcome);
        else
            outcome.status = pskv_coordinator_save(store, given, count, &outcome);
        free(given);
        pskv_store_enter(store, NULL);
    }
    pskv_client_coordinated(store->client, call, &outcome, result);
}

static pskv_status take_part(pskv_store *store, collective_call *what, pskv_buffer *own,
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
    pskv_call_lend_spans(call, what->tensors.spans, what->tensors.count);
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
    if (pskv_status_completed(status) && what->kind != PSKV_BARRIER && what->kind != PSKV_SAVE &&
        unpack(call, &what->all, &what->count, error) != PSKV_OK)
        status = PSKV_ERR_MEMORY;
    pskv_client_release(store->client, call);
    return status;
}

static pskv_status meet(pskv_store *store, collective_call *what, pskv_error *error)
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
        own = pskv_save_request_pack(store, what->directory, &what->save, what->tensors.encoded);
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
    return meet(store, &(collective_call){.kind = PSKV_BARRIER}, error);
}

pskv_status pskv_allgather(pskv_store *store, const void *data, uint64_t size, pskv_bytes **all,
                           pskv_error *error)
{
    if (!all)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "allgather needs a place for its result");
    collective_call what = {.kind = PSKV_ALLGATHER, .own = {data, size}};
    pskv_status status = meet(store, &what, error);
    if (what.all)
        *all = what.all;
    return status;
}

static pskv_status check_directory(const collective_call *what, pskv_error *error)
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
    collective_call what = {.kind = PSKV_SAVE, .directory = directory};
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
    if (what.save.required)
        status = pskv_key_check_name(what.save.required, error);
    if (status == PSKV_OK)
        status = pskv_tensor_list_given(store, &what.save, &what.tensors, error);
    if (status == PSKV_OK && pskv_status_completed(status = meet(store, &what, error)))
        pskv_saver_share_claim(store, directory);
    pskv_tensor_list_clear(&what.tensors);
    return status;
}

static pskv_status check_choices(const pskv_restore_options *options, pskv_error *error)
{
    if (options->num_choices > 0 && !options->choices)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the choices given to restore are NULL");
    for (size_t i = 0; i < options->num_choices; i++) {
        const pskv_key_choice *choice = &options->choices[i];
        if (pskv_key_check_name(choice->saved ? choice->saved : choice->key, error) != PSKV_OK ||
            (choice->key && pskv_key_check_name(choice->key, error) != PSKV_OK))
            return PSKV_ERR_ARGUMENT;
    }
    return PSKV_OK;
}

/* Hands over the result of a collective. Either pointer may be NULL. */
static void give_entries(const collective_call *what, pskv_bytes **entries, uint32_t *count)
{
    if (what->all && count)
        *count = (uint32_t)what->count;
    if (what->all && entries)
        *entries = what->all;
    else
        free(what->all);
}

pskv_status pskv_restore(pskv_store *store, const char *directory,
                         const pskv_restore_options *options, pskv_bytes **states,
                         uint32_t *num_states, pskv_error *error)
{
    collective_call what = {
        .kind = PSKV_RESTORE, .directory = directory, .wants_states = states || num_states};
    if (check_directory(&what, error) != PSKV_OK ||
        pskv_sized_read(options, &what.restore, sizeof what.restore, "pskv_restore_options",
                        error) != PSKV_OK ||
        check_choices(&what.restore, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = meet(store, &what, error);
    give_entries(&what, states, num_states);
    return status;
}

pskv_status pskv_inspect(pskv_store *store, const char *directory, int missing_ok,
                         pskv_bytes **entries, uint32_t *count, pskv_error *error)
{
    collective_call what = {.kind = PSKV_READ,
                            .directory = directory,
                            .restore.missing_ok = missing_ok,
                            .inspects = true};
    if (check_directory(&what, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = meet(store, &what, error);
    give_entries(&what, entries, count);
    return status;
}

pskv_status pskv_read(pskv_store *store, const char *checkpoint, const pskv_item *items,
                      uint64_t num_items, pskv_error *error)
{
    collective_call what = {.kind = PSKV_READ, .directory = checkpoint};
    pskv_status status = check_directory(&what, error);
    if (status == PSKV_OK)
        status = pskv_tensor_list_wanted(items, num_items, &what.tensors, error);
    what.own = (pskv_bytes){what.tensors.encoded.data, what.tensors.encoded.size};
    if (status == PSKV_OK)
        status = meet(store, &what, error);
    if (what.count > 0)
        status = pskv_fail(error, PSKV_ERR_MISMATCH,
                           "another worker called inspect where this one called read");
    free(what.all);
    pskv_tensor_list_clear(&what.tensors);
    return status;
}

void pskv_bytes_free(pskv_bytes *all)
{
    free(all);
}
