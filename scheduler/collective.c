/* The collectives. A worker enters when it makes the call, and arrives once all its requests are
 * answered. One that has closed counts as arrived from then on, and one in a barrier does for a
 * save. In a save or a restore, the lowest rank that has not closed does the work before all go on,
 * so that hosts with disks of their own keep all checkpoints on one. */
#include <stdlib.h>

#include "common/error.h"
#include "common/memory.h"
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
}

static void drop_gathered(pskv_node *worker)
{
    pskv_buffer_unref(worker->gathered);
    worker->gathered = NULL;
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
    return worker->state == PSKV_NODE_ACTIVE && worker->collective == kind;
}

static pskv_node *first_in(const pskv_scheduler *scheduler, pskv_collective kind)
{
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        if (is_in(&scheduler->workers[rank], kind))
            return &scheduler->workers[rank];
    return NULL;
}

static pskv_node *first_active(const pskv_scheduler *scheduler)
{
    pskv_node *worker = scheduler->workers;
    while (worker->state != PSKV_NODE_ACTIVE)
        worker++;
    return worker;
}

/* The first worker in the collective that all met in. If they did not, `outcome` says so. */
static pskv_node *agree(const pskv_scheduler *scheduler, pskv_error *outcome)
{
    pskv_node *first = first_in(scheduler, PSKV_SAVE);
    for (uint32_t rank = 0; rank < scheduler->num_workers && outcome->status == PSKV_OK; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        if (worker->state != PSKV_NODE_ACTIVE)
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

/* Takes over `result`, which may be NULL. */
static void release(pskv_scheduler *scheduler, const pskv_error *outcome, pskv_buffer *result)
{
    bool saved = scheduler->performer && first_in(scheduler, PSKV_SAVE);
    pskv_control control = {.type = PSKV_RELEASE, .outcome = *outcome};
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        if (worker->state != PSKV_NODE_ACTIVE)
            continue;
        if (result)
            pskv_channel_send_gather(&worker->channel, pskv_slice_of(result));
        pskv_node_send(worker, saved && is_in(worker, PSKV_BARRIER)
                                   ? &(pskv_control){.type = PSKV_REENTER}
                                   : &control);
        worker->entered = worker->arrived = false;
        drop_gathered(worker);
    }
    pskv_buffer_unref(result);
    scheduler->performer = NULL;
    scheduler->generation++;
    scheduler->num_arrived = 0;
    pskv_registry_reconsider(scheduler);
}

void pskv_collective_proceed(pskv_scheduler *scheduler)
{
    /* A key that a worker's other thread is still storing would be saved in part. */
    if (scheduler->num_closed + scheduler->num_arrived < scheduler->num_workers ||
        scheduler->performer || scheduler->num_storing > 0)
        return;
    pskv_error outcome = {0};
    pskv_node *first = agree(scheduler, &outcome);
    if (!first)
        return;
    if (outcome.status != PSKV_OK || first->collective == PSKV_BARRIER) {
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
        scheduler->performer = first = first_active(scheduler);
        drop_gathered(first);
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
                          is_in(worker, PSKV_RESTORE) ? "restore" : "save");
    pskv_registry_announce_restored(scheduler);
    release(scheduler, outcome,
            outcome->status == PSKV_OK ? pskv_buffer_ref(worker->gathered) : NULL);
}

void pskv_collective_arrive(pskv_scheduler *scheduler, pskv_node *worker)
{
    if (!worker->entered || worker->arrived)
        return;
    worker->arrived = true;
    if (worker->collective == PSKV_CLOSE) {
        scheduler->num_closed++;
        pskv_membership_dismiss(worker, &(pskv_error){PSKV_OK, ""});
        pskv_job_notice(scheduler, PSKV_NOTICE_CLOSED, worker);
    } else {
        scheduler->num_arrived++;
    }
    if (scheduler->num_closed == scheduler->num_workers) {
        pskv_job_notice(scheduler, PSKV_NOTICE_FINISHED, NULL);
        pskv_job_end(scheduler);
    } else {
        pskv_collective_proceed(scheduler);
    }
}
