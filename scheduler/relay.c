/* Blocks of residuals, on their way between the worker that saves or restores and the others. */
#include "scheduler/state.h"

void pskv_relay_residual(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control)
{
    pskv_control passed = *control;
    if (control->type == PSKV_RESIDUAL_DONE) {
        if (scheduler->performer)
            pskv_node_send(scheduler->performer, &passed);
        return;
    }
    uint32_t rank = control->block.rank;
    if (worker == scheduler->performer && rank < scheduler->num_workers &&
        scheduler->workers[rank].state == PSKV_NODE_ACTIVE)
        pskv_node_send(&scheduler->workers[rank], &passed);
    else /* it has left, and will push no more */
        pskv_node_send(worker, &(pskv_control){.type = PSKV_RESIDUAL_DONE, .query = passed.query});
}
