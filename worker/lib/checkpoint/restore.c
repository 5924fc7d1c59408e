/* Restoring. The whole checkpoint is checked, and held against the job's keys, before anything
 * changes. A failure after that would leave keys half restored, so it fails the job. */
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/loader.h"
#include "worker/lib/checkpoint/performer.h"

#define MAX_LISTED 5

typedef struct name_list {
    char text[400];
    size_t count;
} name_list;

static void list_name(name_list *list, const char *name)
{
    if (list->count++ < MAX_LISTED)
        pskv_text_append(list->text, sizeof list->text, "%s%s", list->count > 1 ? ", " : "",
                         pskv_quote(name).text);
}

static const char *end_list(name_list *list)
{
    if (list->count > MAX_LISTED)
        pskv_text_append(list->text, sizeof list->text, " and %zu more", list->count - MAX_LISTED);
    return list->count ? list->text : "none";
}

static pskv_status match_key(const pskv_checkpoint *checkpoint, pskv_bytes encoded, bool *matched,
                             name_list *missing, pskv_error *error)
{
    pskv_key_spec spec = {0};
    pskv_codec codec;
    pskv_codec_read(&codec, (pskv_slice){.data = encoded.data, .size = encoded.size});
    pskv_codec_key(&codec, &spec);
    pskv_status status = pskv_key_check(&spec, error);
    const pskv_saved_key *saved =
        pskv_map_get(&checkpoint->keys_by_name, spec.name, strlen(spec.name));
    if (status == PSKV_OK && saved) {
        matched[saved - checkpoint->keys] = true;
        /* These say nothing about what was saved, so the job may choose them anew. */
        spec.mode = saved->spec.mode;
        spec.staleness = saved->spec.staleness;
        spec.max_bytes = saved->spec.max_bytes;
        spec.coding = saved->spec.coding;
        pskv_phrase own = pskv_key_difference(&spec, &saved->spec, false);
        if (own.text[0])
            status = pskv_fail(error, PSKV_ERR_MISMATCH, "key %s has %s in the job, but %s in %s",
                               pskv_quote(spec.name).text, own.text,
                               pskv_key_difference(&saved->spec, &spec, false).text,
                               checkpoint->path.text);
    } else if (status == PSKV_OK && !spec.unsaved) {
        list_name(missing, spec.name);
    }
    pskv_key_clear(&spec);
    return status;
}

static pskv_status match_keys(const pskv_checkpoint *checkpoint, const pskv_bytes *job_keys,
                              size_t count, bool partial, pskv_error *error)
{
    bool *matched = pskv_memory_new(checkpoint->num_keys, sizeof *matched);
    name_list missing = {"", 0}, extra = {"", 0};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < count && status == PSKV_OK; i++)
        status = match_key(checkpoint, job_keys[i], matched, &missing, error);
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        if (!matched[i])
            list_name(&extra, checkpoint->keys[i].spec.name);
    /* A job that has no key to save yet takes all of them. */
    bool before_init = missing.count == 0 && extra.count == checkpoint->num_keys;
    free(matched);
    if (status != PSKV_OK || partial || before_init || missing.count + extra.count == 0)
        return status;
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "%s has other keys than the job. Missing from it: %s. Extra in it: %s. "
                     "A partial restore accepts that",
                     checkpoint->path.text, end_list(&missing), end_list(&extra));
}

static pskv_status load(pskv_store *store, const pskv_checkpoint *checkpoint, pskv_error *error)
{
    const pskv_key_spec **placed = pskv_memory_new(checkpoint->num_keys, sizeof(pskv_key_spec *));
    pskv_store_enter(store, NULL);
    pskv_status status = pskv_store_run(
        store, pskv_client_restore_keys(store->client, checkpoint->keys, checkpoint->num_keys),
        error);
    for (size_t i = 0; i < checkpoint->num_keys && status == PSKV_OK; i++)
        placed[i] = pskv_client_spec(store->client, checkpoint->keys[i].spec.name);
    pskv_store_leave(store, PSKV_OK, NULL);
    if (status == PSKV_OK)
        status = pskv_loader_run(store, checkpoint, placed, error);
    if (status == PSKV_OK)
        status = pskv_residuals_restore(store, checkpoint, placed, error);
    free(placed);
    if (status == PSKV_OK)
        return PSKV_OK;
    pskv_error cause = *error;
    pskv_error_prefix(&cause, "could not finish restoring %s", checkpoint->path.text);
    pskv_store_enter(store, NULL);
    pskv_client_fail(store->client, &cause, pskv_clock_read(&store->clock));
    pskv_store_leave(store, PSKV_OK, NULL);
    return status;
}

pskv_status pskv_perform_restore(pskv_store *store, const char *directory,
                                 const pskv_restore_options *options, const pskv_bytes *job_keys,
                                 size_t num_job_keys, pskv_buffer **states, pskv_error *error)
{
    pskv_path path;
    bool found = true;
    pskv_status status =
        pskv_directory_newest(directory, &path, options->missing_ok ? &found : NULL, error);
    if (status != PSKV_OK || !found) {
        *states = pskv_gather_pack(NULL, 0);
        return status;
    }
    pskv_checkpoint checkpoint;
    pskv_bytes *saved_states = NULL;
    status = pskv_checkpoint_open(&path, true, &checkpoint, error);
    if (status == PSKV_OK)
        status = match_keys(&checkpoint, job_keys, num_job_keys, options->partial, error);
    else
        pskv_directory_suggest_older(&path, error);
    if (status == PSKV_OK)
        status = pskv_checkpoint_states(&checkpoint, &saved_states, error);
    if (status == PSKV_OK && !(*states = pskv_gather_pack(saved_states, checkpoint.num_workers)))
        status =
            pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the workers' bytes in %s", path.text);
    free(saved_states);
    if (status == PSKV_OK)
        status = load(store, &checkpoint, error);
    pskv_checkpoint_close(&checkpoint);
    return status;
}
