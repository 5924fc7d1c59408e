/* The public calls that save, restore and look into checkpoints. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/sized.h"
#include "worker/lib/api/collective.h"
#include "worker/lib/api/tickets.h"

static pskv_status check_directory(const pskv_meeting *what, pskv_error *error)
{
    const char *name = pskv_collective_name(what->kind);
    if (!what->directory || !*what->directory)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%s needs a directory", name);
    if (strlen(what->directory) > PSKV_MAX_DIRECTORY_BYTES)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the path given to %s is longer than %d bytes",
                         name, PSKV_MAX_DIRECTORY_BYTES);
    return pskv_directory_refuse_url(what->directory, error);
}

/* The lowest rank decides whether the save goes on in the background, so either kind of call can
 * meet either kind of save. */
static pskv_status end_save(pskv_store *store, pskv_call *background, pskv_ticket *ticket,
                            pskv_status status, pskv_error *error)
{
    pskv_status own = PSKV_OK;
    pskv_store_enter(store, NULL);
    if (ticket && pskv_status_completed(status)) {
        *ticket = store->save_ticket = pskv_tickets_add(store, background);
    } else if (background && ticket) {
        pskv_client_withdraw(store->client, background);
    } else if (background) {
        own = pskv_store_run(store, background, error);
        pskv_client_note_save_seen(store->client);
    }
    return pskv_store_leave(store, own, error) != PSKV_OK ? own : status;
}

/* `ticket` is NULL for a save that blocks. */
static pskv_status save(pskv_store *store, const char *directory, const pskv_save_options *options,
                        pskv_ticket *ticket, pskv_error *error)
{
    pskv_meeting what = {.kind = PSKV_SAVE, .directory = directory, .is_async = ticket};
    if (check_directory(&what, error) != PSKV_OK ||
        pskv_sized_read(options, &what.save, sizeof what.save, "pskv_save_options", error) !=
            PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    what.own = what.save.state;
    /* The request is packed from the store, which must therefore be usable. */
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    status =
        pskv_store_leave(store, ticket ? pskv_tickets_check_room(store, error) : PSKV_OK, error);
    if (status == PSKV_OK && what.save.required)
        status = pskv_key_check_name(what.save.required, error);
    if (status == PSKV_OK)
        status = pskv_tensor_list_given(store, &what.save, &what.tensors, error);
    if (status == PSKV_OK && ticket)
        status = pskv_tensor_list_copy(&what.tensors, error);
    if (status == PSKV_OK) {
        status = pskv_meet(store, &what, error);
        status = end_save(store, what.background, ticket, status, error);
    }
    if (pskv_status_completed(status) && !ticket)
        pskv_saver_look(store, directory);
    if (pskv_status_completed(status))
        pskv_saver_share_claim(store, directory);
    pskv_tensor_list_clear(&what.tensors);
    return status;
}

pskv_status pskv_save(pskv_store *store, const char *directory, const pskv_save_options *options,
                      pskv_error *error)
{
    return save(store, directory, options, NULL, error);
}

pskv_status pskv_save_async(pskv_store *store, const char *directory,
                            const pskv_save_options *options, pskv_ticket *ticket,
                            pskv_error *error)
{
    if (!ticket)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "save_async needs a place for its ticket");
    return save(store, directory, options, ticket, error);
}

static pskv_status check_choices(const pskv_restore_options *options, pskv_error *error)
{
    if (options->num_choices > 0 && !options->choices)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the choices given to restore are NULL");
    if (!options->keys != (options->num_keys == 0))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the list of keys to restore is empty, or NULL");
    for (size_t i = 0; i < options->num_keys; i++)
        if (pskv_key_check_name(options->keys[i], error) != PSKV_OK)
            return PSKV_ERR_ARGUMENT;
    for (size_t i = 0; i < options->num_choices; i++) {
        const pskv_key_choice *choice = &options->choices[i];
        if (pskv_key_check_name(choice->saved ? choice->saved : choice->key, error) != PSKV_OK ||
            (choice->key && pskv_key_check_name(choice->key, error) != PSKV_OK))
            return PSKV_ERR_ARGUMENT;
    }
    return PSKV_OK;
}

/* Hands over the result of a collective. Either pointer may be NULL. */
static void give_entries(const pskv_meeting *what, pskv_bytes **entries, uint32_t *count)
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
    pskv_meeting what = {
        .kind = PSKV_RESTORE, .directory = directory, .wants_states = states || num_states};
    if (check_directory(&what, error) != PSKV_OK ||
        pskv_sized_read(options, &what.restore, sizeof what.restore, "pskv_restore_options",
                        error) != PSKV_OK ||
        check_choices(&what.restore, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = pskv_meet(store, &what, error);
    give_entries(&what, states, num_states);
    return status;
}

pskv_status pskv_inspect(pskv_store *store, const char *directory, int missing_ok,
                         pskv_bytes **entries, uint32_t *count, pskv_error *error)
{
    pskv_meeting what = {.kind = PSKV_READ,
                         .directory = directory,
                         .restore.missing_ok = missing_ok,
                         .inspects = true};
    if (check_directory(&what, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = pskv_meet(store, &what, error);
    give_entries(&what, entries, count);
    return status;
}

pskv_status pskv_read(pskv_store *store, const char *checkpoint, const pskv_item *items,
                      uint64_t num_items, pskv_error *error)
{
    pskv_meeting what = {.kind = PSKV_READ, .directory = checkpoint};
    pskv_status status = check_directory(&what, error);
    if (status == PSKV_OK)
        status = pskv_tensor_list_wanted(items, num_items, &what.tensors, error);
    what.own = (pskv_bytes){what.tensors.encoded.data, what.tensors.encoded.size};
    if (status == PSKV_OK)
        status = pskv_meet(store, &what, error);
    if (what.count > 0)
        status = pskv_fail(error, PSKV_ERR_MISMATCH,
                           "another worker called inspect where this one called read");
    free(what.all);
    pskv_tensor_list_clear(&what.tensors);
    return status;
}
