#include "scheduler/sync/collective.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/gather.h"

void pskv_collective_init(pskv_job_collectives *self, pskv_registry *registry)
{
    *self = (pskv_job_collectives){registry->job, registry->partitions, .registry = registry};
    self->calls = pskv_memory_new(self->job->num_workers, sizeof *self->calls);
}

void pskv_collective_clear(pskv_job_collectives *self)
{
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++)
        pskv_buffer_unref(self->calls[rank].gathered);
    free(self->calls);
}

static pskv_collective_call *call_of(const pskv_job_collectives *self, const pskv_node *worker)
{
    return &self->calls[worker->rank];
}

bool pskv_collective_has_closed(const pskv_job_collectives *self, const pskv_node *node)
{
    return node->role == PSKV_WORKER && call_of(self, node)->arrived &&
           call_of(self, node)->kind == PSKV_CLOSE;
}

void pskv_collective_enter(pskv_job_collectives *self, pskv_node *worker,
                           const pskv_control *control)
{
    call_of(self, worker)->rounds = control->rounds;
    if (worker->entered)
        return;
    worker->entered = true;
    call_of(self, worker)->kind = control->collective;
    pskv_registry_reconsider(self->registry);
}

static void fail_for_memory(pskv_job *job)
{
    pskv_job_fail(job, NULL, PSKV_ERR_MEMORY,
                  "the scheduler on %s has no memory for the bytes that the workers gave it",
                  job->host);
}

void pskv_collective_gather(pskv_job_collectives *self, pskv_node *worker,
                            const pskv_control *control)
{
    if (!pskv_gather_add_part(&call_of(self, worker)->gathered, control->gather.offset,
                              control->gather.total, control->payload))
        fail_for_memory(self->job);
    call_of(self, worker)->gathered_bytes += control->payload.size;
}

static void drop_gathered(pskv_collective_call *call)
{
    pskv_buffer_unref(call->gathered);
    call->gathered = NULL;
    call->gathered_bytes = call->journaled_bytes = 0;
}

static pskv_buffer *pack_gathered(pskv_job_collectives *self)
{
    pskv_bytes *entries = pskv_memory_new(self->job->num_workers, sizeof *entries);
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++) {
        const pskv_buffer *own = self->calls[rank].gathered;
        entries[rank] = own ? (pskv_bytes){own->data, own->size} : (pskv_bytes){0};
    }
    pskv_buffer *all = pskv_gather_pack(entries, self->job->num_workers);
    free(entries);
    return all;
}

static bool is_in(const pskv_job_collectives *self, const pskv_node *worker, pskv_collective kind)
{
    return pskv_node_is_member(worker) && call_of(self, worker)->kind == kind;
}

/* Reading a checkpoint is a part of restoring it. */
static pskv_collective purpose_of(const pskv_job_collectives *self, const pskv_node *worker)
{
    return call_of(self, worker)->kind == PSKV_READ ? PSKV_RESTORE : call_of(self, worker)->kind;
}

static pskv_node *first_in(const pskv_job_collectives *self, pskv_collective kind)
{
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++)
        if (is_in(self, &self->job->workers[rank], kind))
            return &self->job->workers[rank];
    return NULL;
}

static pskv_node *first_member(const pskv_job *job)
{
    pskv_node *worker = job->workers;
    while (!pskv_node_is_member(worker))
        worker++;
    return worker;
}

/* The first member in the collective that all are in. If they differ, `outcome` says so. */
static pskv_node *agree(const pskv_job_collectives *self, pskv_error *outcome)
{
    pskv_node *first = first_in(self, PSKV_SAVE);
    for (uint32_t rank = 0; rank < self->job->num_workers && outcome->status == PSKV_OK; rank++) {
        pskv_node *worker = &self->job->workers[rank];
        if (!pskv_node_is_member(worker))
            continue;
        first = first ? first : worker;
        if (call_of(self, worker)->kind != call_of(self, first)->kind &&
            !(is_in(self, first, PSKV_SAVE) && is_in(self, worker, PSKV_BARRIER)))
            pskv_fail(outcome, PSKV_ERR_MISMATCH,
                      "%s called %s where %s called %s: all workers must call the same "
                      "collectives in the same order",
                      pskv_node_name(first).text, pskv_collective_name(call_of(self, first)->kind),
                      pskv_node_name(worker).text,
                      pskv_collective_name(call_of(self, worker)->kind));
    }
    return first;
}

/* Whether a member's collective goes on in the next generation: a barrier that a save has
 * interrupted, or a restore that has only admitted the worker so far. */
static bool must_reenter(const pskv_job_collectives *self, const pskv_node *worker)
{
    if (is_in(self, worker, PSKV_BARRIER))
        return self->job->coordinator && purpose_of(self, self->job->coordinator) != PSKV_RESTORE;
    return purpose_of(self, worker) == PSKV_RESTORE &&
           worker->first_generation > self->job->generation;
}

/* The most rounds of any worker that is in a barrier or has closed while others save or restore.
 * That is fine if its data ran out, and then no other worker has had fewer rounds. Workers may
 * close at any time, so closed workers count only if all but one have closed. */
static uint64_t rounds_of_bystanders(const pskv_job_collectives *self)
{
    const pskv_job *job = self->job;
    uint64_t most = 0;
    for (uint32_t rank = 0; rank < job->num_workers && job->coordinator; rank++) {
        const pskv_node *worker = &job->workers[rank];
        pskv_collective_call *call = call_of(self, worker);
        if (call->kind == PSKV_BARRIER ||
            (call->kind == PSKV_CLOSE && job->num_closed + 1 == job->num_workers))
            most = PSKV_MAX(most, call->rounds);
    }
    return most;
}

/* Ends the generation, and answers every member. Takes over `result`, which may be NULL. */
static void release(pskv_job_collectives *self, const pskv_error *outcome, pskv_buffer *result)
{
    pskv_job *job = self->job;
    pskv_control control = {.outcome = *outcome,
                            .generation = job->generation + 1,
                            .is_saving = job->saver && job->coordinator};
    uint64_t rounds = rounds_of_bystanders(self);
    for (uint32_t rank = 0; rank < job->num_workers; rank++) {
        pskv_node *worker = &job->workers[rank];
        pskv_collective_call *call = call_of(self, worker);
        control.was_alone = call->rounds < rounds;
        call->rounds = 0;
        if (!pskv_node_is_member(worker))
            continue;
        if (worker->first_generation > job->generation)
            pskv_registry_announce_rules(self->registry, rank);
        if (result)
            pskv_channel_send_gather(&worker->channel, pskv_slice_of(result));
        control.type = must_reenter(self, worker) ? PSKV_REENTER : PSKV_RELEASE;
        pskv_node_send(worker, &control);
        worker->entered = call->arrived = false;
        drop_gathered(call);
    }
    pskv_buffer_unref(result);
    job->coordinator = NULL;
    job->generation++;
    job->roster_changed = false;
    self->num_arrived = 0;
    pskv_registry_reconsider(self->registry);
}

/* Whether the worker replaces a dead one, is no member yet, and has arrived in a `kind` call. */
static bool waits_outside(const pskv_job_collectives *self, const pskv_node *worker,
                          pskv_collective kind)
{
    return worker->state == PSKV_NODE_ACTIVE && !pskv_node_is_member(worker) &&
           call_of(self, worker)->arrived && purpose_of(self, worker) == kind;
}

/* Admits the restarted workers that wait in a `kind` call, if they bring the job to `needed`
 * workers. Returns whether it admitted any. */
static bool admit(pskv_job_collectives *self, pskv_collective kind, uint32_t needed)
{
    pskv_job *job = self->job;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->num_workers; rank++)
        count += waits_outside(self, &job->workers[rank], kind);
    if (job->num_members + job->num_closed + count < needed)
        return false;
    for (uint32_t rank = 0; rank < job->num_workers; rank++)
        if (waits_outside(self, &job->workers[rank], kind))
            job->workers[rank].first_generation = job->generation + 1;
    job->num_members += count;
    self->num_arrived += count;
    return count > 0;
}

/* Tells each restarted worker to skip its restore, if the job has done that restore or, with `all`,
 * if the members have reached a barrier without one. The worker is still not admitted. */
static void skip_restores(pskv_job_collectives *self, bool all)
{
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++) {
        pskv_node *worker = &self->job->workers[rank];
        pskv_collective_call *call = call_of(self, worker);
        if (!waits_outside(self, worker, PSKV_RESTORE) ||
            (!all && call->skipped_restores >= self->num_restores))
            continue;
        call->skipped_restores++;
        worker->entered = call->arrived = false;
        pskv_node_send(worker, &(pskv_control){.type = PSKV_SKIP});
    }
}

/* A restore that found nothing counts only once the job has gone on from it. Until then, if all
 * workers are restarted, they must find nothing too, since they may then restore from elsewhere. */
static void count_restores(pskv_job_collectives *self, uint32_t more)
{
    self->num_restores += self->num_idle_restores + more;
    self->num_idle_restores = 0;
    skip_restores(self, false);
}

/* Nobody waits for the answers to a dead worker's pushes, and servers must be told of new members.
 * So a generation in which the roster changed ends only once every partition has applied it. */
static bool is_roster_applied(pskv_job_collectives *self, bool admitted)
{
    pskv_job *job = self->job;
    if (admitted || (job->roster_changed && job->roster.first_generation <= job->generation)) {
        job->roster.first_generation = job->generation + 1;
        pskv_roster_change(job);
    }
    return !job->roster_changed || pskv_partitions_roster(self->partitions) == job->roster.number;
}

void pskv_collective_proceed(pskv_job_collectives *self)
{
    pskv_job *job = self->job;
    /* A key that a worker's other thread is still storing would be saved in part. */
    if (job->state != PSKV_JOB_RUNNING || self->num_arrived < job->num_members ||
        job->coordinator || self->registry->num_storing > 0 || pskv_job_has_too_few_workers(job))
        return;
    if (job->num_closed + job->num_dead == job->num_workers) {
        pskv_job_notice(job, PSKV_NOTICE_FINISHED, NULL, "");
        pskv_job_end(job);
        return;
    }
    pskv_error outcome = {0};
    pskv_node *first = agree(self, &outcome);
    bool admits =
        !first || (outcome.status == PSKV_OK && call_of(self, first)->kind == PSKV_BARRIER);
    bool admitted = admits && admit(self, PSKV_BARRIER, 0);
    if (job->num_members == 0) {
        self->num_idle_restores = 0;
        admitted = admit(self, PSKV_RESTORE, job->min_workers);
    } else if (admits) {
        skip_restores(self, true);
    }
    first = first ? first : agree(self, &outcome);
    if (first && purpose_of(self, first) != PSKV_RESTORE)
        count_restores(self, 0);
    if (!first || !is_roster_applied(self, admitted) ||
        (admits && job->num_members + job->num_closed < job->min_workers))
        return;
    if (outcome.status != PSKV_OK || call_of(self, first)->kind == PSKV_BARRIER ||
        must_reenter(self, first)) {
        release(self, &outcome, NULL);
        return;
    }
    if (job->saver && call_of(self, first)->kind != PSKV_ALLGATHER)
        return;
    pskv_buffer *all =
        is_in(self, first, PSKV_RESTORE) ? pskv_registry_pack(self->registry) : pack_gathered(self);
    if (!all) {
        fail_for_memory(job);
    } else if (call_of(self, first)->kind == PSKV_ALLGATHER) {
        release(self, &outcome, all);
    } else {
        job->coordinator = first = first_member(job);
        drop_gathered(call_of(self, first));
        pskv_relay_forget(self);
        pskv_channel_send_gather(&first->channel, pskv_slice_of(all));
        pskv_node_send(first, &(pskv_control){.type = PSKV_PERFORM});
        pskv_buffer_unref(all);
    }
}

void pskv_collective_end_checkpoint(pskv_job_collectives *self, pskv_node *worker,
                                    pskv_control *control)
{
    pskv_collective_call *call = call_of(self, worker);
    pskv_error *outcome = &control->outcome;
    if (worker != self->job->coordinator)
        return;
    self->job->saver = control->is_saving ? worker : NULL;
    self->job->saved_in = self->job->generation;
    if (outcome->status != PSKV_OK)
        pskv_error_prefix(outcome, "%s could not %s", pskv_node_name(worker).text,
                          purpose_of(self, worker) == PSKV_RESTORE ? "restore" : "save");
    /* A read with no result has found no checkpoint, so no restore follows it. */
    bool ends_restore =
        is_in(self, worker, PSKV_RESTORE) || (is_in(self, worker, PSKV_READ) && !call->gathered);
    bool is_idle = is_in(self, worker, PSKV_RESTORE) && pskv_gather_is_empty(call->gathered);
    pskv_registry_announce_restored(self->registry);
    if (outcome->status == PSKV_OK && is_idle)
        self->num_idle_restores++;
    else if (outcome->status == PSKV_OK && ends_restore)
        count_restores(self, 1);
    release(self, outcome, outcome->status == PSKV_OK ? pskv_buffer_ref(call->gathered) : NULL);
}

static void announce_saved(pskv_job *job, pskv_error *outcome)
{
    if (outcome->status != PSKV_OK)
        pskv_error_prefix(outcome, "%s could not finish the save that save_async began",
                          pskv_node_name(job->saver).text);
    if (outcome->status == PSKV_ERR_SKIPPED)
        pskv_log_write(&job->log, PSKV_LOG_WARNING, "%s", outcome->message);
    for (uint32_t rank = 0; rank < job->num_workers; rank++)
        pskv_node_send(&job->workers[rank], &(pskv_control){PSKV_SAVED, .outcome = *outcome});
    job->saver = NULL;
}

void pskv_collective_end_save(pskv_job_collectives *self, const pskv_node *worker,
                              pskv_error *outcome)
{
    if (worker != self->job->saver)
        return;
    announce_saved(self->job, outcome);
    pskv_collective_proceed(self);
}

void pskv_collective_arrive(pskv_job_collectives *self, pskv_node *worker)
{
    pskv_job *job = self->job;
    pskv_collective_call *call = call_of(self, worker);
    call->arrived_us = job->now_us;
    if (!worker->entered || call->arrived)
        return;
    call->arrived = true;
    if (call->kind == PSKV_CLOSE) {
        job->num_members -= pskv_node_is_member(worker);
        job->num_closed++;
        pskv_node_dismiss(worker, &(pskv_error){PSKV_OK, ""});
        pskv_job_notice(job, PSKV_NOTICE_CLOSED, worker, "");
    } else if (pskv_node_is_member(worker)) {
        self->num_arrived++;
    } else {
        skip_restores(self, false);
    }
    pskv_collective_proceed(self);
}

void pskv_collective_withdraw(pskv_job_collectives *self, pskv_node *worker)
{
    pskv_collective_call *call = call_of(self, worker);
    if (worker->first_generation != PSKV_NO_GENERATION) {
        self->job->num_members--;
        self->num_arrived -= call->arrived;
    }
    worker->first_generation = PSKV_NO_GENERATION;
    call->skipped_restores = 0;
    call->rounds = 0;
    worker->entered = call->arrived = false;
    drop_gathered(call);
    if (self->job->saver == worker)
        announce_saved(self->job, &(pskv_error){PSKV_ERR_SKIPPED, "it died"});
    if (self->job->serves) /* the keys that it made are in no checkpoint that is served */
        pskv_registry_announce_restored(self->registry);
    if (self->job->coordinator == worker) /* the next member starts again */
        self->job->coordinator = NULL;
}
