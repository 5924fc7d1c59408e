/* Checkpoint operations: what the one worker that saves or restores a checkpoint asks of a
 * partition.
 *
 * All requests have had their answers by then, so any that still arrive are repeats. They are
 * dropped from the first checkpoint operation on, which keeps the keys still until the next
 * generation. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/partition/state.h"
#include "server/snapshot/checkpoint_part.h"

static void send_reply(pskv_partition *partition)
{
    pskv_message *copy = pskv_message_joined(partition->checkpoint_ops.reply);
    STAILQ_INSERT_TAIL(&partition->outbox, copy, link);
}

/* Takes over `bytes`, which may be NULL. A failure is sent as its message. */
static void reply(pskv_partition *partition, const pskv_error *outcome, pskv_checkpoint_op result,
                  pskv_buffer *bytes)
{
    pskv_checkpoint_ops *checkpoint_ops = &partition->checkpoint_ops;
    if (outcome->status != PSKV_OK) {
        pskv_buffer_unref(bytes);
        bytes = pskv_buffer_small(strlen(outcome->message) + 1);
        memcpy(bytes->data, outcome->message, bytes->size);
    }
    result.status = outcome->status;
    pskv_data data = {
        .type = PSKV_CHECKPOINT_DONE,
        .ends = partition->workers[checkpoint_ops->rank].answers.ends,
        .number = partition->workers[checkpoint_ops->rank].last_checkpoint_op,
        .checkpoint_op = result,
        .payload = bytes ? pskv_slice_of(bytes) : (pskv_slice){0},
    };
    checkpoint_ops->reply = pskv_data_encode(&data, checkpoint_ops->rank, 0);
    pskv_buffer_unref(bytes);
    send_reply(partition);
}

static void start_writing(pskv_partition *partition, pskv_slice draft)
{
    pskv_checkpoint_ops *checkpoint_ops = &partition->checkpoint_ops;
    pskv_image_job *job = &checkpoint_ops->job;
    *job = (pskv_image_job){.image = checkpoint_ops->image};
    if (draft.size > 0)
        memcpy(job->draft.text, draft.data, PSKV_MIN(draft.size, sizeof job->draft.text - 1));
    checkpoint_ops->task = (pskv_task){.kind = PSKV_TASK_WRITE_IMAGE, .job = job};
    checkpoint_ops->writing = true;
    STAILQ_INSERT_TAIL(&partition->tasks, &checkpoint_ops->task, link);
}

void pskv_checkpoint_op_finish_writing(pskv_partition *partition)
{
    const pskv_image_job *job = &partition->checkpoint_ops.job;
    partition->checkpoint_ops.writing = false;
    reply(partition, &job->outcome, (pskv_checkpoint_op){.size = job->digest.bytes},
          pskv_buffer_copy(job->digest.sha256, sizeof job->digest.sha256));
}

static pskv_buffer *read_image(const pskv_image *image, const pskv_checkpoint_op *checkpoint_op,
                               pskv_error *error)
{
    uint64_t total = pskv_image_bytes(image);
    bool within =
        checkpoint_op->offset <= total &&
        checkpoint_op->size <= PSKV_MIN(total - checkpoint_op->offset, PSKV_MAX_PAYLOAD_BYTES);
    pskv_buffer *bytes = within ? pskv_buffer_new(checkpoint_op->size) : NULL;
    if (bytes)
        pskv_image_read(image, checkpoint_op->offset, checkpoint_op->size, bytes->data);
    else
        pskv_fail(error, PSKV_ERR_MEMORY, "it cannot read that much of its part");
    return bytes;
}

static void run(pskv_partition *partition, const pskv_checkpoint_op *checkpoint_op,
                pskv_slice payload)
{
    pskv_checkpoint_ops *checkpoint_ops = &partition->checkpoint_ops;
    pskv_error outcome = {0};
    pskv_checkpoint_op result = {0};
    pskv_buffer *bytes = NULL;
    if (checkpoint_op->verb == PSKV_OP_LOAD || checkpoint_op->verb == PSKV_OP_END) {
        pskv_checkpoint_op_drop_image(partition);
    } else if (!checkpoint_ops->image) {
        checkpoint_ops->image = pskv_image_new(partition);
    }
    if (checkpoint_op->verb == PSKV_OP_WRITE) {
        start_writing(partition, payload);
        return;
    }
    if (checkpoint_op->verb == PSKV_OP_MEASURE) {
        result.offset = pskv_image_header_bytes(checkpoint_ops->image);
        result.size = pskv_image_bytes(checkpoint_ops->image);
    } else if (checkpoint_op->verb == PSKV_OP_READ) {
        bytes = read_image(checkpoint_ops->image, checkpoint_op, &outcome);
    } else if (checkpoint_op->verb == PSKV_OP_LOAD) {
        pskv_load_all(partition, payload, &outcome);
    }
    reply(partition, &outcome, result, bytes);
}

/* What a primary chooses. */
enum {
    TAKES_IT,
    RUNS_IT
};

void pskv_checkpoint_op_resume(pskv_partition *partition)
{
    pskv_checkpoint_ops *checkpoint_ops = &partition->checkpoint_ops;
    if (!checkpoint_ops->is_waiting || checkpoint_ops->writing)
        return;
    const pskv_round *round;
    bool idle = true;
    TAILQ_FOREACH (round, &partition->open, link)
        idle &= !round->busy;
    if (!pskv_partition_choose(partition, PSKV_NO_KEY, RUNS_IT, idle))
        return;
    checkpoint_ops->is_waiting = false;
    run(partition, &checkpoint_ops->waiting, checkpoint_ops->payload);
    pskv_slice_drop(&checkpoint_ops->payload);
}

void pskv_checkpoint_op_take(pskv_partition *partition, const pskv_data *data)
{
    pskv_checkpoint_ops *checkpoint_ops = &partition->checkpoint_ops;
    pskv_worker_state *worker = &partition->workers[data->ends.rank];
    bool answered = data->number == worker->last_checkpoint_op &&
                    checkpoint_ops->rank == data->ends.rank && checkpoint_ops->reply;
    if (answered)
        send_reply(partition);
    /* The last one runs again where only the former primary had its answer. */
    bool wanted = !answered && data->number >= worker->last_checkpoint_op &&
                  data->generation + 1 >= partition->first_generation &&
                  !checkpoint_ops->is_waiting && !checkpoint_ops->writing;
    if (!pskv_partition_choose(partition, PSKV_NO_KEY, TAKES_IT, wanted))
        return;
    pskv_message_free(checkpoint_ops->reply);
    checkpoint_ops->reply = NULL;
    worker->last_checkpoint_op = data->number;
    checkpoint_ops->rank = data->ends.rank;
    partition->first_generation = PSKV_MAX(partition->first_generation, data->generation + 1);
    partition->restoring = data->checkpoint_op.verb == PSKV_OP_LOAD;
    if (partition->restoring)
        partition->restored_in = data->generation + 1;
    else
        pskv_visit_resume_all(partition, &partition->visits);
    if (partition->stance == PSKV_FOLLOWING && !partition->restoring)
        return; /* it changes no key */
    checkpoint_ops->is_waiting = true;
    checkpoint_ops->waiting = data->checkpoint_op;
    checkpoint_ops->payload = pskv_slice_ref(data->payload);
    pskv_checkpoint_op_resume(partition);
}

void pskv_checkpoint_op_drop_image(pskv_partition *partition)
{
    pskv_image_free(partition->checkpoint_ops.image);
    partition->checkpoint_ops.image = NULL;
}

void pskv_checkpoint_op_clear(pskv_partition *partition)
{
    pskv_checkpoint_op_drop_image(partition);
    pskv_message_free(partition->checkpoint_ops.reply);
    pskv_slice_drop(&partition->checkpoint_ops.payload);
}
