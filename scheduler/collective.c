/* Barrier, allgather and close. A worker enters when it makes the call, and arrives once all its
 * requests are answered. One that has closed counts as arrived from then on. */
#include <string.h>

#include "common/error.h"
#include "scheduler/state.h"

void pskv_collective_enter(pskv_scheduler *scheduler, pskv_node *worker, pskv_collective kind)
{
    if (worker->entered)
        return;
    worker->entered = true;
    worker->collective = kind;
    pskv_registry_reconsider(scheduler);
}

static void fail_for_memory(pskv_scheduler *scheduler, uint64_t bytes)
{
    pskv_job_fail(scheduler, NULL, PSKV_ERR_MEMORY,
                  "the scheduler on %s has no memory for an allgather of %s", scheduler->host,
                  pskv_phrase_bytes(bytes).text);
}

void pskv_collective_gather(pskv_scheduler *scheduler, pskv_node *worker,
                            const pskv_control *control)
{
    uint64_t offset = control->gather.offset, total = control->gather.total;
    if (!worker->gathered && total <= PSKV_MAX_GATHER_BYTES)
        worker->gathered = pskv_buffer_new(total);
    if (!worker->gathered)
        fail_for_memory(scheduler, total);
    else if (control->payload.size > 0 && offset <= worker->gathered->size &&
             control->payload.size <= worker->gathered->size - offset)
        memcpy(worker->gathered->data + offset, control->payload.data, control->payload.size);
}

/* Each rank's size as 64 bits (all ones where it has closed), then their bytes. */
static pskv_buffer *join_gathered(pskv_scheduler *scheduler)
{
    size_t sizes_bytes = scheduler->num_workers * sizeof(uint64_t), total = sizes_bytes;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        if (scheduler->workers[rank].gathered)
            total += scheduler->workers[rank].gathered->size;
    pskv_buffer *all = pskv_buffer_new(total);
    if (!all) {
        fail_for_memory(scheduler, total);
        return NULL;
    }
    uint8_t *to = all->data + sizes_bytes;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        const pskv_buffer *own = scheduler->workers[rank].gathered;
        ((uint64_t *)all->data)[rank] = own ? own->size : UINT64_MAX;
        if (own)
            to = mempcpy(to, own->data, own->size);
    }
    return all;
}

/* The collective that the workers met in. Where they met in different ones, `outcome` says so. */
static pskv_collective agree(const pskv_scheduler *scheduler, pskv_error *outcome)
{
    const pskv_node *first = NULL;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        const pskv_node *worker = &scheduler->workers[rank];
        if (worker->collective == PSKV_CLOSE)
            continue;
        first = first ? first : worker;
        if (worker->collective != first->collective && outcome->status == PSKV_OK)
            pskv_fail(outcome, PSKV_ERR_MISMATCH,
                      "%s called %s where %s called %s: all workers must call the same "
                      "collectives in the same order",
                      pskv_node_name(first).text, pskv_collective_name(first->collective),
                      pskv_node_name(worker).text, pskv_collective_name(worker->collective));
    }
    return first ? first->collective : PSKV_CLOSE;
}

static void release(pskv_scheduler *scheduler)
{
    pskv_control control = {.type = PSKV_RELEASE, .outcome = {PSKV_OK}};
    pskv_buffer *all = NULL;
    if (agree(scheduler, &control.outcome) == PSKV_ALLGATHER && control.outcome.status == PSKV_OK)
        all = join_gathered(scheduler);
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        pskv_node *worker = &scheduler->workers[rank];
        if (worker->state != PSKV_NODE_ACTIVE)
            continue;
        if (all)
            pskv_channel_send_gather(&worker->channel, pskv_slice_of(all));
        pskv_node_send(worker, &control);
        worker->entered = worker->arrived = false;
        pskv_buffer_unref(worker->gathered);
        worker->gathered = NULL;
    }
    pskv_buffer_unref(all);
    scheduler->generation++;
    scheduler->num_arrived = 0;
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
    } else if (scheduler->num_closed + scheduler->num_arrived == scheduler->num_workers) {
        release(scheduler);
    }
}
