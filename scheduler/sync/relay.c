/* Blocks of residuals, on their way between the worker that saves or restores and the others. */
#include <string.h>

#include "scheduler/sync/collective.h"

static pskv_node *asker_of(const pskv_job *job)
{
    return job->saver ? job->saver : job->coordinator;
}

void pskv_relay_residual(pskv_job_collectives *self, pskv_node *worker, const pskv_control *control)
{
    pskv_job *job = self->job;
    pskv_control passed = *control;
    if (control->type == PSKV_RESIDUAL_DONE) {
        for (size_t i = 0; i < PSKV_OPEN_RESIDUAL_BLOCKS && asker_of(job); i++)
            if (self->calls[worker->rank].relayed[i] == passed.query)
                pskv_node_send(asker_of(job), &passed);
        return;
    }
    uint32_t rank = control->block.rank;
    if (worker == asker_of(job) && rank < job->num_workers &&
        pskv_node_is_member(&job->workers[rank]) &&
        (!job->saver || job->workers[rank].first_generation <= job->saved_in)) {
        pskv_collective_call *asked = &self->calls[rank];
        memmove(asked->relayed + 1, asked->relayed, sizeof asked->relayed - sizeof *asked->relayed);
        asked->relayed[0] = passed.query;
        pskv_node_send(&job->workers[rank], &passed);
    } else { /* that worker has left, and its residuals are lost */
        pskv_node_send(worker, &(pskv_control){.type = PSKV_RESIDUAL_DONE, .query = passed.query});
    }
}

void pskv_relay_withdraw(pskv_job_collectives *self, pskv_node *dead)
{
    for (size_t i = 0;
         i < PSKV_OPEN_RESIDUAL_BLOCKS && asker_of(self->job) && asker_of(self->job) != dead; i++)
        if (self->calls[dead->rank].relayed[i])
            pskv_node_send(asker_of(self->job),
                           &(pskv_control){.type = PSKV_RESIDUAL_DONE,
                                           .query = self->calls[dead->rank].relayed[i]});
}

void pskv_relay_forget(pskv_job_collectives *self)
{
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++)
        memset(self->calls[rank].relayed, 0, sizeof self->calls[rank].relayed);
}
