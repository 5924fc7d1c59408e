/* Errands: what the one worker that saves or restores a checkpoint asks of a partition.
 *
 * All requests have had their answers by then, so any that still arrive are repeats. They are
 * dropped from the first errand on, which keeps the keys still until the next generation. */
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/partition/state.h"
#include "server/snapshot/checkpoint_part.h"

static void send_reply(pskv_partition *partition)
{
    pskv_message *copy = pskv_message_joined(partition->errands.reply);
    STAILQ_INSERT_TAIL(&partition->outbox, copy, link);
}

/* Takes over `bytes`, which may be NULL. A failure is sent as its message. */
static void reply(pskv_partition *partition, const pskv_error *outcome, pskv_errand result,
                  pskv_buffer *bytes)
{
    pskv_errands *errands = &partition->errands;
    if (outcome->status != PSKV_OK) {
        pskv_buffer_unref(bytes);
        bytes = pskv_buffer_small(strlen(outcome->message) + 1);
        memcpy(bytes->data, outcome->message, bytes->size);
    }
    result.status = outcome->status;
    pskv_data data = {
        .type = PSKV_ERRAND_DONE,
        .ends = partition->workers[errands->rank].answers.ends,
        .number = partition->workers[errands->rank].last_errand,
        .errand = result,
        .payload = bytes ? pskv_slice_of(bytes) : (pskv_slice){0},
    };
    errands->reply = pskv_data_encode(&data, errands->rank, 0);
    pskv_buffer_unref(bytes);
    send_reply(partition);
}

static void start_writing(pskv_partition *partition, pskv_slice draft)
{
    pskv_errands *errands = &partition->errands;
    pskv_image_job *job = &errands->job;
    *job = (pskv_image_job){.image = errands->image};
    if (draft.size > 0)
        memcpy(job->draft.text, draft.data, PSKV_MIN(draft.size, sizeof job->draft.text - 1));
    errands->task = (pskv_task){.kind = PSKV_TASK_WRITE_IMAGE, .job = job};
    errands->writing = true;
    STAILQ_INSERT_TAIL(&partition->tasks, &errands->task, link);
}

void pskv_errand_finish_writing(pskv_partition *partition)
{
    const pskv_image_job *job = &partition->errands.job;
    partition->errands.writing = false;
    reply(partition, &job->outcome, (pskv_errand){.size = job->digest.bytes},
          pskv_buffer_copy(job->digest.sha256, sizeof job->digest.sha256));
}

static pskv_buffer *read_image(const pskv_image *image, const pskv_errand *errand,
                               pskv_error *error)
{
    uint64_t total = pskv_image_bytes(image);
    bool within = errand->offset <= total &&
                  errand->size <= PSKV_MIN(total - errand->offset, PSKV_MAX_PAYLOAD_BYTES);
    pskv_buffer *bytes = within ? pskv_buffer_new(errand->size) : NULL;
    if (bytes)
        pskv_image_read(image, errand->offset, errand->size, bytes->data);
    else
        pskv_fail(error, PSKV_ERR_MEMORY, "it cannot read that much of its part");
    return bytes;
}

static void run(pskv_partition *partition, const pskv_errand *errand, pskv_slice payload)
{
    pskv_errands *errands = &partition->errands;
    pskv_error outcome = {0};
    pskv_errand result = {0};
    pskv_buffer *bytes = NULL;
    if (errand->verb == PSKV_ERRAND_LOAD || errand->verb == PSKV_ERRAND_END) {
        pskv_errand_drop_image(partition);
    } else if (!errands->image) {
        errands->image = pskv_image_new(partition);
    }
    if (errand->verb == PSKV_ERRAND_WRITE) {
        start_writing(partition, payload);
        return;
    }
    if (errand->verb == PSKV_ERRAND_MEASURE) {
        result.offset = pskv_image_header_bytes(errands->image);
        result.size = pskv_image_bytes(errands->image);
    } else if (errand->verb == PSKV_ERRAND_READ) {
        bytes = read_image(errands->image, errand, &outcome);
    } else if (errand->verb == PSKV_ERRAND_LOAD) {
        pskv_load_all(partition, payload, &outcome);
    }
    reply(partition, &outcome, result, bytes);
}

/* What a primary chooses. */
enum {
    TAKES_IT,
    RUNS_IT
};

void pskv_errand_resume(pskv_partition *partition)
{
    pskv_errands *errands = &partition->errands;
    if (!errands->is_waiting || errands->writing)
        return;
    const pskv_round *round;
    bool idle = true;
    TAILQ_FOREACH (round, &partition->open, link)
        idle &= !round->busy;
    if (!pskv_partition_choose(partition, PSKV_NO_KEY, RUNS_IT, idle))
        return;
    errands->is_waiting = false;
    run(partition, &errands->waiting, errands->payload);
    pskv_slice_drop(&errands->payload);
}

void pskv_errand_take(pskv_partition *partition, const pskv_data *data)
{
    pskv_errands *errands = &partition->errands;
    pskv_worker_state *worker = &partition->workers[data->ends.rank];
    bool answered =
        data->number == worker->last_errand && errands->rank == data->ends.rank && errands->reply;
    if (answered)
        send_reply(partition);
    /* The last one runs again where only the former primary had its answer. */
    bool wanted = !answered && data->number >= worker->last_errand &&
                  data->generation + 1 >= partition->first_generation && !errands->is_waiting &&
                  !errands->writing;
    if (!pskv_partition_choose(partition, PSKV_NO_KEY, TAKES_IT, wanted))
        return;
    pskv_message_free(errands->reply);
    errands->reply = NULL;
    worker->last_errand = data->number;
    errands->rank = data->ends.rank;
    partition->first_generation = PSKV_MAX(partition->first_generation, data->generation + 1);
    partition->restoring = data->errand.verb == PSKV_ERRAND_LOAD;
    if (partition->restoring)
        partition->restored_in = data->generation + 1;
    else
        pskv_visit_resume_all(partition, &partition->visits);
    if (partition->stance == PSKV_FOLLOWING && !partition->restoring)
        return; /* it changes no key */
    errands->is_waiting = true;
    errands->waiting = data->errand;
    errands->payload = pskv_slice_ref(data->payload);
    pskv_errand_resume(partition);
}

void pskv_errand_drop_image(pskv_partition *partition)
{
    pskv_image_free(partition->errands.image);
    partition->errands.image = NULL;
}

void pskv_errand_clear(pskv_partition *partition)
{
    pskv_errand_drop_image(partition);
    pskv_message_free(partition->errands.reply);
    pskv_slice_drop(&partition->errands.payload);
}
