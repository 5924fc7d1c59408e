/* Restoring. The whole checkpoint is checked, and compared with the job's keys, before anything
 * changes. A failure after that would leave keys half restored, so it fails the job;
 * but a serving job's servers take it back. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/checkpoint/export_file.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"
#include "common/wire/gather.h"
#include "worker/lib/checkpoint/coordinator.h"
#include "worker/lib/checkpoint/loading.h"
#include "worker/lib/checkpoint/matching.h"

/* The saved arrays may be those of an optimizer that the key had before its present one. */
static size_t state_bytes_of(const pskv_saved_key *key)
{
    size_t bytes = 0;
    for (pskv_array array = PSKV_ARRAY_MASTER; array < PSKV_ARRAY_IDS; array++)
        bytes += pskv_saved_key_has(key, array) ? pskv_saved_key_unit_bytes(key, array) : 0;
    return PSKV_MAX(bytes, pskv_optimizer_state_bytes(&key->spec.optimizer, key->spec.dtype));
}

/* Has the servers set room aside for the state that the checkpoint brings to the job's keys. */
static pskv_status reserve(pskv_store *store, const pskv_checkpoint *checkpoint, const bool *loaded,
                           const pskv_bytes *job_keys, size_t num_job_keys, pskv_error *error)
{
    const char *name = NULL;
    pskv_codec needs, codec;
    pskv_codec_write(&needs, 0);
    for (size_t i = 0; i < num_job_keys; i++) {
        pskv_key_spec spec = {0};
        pskv_codec_read(&codec, (pskv_slice){.data = job_keys[i].data, .size = job_keys[i].size});
        pskv_codec_key(&codec, &spec);
        const pskv_saved_key *saved =
            pskv_map_get(&checkpoint->keys_by_name, spec.name, strlen(spec.name));
        pskv_state_need need = {spec.id, saved && loaded[saved - checkpoint->keys] && !spec.table
                                             ? state_bytes_of(saved)
                                             : 0};
        if (saved && need.bytes > 0) {
            pskv_codec_state_need(&needs, &need);
            name = saved->spec.name;
        }
        pskv_key_clear(&spec);
    }
    pskv_store_enter(store, NULL);
    pskv_status status = pskv_store_run(
        store, pskv_client_ask_for_room(store->client, pskv_codec_output(&needs), name), error);
    pskv_store_leave(store, PSKV_OK, NULL);
    return status;
}

/* Sets `placed` to the job's spec of each key that is `loaded`, creating those that it lacks. */
static pskv_status place(pskv_store *store, pskv_checkpoint *checkpoint, const bool *loaded,
                         const pskv_key_spec **placed, pskv_error *error)
{
    pskv_saved_key *keys = pskv_memory_new(checkpoint->num_keys, sizeof *keys);
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->num_keys; i++)
        if (loaded[i])
            keys[count++] = checkpoint->keys[i];
    pskv_store_enter(store, NULL);
    pskv_status status =
        pskv_store_run(store, pskv_client_restore_keys(store->client, keys, count), error);
    for (size_t i = 0, next = 0; i < checkpoint->num_keys && status == PSKV_OK; i++) {
        if (!loaded[i])
            continue;
        checkpoint->keys[i] = keys[next++];
        placed[i] = pskv_client_spec(store->client, checkpoint->keys[i].spec.name);
    }
    pskv_store_leave(store, PSKV_OK, NULL);
    free(keys);
    return status;
}

static pskv_status load(pskv_loading *loading, pskv_checkpoint *checkpoint, pskv_error *error)
{
    pskv_store *store = loading->store;
    loading->placed = pskv_memory_new(checkpoint->num_keys, sizeof(pskv_key_spec *));
    pskv_status status = place(store, checkpoint, loading->loaded, loading->placed, error);
    if (status == PSKV_OK)
        status = pskv_loading_run(loading, error);
    if (status == PSKV_OK)
        status = pskv_residuals_restore(store, checkpoint, loading->placed, error);
    free(loading->placed);
    if (status == PSKV_OK || loading->reading)
        return status;
    pskv_error cause = *error;
    pskv_error_prefix(&cause, "could not finish restoring %s", checkpoint->path.text);
    pskv_store_enter(store, NULL);
    pskv_client_fail(store->client, &cause, pskv_clock_read(&store->clock));
    pskv_store_leave(store, PSKV_OK, NULL);
    return status;
}

static pskv_status pack_states(const pskv_checkpoint *checkpoint, pskv_buffer **packed,
                               pskv_error *error)
{
    pskv_bytes *states = NULL;
    pskv_status status = pskv_checkpoint_states(checkpoint, &states, error);
    if (status == PSKV_OK && !(*packed = pskv_gather_pack(states, checkpoint->num_workers)))
        status = pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the workers' bytes in %s",
                           checkpoint->path.text);
    free(states);
    return status;
}

pskv_status pskv_coordinator_restore(pskv_store *store, const char *directory,
                                     const pskv_restore_options *options,
                                     pskv_reading_only *reading, const pskv_bytes *job_keys,
                                     size_t num_job_keys, pskv_buffer **states, pskv_error *error)
{
    pskv_path path;
    bool found = true, is_whole = !reading && !options->keys;
    bool is_export = reading && !reading->is_served && pskv_export_is_meant(directory);
    pskv_status status =
        is_export
            ? PSKV_OK
            : pskv_directory_newest(directory, &path, options->missing_ok ? &found : NULL, error);
    if (status != PSKV_OK || !found) {
        *states = pskv_gather_pack(NULL, 0);
        return status;
    }
    pskv_checkpoint checkpoint;
    status = is_export ? pskv_export_open(directory, &checkpoint, error)
                       : pskv_checkpoint_open(&path, false, &checkpoint, error);
    bool *loaded = pskv_memory_new(checkpoint.num_keys, sizeof *loaded);
    pskv_loading loading = {store, &checkpoint, reading, .loaded = loaded};
    if (status == PSKV_OK)
        status = reading ? pskv_match_values(&checkpoint, job_keys, num_job_keys, loaded, error)
                         : pskv_match_keys(store, &checkpoint, options, job_keys, num_job_keys,
                                           loaded, error);
    if (status == PSKV_OK && !is_export)
        status = pskv_loading_verify(&loading, is_whole, error);
    if (status != PSKV_OK && !is_export && !(reading && reading->is_served))
        pskv_directory_suggest_older(&path, error);
    if (status == PSKV_OK && !reading &&
        (status = pack_states(&checkpoint, states, error)) == PSKV_OK)
        status = reserve(store, &checkpoint, loaded, job_keys, num_job_keys, error);
    if (status == PSKV_OK)
        status = load(&loading, &checkpoint, error);
    if (status == PSKV_OK && reading)
        reading->held_id = checkpoint.chain.id;
    if (status == PSKV_OK && is_whole) {
        pthread_mutex_lock(&store->stop_lock);
        pskv_restored_add(&store->restored, path.text);
        pthread_mutex_unlock(&store->stop_lock);
    }
    free(loaded);
    pskv_checkpoint_close(&checkpoint);
    return status;
}
