/* Blocks of residuals, on their way between the worker that saves or restores and the others. */
#include <string.h>

#include "scheduler/state.h"

void pskv_relay_residual(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control)
{
    pskv_control passed = *control;
    if (control->type == PSKV_RESIDUAL_DONE) {
        for (size_t i = 0; i < PSKV_OPEN_RESIDUAL_BLOCKS && scheduler->performer; i++)
            if (worker->relayed[i] == passed.query)
                pskv_node_send(scheduler->performer, &passed);
        return;
    }
    uint32_t rank = control->block.rank;
    if (worker == scheduler->performer && rank < scheduler->num_workers &&
        pskv_node_is_member(&scheduler->workers[rank])) {
        pskv_node *asked = &scheduler->workers[rank];
        memmove(asked->relayed + 1, asked->relayed, sizeof asked->relayed - sizeof *asked->relayed);
        asked->relayed[0] = passed.query;
        pskv_node_send(asked, &passed);
    } else { /* it has left, and its residuals with it */
        pskv_node_send(worker, &(pskv_control){.type = PSKV_RESIDUAL_DONE, .query = passed.query});
    }
}

void pskv_relay_withdraw(pskv_scheduler *scheduler, pskv_node *dead)
{
    for (size_t i = 0;
         i < PSKV_OPEN_RESIDUAL_BLOCKS && scheduler->performer && scheduler->performer != dead; i++)
        if (dead->relayed[i])
            pskv_node_send(scheduler->performer,
                           &(pskv_control){.type = PSKV_RESIDUAL_DONE, .query = dead->relayed[i]});
}

void pskv_relay_forget(pskv_scheduler *scheduler)
{
    for (pskv_node *each = scheduler->workers; each < scheduler->servers; each++)
        memset(each->relayed, 0, sizeof each->relayed);
}
