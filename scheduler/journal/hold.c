/* Holds messages back until the state that they depend on is durable. */
#include "scheduler/journal/journal.h"

static bool needs_entry(const pskv_job *job)
{
    bool changed = job->unjournaled;
    for (uint32_t i = 0; job->has_journal && !changed && i < pskv_job_places(job); i++)
        changed = pskv_job_node(job, i)->channel.sent != pskv_job_node(job, i)->journaled_sent;
    return job->has_journal && changed;
}

bool pskv_journal_holds_messages(const pskv_journal *self)
{
    return self->job->is_writing || (!STAILQ_EMPTY(&self->job->outbox) && needs_entry(self->job));
}

bool pskv_journal_begin_write(pskv_journal *self)
{
    if (self->job->is_writing || !pskv_journal_holds_messages(self))
        return false;
    self->job->is_writing = true;
    self->job->write_began_us = self->job->now_us;
    STAILQ_CONCAT(&self->held, &self->job->outbox);
    return true;
}

void pskv_journal_end_write(pskv_journal *self, bool is_durable)
{
    self->job->is_writing = false;
    self->job->has_journal = is_durable;
    STAILQ_CONCAT(&self->job->sendable, &self->held);
    if (self->job->state == PSKV_JOB_ENDING)
        pskv_job_wake_at(self->job, self->job->now_us);
}
