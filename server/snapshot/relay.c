/* Blocks of the workers' own tensors, on their way between the worker that saves or restores and
 * another. Workers have no links to each other, so a partition passes them on. It keeps nothing:
 * the one who asks repeats a request that gets no answer. */
#include "server/partition/state.h"

static bool is_present(const pskv_partition *partition, uint32_t rank, uint32_t generation)
{
    if (rank >= partition->config.num_workers)
        return false;
    const pskv_standing *standing = &partition->workers[rank].standing;
    return standing->incarnation > 0 && standing->first_generation <= generation;
}

void pskv_checkpoint_op_pass_on(pskv_partition *partition, const pskv_data *data)
{
    pskv_data passed = *data;
    uint32_t to = data->checkpoint_op.rank;
    if (is_present(partition, to, data->generation)) {
        passed.checkpoint_op.rank = data->ends.rank;
    } else if (data->type == PSKV_CHECKPOINT_OP) {
        to = data->ends.rank;
        passed.type = PSKV_CHECKPOINT_DONE;
        passed.checkpoint_op.status = PSKV_ERR_NO_KEY;
        passed.payload = (pskv_slice){0};
    } else {
        return;
    }
    passed.ends = partition->workers[to].answers.ends;
    pskv_message *message = pskv_data_encode(&passed, to, 0);
    STAILQ_INSERT_TAIL(&partition->outbox, message, link);
}
