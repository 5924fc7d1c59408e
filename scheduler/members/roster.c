/* Tells the servers who takes part in rounds, once a worker has died. */
#include "scheduler/state.h"

void pskv_roster_send(const pskv_scheduler *scheduler, pskv_node *first, uint32_t count)
{
    pskv_buffer *standings = pskv_buffer_small(scheduler->num_workers * sizeof(pskv_standing));
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++) {
        const pskv_node *worker = &scheduler->workers[rank];
        ((pskv_standing *)standings->data)[rank] = (pskv_standing){
            worker->state == PSKV_NODE_DEAD ? 0 : worker->incarnation, worker->first_generation};
    }
    for (pskv_node *server = first; server < first + count; server++)
        pskv_node_send(server, &(pskv_control){PSKV_ROSTER, .roster = scheduler->roster,
                                               .payload = pskv_slice_of(standings)});
    pskv_buffer_unref(standings);
}

void pskv_roster_change(pskv_scheduler *scheduler)
{
    scheduler->roster.number++;
    scheduler->roster_changed = true;
    pskv_roster_send(scheduler, scheduler->servers, scheduler->num_servers);
}
