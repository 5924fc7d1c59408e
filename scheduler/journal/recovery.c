/* Recovery after the journal is replayed: checks the state, and recomputes what derives from it. */
#include "common/base/error.h"
#include "scheduler/journal/journal.h"

static void count_node(pskv_journal *self, pskv_node *node)
{
    pskv_job *job = self->job;
    node->is_recovered = true;
    job->num_present += node->state == PSKV_NODE_ACTIVE || node->state == PSKV_NODE_DISMISSED;
    job->num_joined += node->role != PSKV_OBSERVER && node->state != PSKV_NODE_MISSING;
    if (node->role != PSKV_WORKER)
        return;
    bool closed = pskv_collective_has_closed(self->collectives, node);
    bool member = !closed && node->first_generation != PSKV_NO_GENERATION;
    if (node->state != PSKV_NODE_MISSING)
        job->workers_due_us = job->created_us;
    job->num_ready += node->ready;
    job->num_closed += closed;
    job->num_dead += node->state == PSKV_NODE_DEAD;
    job->num_members += member;
    self->collectives->num_arrived += member && self->collectives->calls[node->rank].arrived;
}

static bool is_consistent_node(const pskv_journal *self, const pskv_node *node)
{
    if ((node->state == PSKV_NODE_MISSING) != (node->incarnation == 0) ||
        (node->role == PSKV_WORKER && self->collectives->calls[node->rank].arrived &&
         !node->entered))
        return false;
    if (node->role == PSKV_OBSERVER || self->job->state >= PSKV_JOB_ENDING)
        return true;
    bool left = node->state == PSKV_NODE_DISMISSED || node->state == PSKV_NODE_GONE;
    if (left != pskv_collective_has_closed(self->collectives, node))
        return false;
    return node->role == PSKV_SERVER || node->state != PSKV_NODE_DEAD ||
           node->first_generation == PSKV_NO_GENERATION;
}

/* Checks the invariants that span several fields, which replaying an entry cannot check. */
static bool is_consistent(const pskv_journal *self)
{
    const pskv_job *job = self->job;
    for (uint32_t i = 0; i < pskv_job_places(job); i++)
        if (!is_consistent_node(self, pskv_job_node(job, i)))
            return false;
    for (size_t id = 0; id < self->registry->num_keys; id++)
        if (id >= self->registry->keys_capacity || !self->registry->keys[id])
            return false;
    if (job->patience.beat_us == 0)
        return false;
    return job->state >= PSKV_JOB_ENDING ||
           ((job->state == PSKV_JOB_JOINING) == (job->num_joined < job->num_nodes) &&
            (!job->coordinator || pskv_node_is_member(job->coordinator)) &&
            (!job->saver || pskv_node_is_member(job->saver)));
}

pskv_status pskv_journal_recover(pskv_journal *self, pskv_error *error)
{
    pskv_job *job = self->job;
    job->num_members = 0;
    for (uint32_t i = 0; i < pskv_job_places(job); i++)
        count_node(self, pskv_job_node(job, i));
    if (!is_consistent(self))
        return pskv_fail(error, PSKV_ERR_DATA, PSKV_JOURNAL_DAMAGED);
    for (size_t id = 0; id < self->registry->num_keys; id++) {
        self->registry->num_storing += self->registry->keys[id]->state == PSKV_KEY_STORING;
        pskv_placement_reserve(self->registry, self->registry->keys[id]);
    }
    job->num_deaths++; /* the scheduler before this one has died */
    job->unjournaled = true;
    pskv_log_write(&job->log, PSKV_LOG_WARNING,
                   "recovered the job, in generation %u and with %zu keys", job->generation,
                   self->registry->num_keys);
    if (job->state < PSKV_JOB_ENDING) {
        pskv_memory_allot(self->partitions);
        return PSKV_OK;
    }
    pskv_job_notice(job, job->outcome.status == PSKV_OK ? PSKV_NOTICE_FINISHED : PSKV_NOTICE_FAILED,
                    NULL, job->outcome.message);
    pskv_job_end(job);
    return PSKV_OK;
}
