/* Going on from a state that was read from records: all that follows from it is worked out anew. */
#include "common/base/error.h"
#include "scheduler/state.h"

static void count_node(pskv_scheduler *scheduler, pskv_node *node)
{
    node->is_recovered = true;
    scheduler->num_present += node->state == PSKV_NODE_ACTIVE || node->state == PSKV_NODE_DISMISSED;
    scheduler->num_joined += node->role != PSKV_OBSERVER && node->state != PSKV_NODE_MISSING;
    if (node->role != PSKV_WORKER)
        return;
    bool closed = node->arrived && node->collective == PSKV_CLOSE;
    bool member = !closed && node->first_generation != PSKV_NO_GENERATION;
    scheduler->num_ready += node->ready;
    scheduler->num_closed += closed;
    scheduler->num_dead += node->state == PSKV_NODE_DEAD;
    scheduler->num_members += member;
    scheduler->num_arrived += member && node->arrived;
}

static bool is_consistent_node(const pskv_scheduler *scheduler, const pskv_node *node)
{
    if ((node->state == PSKV_NODE_MISSING) != (node->incarnation == 0) ||
        (node->arrived && !node->entered))
        return false;
    if (node->role == PSKV_OBSERVER || scheduler->state >= PSKV_JOB_ENDING)
        return true;
    bool left = node->state == PSKV_NODE_DISMISSED || node->state == PSKV_NODE_GONE;
    if (left != (node->role == PSKV_WORKER && node->arrived && node->collective == PSKV_CLOSE))
        return false;
    return node->role == PSKV_SERVER || node->state != PSKV_NODE_DEAD ||
           node->first_generation == PSKV_NO_GENERATION;
}

/* What the rest of the core takes for granted, and no one field of a record can show. */
static bool is_consistent(const pskv_scheduler *scheduler)
{
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++)
        if (!is_consistent_node(scheduler, pskv_job_node(scheduler, i)))
            return false;
    for (size_t id = 0; id < scheduler->num_keys; id++)
        if (id >= scheduler->keys_capacity || !scheduler->keys[id])
            return false;
    if (scheduler->patience.beat_us == 0)
        return false;
    return scheduler->state >= PSKV_JOB_ENDING ||
           ((scheduler->state == PSKV_JOB_JOINING) ==
                (scheduler->num_joined < scheduler->num_nodes) &&
            (!scheduler->performer || pskv_node_is_member(scheduler->performer)));
}

pskv_status pskv_scheduler_recover(pskv_scheduler *scheduler, pskv_error *error)
{
    scheduler->num_members = 0;
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++)
        count_node(scheduler, pskv_job_node(scheduler, i));
    if (!is_consistent(scheduler))
        return pskv_fail(error, PSKV_ERR_DATA, PSKV_RECORD_DAMAGED);
    for (size_t id = 0; id < scheduler->num_keys; id++) {
        scheduler->num_storing += scheduler->keys[id]->state == PSKV_KEY_STORING;
        pskv_placement_reserve(scheduler, &scheduler->keys[id]->spec);
    }
    scheduler->num_deaths++; /* its predecessor's */
    scheduler->unrecorded = true;
    pskv_log_write(&scheduler->log, PSKV_LOG_WARNING,
                   "recovered the job, in generation %u and with %zu keys", scheduler->generation,
                   scheduler->num_keys);
    if (scheduler->state == PSKV_JOB_RUNNING)
        pskv_history_start(scheduler);
    if (scheduler->state < PSKV_JOB_ENDING) {
        pskv_memory_allot(scheduler);
        return PSKV_OK;
    }
    pskv_job_notice(
        scheduler, scheduler->outcome.status == PSKV_OK ? PSKV_NOTICE_FINISHED : PSKV_NOTICE_FAILED,
        NULL, scheduler->outcome.message);
    pskv_job_end(scheduler);
    return PSKV_OK;
}
