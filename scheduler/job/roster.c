/* Tells the servers who takes part in rounds, once a worker has died. */
#include "scheduler/job/job.h"

void pskv_roster_send(const pskv_job *job, pskv_node *first, uint32_t count)
{
    pskv_buffer *standings = pskv_buffer_small(job->num_workers * sizeof(pskv_standing));
    for (uint32_t rank = 0; rank < job->num_workers; rank++) {
        const pskv_node *worker = &job->workers[rank];
        ((pskv_standing *)standings->data)[rank] = (pskv_standing){
            worker->state == PSKV_NODE_DEAD ? 0 : worker->incarnation, worker->first_generation};
    }
    for (pskv_node *server = first; server < first + count; server++)
        pskv_node_send(server, &(pskv_control){PSKV_ROSTER, .roster = job->roster,
                                               .payload = pskv_slice_of(standings)});
    pskv_buffer_unref(standings);
}

void pskv_roster_change(pskv_job *job)
{
    job->roster.number++;
    job->roster_changed = true;
    pskv_roster_send(job, job->servers, job->num_servers);
}
