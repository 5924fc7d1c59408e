/* Saving. While the workers wait, each partition pins its keys, which touches no disk. The rest may
 * go on beside training: the parts are written, then the manifest, and the checkpoint is made
 * visible. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "common/checkpoint/chain.h"
#include "worker/lib/checkpoint/describing.h"
#include "worker/lib/checkpoint/parts.h"
#include "worker/lib/checkpoint/request.h"
#include "worker/lib/checkpoint/workers_part.h"

/* An instant is lost with a server whose backup did not have it. While the workers still wait, it
 * can be pinned again. */
#define MOST_TRIES 4

typedef struct pskv_save_run {
    pskv_store *store;
    pskv_bytes *requests;
    pskv_save_request request; /* of the lowest rank that called save */
    pskv_bytes *states, *tensor_lists;
    pskv_workers_part given;
    pskv_path wanted; /* the directory, wherever the program may go meanwhile */
    uint64_t id;
    pskv_save_sizes sizes;
    pskv_path directory, draft;
    pskv_lineage lineage;
    bool apart; /* as pskv_lineage_choose gives it */
} pskv_save_run;

static bool take_requests(pskv_save_run *self, size_t count)
{
    for (size_t rank = count; rank-- > 0;) {
        if (!self->requests[rank].data)
            continue;
        if (!pskv_save_request_unpack(self->requests[rank], &self->request))
            return false;
        self->states[rank] = self->request.state;
        self->tensor_lists[rank] = self->request.tensors;
    }
    return count == self->store->num_workers && self->request.keep > 0;
}

static pskv_status plan_given(pskv_save_run *self, pskv_error *error)
{
    const char *required = self->request.required;
    pskv_status status =
        pskv_workers_part_plan(&self->given, self->tensor_lists, self->store->num_workers, error);
    if (status == PSKV_OK && *required &&
        !pskv_map_get(&self->given.keys_by_name, required, strlen(required)))
        return pskv_fail(error, PSKV_ERR_NO_KEY,
                         "no worker gave tensor %s, which is required: the one that had it may "
                         "have died",
                         pskv_quote(required).text);
    return status;
}

static pskv_status pin(pskv_save_run *self, pskv_error *error)
{
    uint32_t count = self->store->num_partitions;
    pskv_call **calls = pskv_memory_new(count, sizeof(pskv_call *));
    pskv_checkpoint_op op = {PSKV_OP_PIN,
                             .offset = pskv_hash(self->wanted.text, strlen(self->wanted.text)),
                             .id = self->id = pskv_random_nonce() | 1};
    for (uint32_t i = 0; i < count; i++)
        calls[i] = pskv_coordinator_start_op(self->store, i, op, (pskv_slice){0});
    pskv_status status = PSKV_OK;
    pskv_save_sizes sizes = {.num_partitions = count};
    for (uint32_t i = 0; i < count; i++) {
        status = pskv_coordinator_finish_op(self->store, calls[i], status, &op, NULL, error);
        sizes.since = !self->request.is_full && (i == 0 || sizes.since == op.id) ? op.id : 0;
        sizes.changed_bytes += op.offset;
        sizes.all_bytes += op.size;
    }
    self->sizes = sizes;
    free(calls);
    return status == PSKV_OK ? PSKV_OK : pskv_coordinator_end(self->store, self->id, status, error);
}

static pskv_status begin_draft(pskv_save_run *self, pskv_error *error)
{
    pskv_store *store = self->store;
    const char *directory = self->directory.text;
    pskv_status status = pskv_directory_make(self->wanted.text, &self->directory, error);
    if (status != PSKV_OK)
        return status;
    pthread_mutex_lock(&store->stop_lock);
    status = pskv_claims_check_unchanged(&store->claims, self->wanted.text, store->job_id, error);
    if (status == PSKV_OK)
        status = pskv_claims_take(&store->claims, directory, store->job_id, error);
    if (status == PSKV_OK)
        status = pskv_lineage_choose(directory, store->job_id, &store->restored, &self->lineage,
                                     &self->apart, error);
    pthread_mutex_unlock(&store->stop_lock);
    if (status != PSKV_OK)
        return status;
    pskv_directory_clear_drafts(directory);
    return pskv_draft_begin(directory, &self->draft, error);
}

void pskv_saver_look(pskv_store *store, const char *directory)
{
    pthread_mutex_lock(&store->stop_lock);
    pskv_claims_look(&store->claims, directory);
    pthread_mutex_unlock(&store->stop_lock);
}

void pskv_saver_share_claim(pskv_store *store, const char *directory)
{
    pthread_mutex_lock(&store->stop_lock);
    pskv_claims_share(&store->claims, directory, store->job_id);
    pthread_mutex_unlock(&store->stop_lock);
}

static pskv_status fill_draft(pskv_save_run *self, pskv_error *error)
{
    pskv_store *store = self->store;
    pskv_manifest_writer manifest = {
        &self->draft,
        {self->lineage, self->states, store->num_workers, pskv_residual_fetch, store},
        store->num_servers,
        .num_parts = store->num_partitions + (self->given.num_keys > 0)};
    bool is_full = pskv_chain_plan(self->directory.text, self->sizes, &manifest);
    manifest.chain.id = self->id;
    pskv_status status = PSKV_OK;
    if (manifest.chain.num_changes > 0)
        status = pskv_parts_write(store, &manifest, manifest.chain.num_changes, !is_full, error);
    if (status == PSKV_OK && is_full)
        status = pskv_parts_write(store, &manifest, 0, true, error);
    if (status == PSKV_OK)
        status = pskv_describe_keys(store, &manifest, self->request.unsent_rules,
                                    &self->given.keys_by_name, error);
    if (status == PSKV_OK && self->given.num_keys > 0)
        status = pskv_workers_part_write(&self->given, store, &manifest, error);
    return pskv_manifest_finish(&manifest, status, error);
}

/* Older checkpoints are about to go, so this one must open. */
static pskv_status commit(pskv_save_run *self, pskv_error *error)
{
    pskv_checkpoint written;
    pskv_status status = pskv_checkpoint_open(&self->draft, false, &written, error);
    pskv_checkpoint_close(&written);
    if (status != PSKV_OK || (status = pskv_draft_commit(&self->draft, error)) != PSKV_OK)
        return status;
    pskv_saver_look(self->store, self->wanted.text);
    pskv_lineage_prune(self->directory.text, self->lineage.id, self->request.keep);
    if (self->apart)
        pskv_log_write(&self->store->log, PSKV_LOG_WARNING,
                       "%s has checkpoints that this job does not continue. This save removed "
                       "none of them, but a restore takes this job's, which are newer",
                       pskv_quote(self->request.directory.text).text);
    return PSKV_OK;
}

static pskv_status write_checkpoint(pskv_save_run *self, pskv_error *error)
{
    pskv_status status = begin_draft(self, error);
    if (status == PSKV_OK && ((status = fill_draft(self, error)) != PSKV_OK ||
                              (status = commit(self, error)) != PSKV_OK))
        pskv_draft_abandon(&self->draft);
    return pskv_coordinator_end(self->store, self->id, status, error);
}

static void free_run(pskv_save_run *self)
{
    pskv_workers_part_clear(&self->given);
    free(self->tensor_lists);
    free(self->states);
    free(self->requests);
    free(self);
}

pskv_status pskv_coordinator_finish_save(pskv_save_run *run, pskv_error *error)
{
    pskv_status status = write_checkpoint(run, error);
    free_run(run);
    /* A worker has died with its tensors, which need not end a job that outlives it. */
    return status == PSKV_ERR_NO_KEY ? PSKV_ERR_SKIPPED : status;
}

static pskv_status run_save(pskv_save_run *self, size_t num_requests, pskv_error *error)
{
    if (!take_requests(self, num_requests))
        return pskv_fail(error, PSKV_ERR_DATA, "a worker's request is malformed");
    self->wanted = pskv_path_absolute(self->request.directory.text);
    pskv_status status = plan_given(self, error);
    if (status != PSKV_OK)
        return status;
    int tries = 0;
    do {
        status = pin(self, error);
        if (status == PSKV_OK && !self->request.is_async)
            status = write_checkpoint(self, error);
    } while (status == PSKV_ERR_SKIPPED && ++tries < MOST_TRIES);
    return status;
}

pskv_status pskv_coordinator_save(pskv_store *store, pskv_bytes *requests, size_t num_requests,
                                  pskv_save_run **begun, pskv_error *error)
{
    pskv_save_run *self = pskv_memory_new(1, sizeof *self);
    self->store = store;
    self->requests = requests;
    self->states = pskv_memory_new(num_requests, sizeof(pskv_bytes));
    self->tensor_lists = pskv_memory_new(num_requests, sizeof(pskv_bytes));
    pskv_status status = run_save(self, num_requests, error);
    if (status == PSKV_OK && self->request.is_async)
        *begun = self;
    else
        free_run(self);
    return status;
}
