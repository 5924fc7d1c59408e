/* The collectives. A worker enters when it makes the call, and arrives once all its requests are
 * answered. One that has closed counts as arrived from then on, and one in a barrier does for a
 * save. In a save or a restore, the lowest rank that has not closed does the work before all go on,
 * so that hosts with disks of their own keep all checkpoints on one.
 * A dead worker is not waited for, and its successor is admitted at a barrier. The successor's
 * restore is skipped if the job has done it; if no member is left to do it, it admits too. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/wire/gather.h"
#include "scheduler/state.h"

void pskv_collective_enter(pskv_scheduler *scheduler, pskv_node *worker, pskv_collective kind)
{
    if (worker->entered)
        return;
    worker->entered = true;
    worker->collective = kind;
    pskv_registry_reconsider(scheduler);
}

static void fail_for_memory(pskv_scheduler *scheduler)
{
    pskv_job_fail(scheduler, NULL, PSKV_ERR_MEMORY,
                  "the scheduler on %s has no memory for the bytes that the workers gave it",
                  scheduler->host);
}

void pskv_collective_gather(pskv_scheduler *scheduler, pskv_node *worker,
                            const pskv_control *control)
{
    if (!pskv_gather_add_part(&worker->gathered, control->gather.offset, control->gather.total,
                              control->payload))
        fail_for_memory(scheduler);
    worker->gathered_bytes += control->payload.size;
}

static void drop_gathered(pskv_node *worker)
{
    pskv_buffer_unref(worker->gathered);
    worker->gathered = NULL;
    worker->gathered_bytes = worker->recorded_gathered_bytes = 0;
}

static pskv_buffer *pack_gathered(pskv_scheduler *scheduler)
{
    pskv_bytes *entries = pskv_memory_new(scheduler->num_workers, sizeof *entries);
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        const pskv_buffer *own = scheduler->workers[rank].gathered;
        entries[rank] = own ? (pskv_bytes){own->data, own->size} : (pskv_bytes){0};
    }
    pskv_buffer *all = pskv_gather_pack(entries, scheduler->num_workers);
    free(entries);
    return all;
}

static bool is_in(const pskv_node *worker, pskv_collective kind)
{
    return pskv_node_is_member(worker) && worker->collective == kind;
}

/* Reading a checkpoint is a part of restoring it. */
static pskv_collective purpose_of(const pskv_node *worker)
{
    return worker->collective == PSKV_READ ? PSKV_RESTORE : worker->collective;
}

static pskv_node *first_in(const pskv_scheduler *scheduler, pskv_collective kind)
{
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        if (is_in(&scheduler->workers[rank], kind))
            return &scheduler->workers[rank];
    return NULL;
}

static pskv_node *first_member(const pskv_scheduler *scheduler)
{
    pskv_node *worker = scheduler->workers;
    while (!pskv_node_is_member(worker))
        worker++;
    return worker;
}

/* The first worker in the collective that all met in. If they did not, `outcome` says so. */
static pskv_node *agree(const pskv_scheduler *scheduler, pskv_error *outcome)
{
    pskv_node *first = first_in(scheduler, PSKV_SAVE);
    for (uint32_t rank = 0; rank < scheduler->num_workers && outcome->status == PSKV_OK; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        if (!pskv_node_is_member(worker))
            continue;
        first = first ? first : worker;
        if (worker->collective != first->collective &&
            !(is_in(first, PSKV_SAVE) && is_in(worker, PSKV_BARRIER)))
            pskv_fail(outcome, PSKV_ERR_MISMATCH,
                      "%s called %s where %s called %s: all workers must call the same "
                      "collectives in the same order",
                      pskv_node_name(first).text, pskv_collective_name(first->collective),
                      pskv_node_name(worker).text, pskv_collective_name(worker->collective));
    }
    return first;
}

/* Whether a member's collective goes on in the next generation: a barrier that a save has
 * interrupted, or a restore that has only admitted the worker so far. */
static bool must_reenter(const pskv_scheduler *scheduler, const pskv_node *worker)
{
    if (is_in(worker, PSKV_BARRIER))
        return scheduler->performer && purpose_of(scheduler->performer) != PSKV_RESTORE;
    return purpose_of(worker) == PSKV_RESTORE && worker->first_generation > scheduler->generation;
}

/* The most rounds of any worker that has left a save or a restore to the others. That is right for
 * one whose data has run out, and then none of the others has had fewer. Any worker may close at
 * any time, so that counts only where all but one have. */
static uint64_t rounds_of_bystanders(const pskv_scheduler *scheduler)
{
    uint64_t most = 0;
    for (uint32_t rank = 0; rank < scheduler->num_workers && scheduler->performer; rank++) {
        const pskv_node *worker = &scheduler->workers[rank];
        if (worker->collective == PSKV_BARRIER ||
            (worker->collective == PSKV_CLOSE &&
             scheduler->num_closed + 1 == scheduler->num_workers))
            most = PSKV_MAX(most, worker->rounds);
    }
    return most;
}

/* Takes over `result`, which may be NULL. */
static void release(pskv_scheduler *scheduler, const pskv_error *outcome, pskv_buffer *result)
{
    pskv_control control = {.outcome = *outcome, .generation = scheduler->generation + 1};
    uint64_t rounds = rounds_of_bystanders(scheduler);
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        control.was_alone = worker->rounds < rounds;
        worker->rounds = 0;
        if (!pskv_node_is_member(worker))
            continue;
        if (worker->first_generation > scheduler->generation)
            pskv_registry_announce_rules(scheduler, rank);
        if (result)
            pskv_channel_send_gather(&worker->channel, pskv_slice_of(result));
        control.type = must_reenter(scheduler, worker) ? PSKV_REENTER : PSKV_RELEASE;
        pskv_node_send(worker, &control);
        worker->entered = worker->arrived = false;
        drop_gathered(worker);
    }
    pskv_buffer_unref(result);
    scheduler->performer = NULL;
    scheduler->generation++;
    scheduler->roster_changed = false;
    scheduler->num_arrived = 0;
    pskv_registry_reconsider(scheduler);
}

/* Whether this is the successor of a dead worker, and has arrived in such a collective. */
static bool waits_outside(const pskv_node *worker, pskv_collective kind)
{
    return worker->state == PSKV_NODE_ACTIVE && !pskv_node_is_member(worker) && worker->arrived &&
           purpose_of(worker) == kind;
}

/* Admits the successors that wait in such a collective, if they bring the job to `needed` workers.
 * Returns whether it admitted any. */
static bool admit(pskv_scheduler *scheduler, pskv_collective kind, uint32_t needed)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        count += waits_outside(&scheduler->workers[rank], kind);
    if (scheduler->num_members + scheduler->num_closed + count < needed)
        return false;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        if (waits_outside(&scheduler->workers[rank], kind))
            scheduler->workers[rank].first_generation = scheduler->generation + 1;
    scheduler->num_members += count;
    scheduler->num_arrived += count;
    return count > 0;
}

/* Ends the restore of each successor that comes too late for it: the job has done that restore, or
 * with `all`, its members have come to a barrier without one. The successor stays outside. */
static void skip_restores(pskv_scheduler *scheduler, bool all)
{
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        if (!waits_outside(worker, PSKV_RESTORE) ||
            (!all && worker->skipped_restores >= scheduler->num_restores))
            continue;
        worker->skipped_restores++;
        worker->entered = worker->arrived = false;
        pskv_node_send(worker, &(pskv_control){.type = PSKV_SKIP});
    }
}

/* Restores that found nothing count only once the job has gone on from them. Until then the
 * successors of all its workers must find nothing too, as they may then restore from elsewhere. */
static void count_restores(pskv_scheduler *scheduler, uint32_t more)
{
    scheduler->num_restores += scheduler->num_idle_restores + more;
    scheduler->num_idle_restores = 0;
    skip_restores(scheduler, false);
}

/* Nobody waits for the answers to a dead worker's pushes, and no server knows of a new member by
 * itself. So a generation in which the roster changed ends only when the servers have settled it.
 */
static bool is_settled(pskv_scheduler *scheduler, bool admitted)
{
    if (admitted || (scheduler->roster_changed &&
                     scheduler->roster.first_generation <= scheduler->generation)) {
        scheduler->roster.first_generation = scheduler->generation + 1;
        pskv_roster_change(scheduler);
    }
    return !scheduler->roster_changed ||
           pskv_partitions_roster(scheduler) == scheduler->roster.number;
}

void pskv_collective_proceed(pskv_scheduler *scheduler)
{
    /* A key that a worker's other thread is still storing would be saved in part. */
    if (scheduler->state != PSKV_JOB_RUNNING || scheduler->num_arrived < scheduler->num_members ||
        scheduler->performer || scheduler->num_storing > 0 || pskv_deaths_leave_too_few(scheduler))
        return;
    if (scheduler->num_closed + scheduler->num_dead == scheduler->num_workers) {
        pskv_job_notice(scheduler, PSKV_NOTICE_FINISHED, NULL, "");
        pskv_job_end(scheduler);
        return;
    }
    pskv_error outcome = {0};
    pskv_node *first = agree(scheduler, &outcome);
    bool admits = !first || (outcome.status == PSKV_OK && first->collective == PSKV_BARRIER);
    bool admitted = admits && admit(scheduler, PSKV_BARRIER, 0);
    if (scheduler->num_members == 0) {
        scheduler->num_idle_restores = 0;
        admitted = admit(scheduler, PSKV_RESTORE, scheduler->min_workers);
    } else if (admits) {
        skip_restores(scheduler, true);
    }
    first = first ? first : agree(scheduler, &outcome);
    if (first && purpose_of(first) != PSKV_RESTORE)
        count_restores(scheduler, 0);
    if (!first || !is_settled(scheduler, admitted) ||
        (admits && scheduler->num_members + scheduler->num_closed < scheduler->min_workers))
        return;
    if (outcome.status != PSKV_OK || first->collective == PSKV_BARRIER ||
        must_reenter(scheduler, first)) {
        release(scheduler, &outcome, NULL);
        return;
    }
    pskv_buffer *all =
        is_in(first, PSKV_RESTORE) ? pskv_registry_pack(scheduler) : pack_gathered(scheduler);
    if (!all) {
        fail_for_memory(scheduler);
    } else if (first->collective == PSKV_ALLGATHER) {
        release(scheduler, &outcome, all);
    } else {
        scheduler->performer = first = first_member(scheduler);
        drop_gathered(first);
        pskv_relay_forget(scheduler);
        pskv_channel_send_gather(&first->channel, pskv_slice_of(all));
        pskv_node_send(first, &(pskv_control){.type = PSKV_PERFORM});
        pskv_buffer_unref(all);
    }
}

void pskv_collective_performed(pskv_scheduler *scheduler, pskv_node *worker, pskv_error *outcome)
{
    if (worker != scheduler->performer)
        return;
    if (outcome->status != PSKV_OK)
        pskv_error_prefix(outcome, "%s could not %s", pskv_node_name(worker).text,
                          purpose_of(worker) == PSKV_RESTORE ? "restore" : "save");
    /* A read with no result has found no checkpoint, so no restore follows it. */
    bool ends_restore =
        is_in(worker, PSKV_RESTORE) || (is_in(worker, PSKV_READ) && !worker->gathered);
    bool is_idle = is_in(worker, PSKV_RESTORE) && pskv_gather_is_empty(worker->gathered);
    pskv_registry_announce_restored(scheduler);
    if (outcome->status == PSKV_OK && is_idle)
        scheduler->num_idle_restores++;
    else if (outcome->status == PSKV_OK && ends_restore)
        count_restores(scheduler, 1);
    release(scheduler, outcome,
            outcome->status == PSKV_OK ? pskv_buffer_ref(worker->gathered) : NULL);
}

void pskv_collective_arrive(pskv_scheduler *scheduler, pskv_node *worker)
{
    if (!worker->entered || worker->arrived)
        return;
    worker->arrived = true;
    if (worker->collective == PSKV_CLOSE) {
        scheduler->num_members -= pskv_node_is_member(worker);
        scheduler->num_closed++;
        pskv_membership_dismiss(worker, &(pskv_error){PSKV_OK, ""});
        pskv_job_notice(scheduler, PSKV_NOTICE_CLOSED, worker, "");
    } else if (pskv_node_is_member(worker)) {
        scheduler->num_arrived++;
    } else {
        skip_restores(scheduler, false);
    }
    pskv_collective_proceed(scheduler);
}

void pskv_collective_withdraw(pskv_scheduler *scheduler, pskv_node *worker)
{
    if (worker->first_generation != PSKV_NO_GENERATION) {
        scheduler->num_members--;
        scheduler->num_arrived -= worker->arrived;
    }
    worker->first_generation = PSKV_NO_GENERATION;
    worker->skipped_restores = 0;
    worker->rounds = 0;
    worker->entered = worker->arrived = false;
    drop_gathered(worker);
    if (scheduler->performer == worker) /* the next member starts again */
        scheduler->performer = NULL;
}
