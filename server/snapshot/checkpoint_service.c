#include "server/snapshot/checkpoint_service.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "server/partition/served.h"
#include "server/snapshot/files.h"
#include "server/snapshot/load.h"

static pskv_message *encode_for(const pskv_partition *partition, uint32_t rank, pskv_data data)
{
    uint32_t incarnation = partition->attendance.workers[rank].standing.incarnation;
    data.sender = (pskv_sender){partition->config->job_id, rank, incarnation};
    data.partition = partition->keys.partition;
    return pskv_data_encode(&data, rank, 0);
}

/* Drops the answer's bytes. A failure is sent as its message. */
static void send_answer(pskv_checkpoint_service *service, pskv_op_answer *answer)
{
    pskv_partition *partition = service->partition;
    const char *message = answer->outcome.message;
    uint32_t rank = service->sender.rank;
    answer->result.status = answer->outcome.status;
    if (answer->outcome.status != PSKV_OK) {
        pskv_slice_drop(&answer->bytes);
        answer->bytes =
            pskv_slice_of(pskv_memory_must_have(pskv_buffer_copy(message, strlen(message) + 1)));
    }
    service->answer =
        encode_for(partition, rank,
                   (pskv_data){.type = PSKV_CHECKPOINT_DONE,
                               .number = partition->attendance.workers[rank].last_checkpoint_op,
                               .checkpoint_op = answer->result,
                               .payload = answer->bytes});
    pskv_slice_drop(&answer->bytes);
    pskv_outbox_add(&partition->outbox, pskv_message_joined(service->answer));
}

static void free_work(pskv_op_work *work)
{
    if (work->clear)
        work->clear(work);
    pskv_slice_drop(&work->answer.bytes);
    pskv_slice_drop(&work->loads);
    free(work);
}

static void give_up_work(pskv_checkpoint_service *service)
{
    if (service->work && service->work != service->lent)
        free_work(service->work);
    service->work = NULL;
}

static void advance_work(pskv_checkpoint_service *service, bool has_failed)
{
    if (!has_failed && service->work->go_on(service->work))
        return;
    send_answer(service, &service->work->answer);
    give_up_work(service);
}

/* Only a primary decides that, and it does before it takes any loads. */
static bool has_room_to_load(const pskv_partition *partition, pskv_error *error)
{
    if (partition->account.is_backup || LIST_EMPTY(&partition->served) ||
        !pskv_budget_pins_too_much(&partition->config->budget))
        return true;
    pskv_fail(
        error, PSKV_ERR_MEMORY,
        "it has no room for this checkpoint beside %s add servers, or raise PSKV_SERVER_MEMORY",
        LIST_NEXT(LIST_FIRST(&partition->served), link)
            ? "those that observers read: end old snapshots,"
            : "the one in service: start a new serving job,");
    return false;
}

static void begin_loading(pskv_checkpoint_service *service, uint32_t generation)
{
    pskv_partition *partition = service->partition;
    pskv_saving_end(&service->saving, false);
    pskv_copying_pause(&partition->copying);
    if (!partition->account.restoring)
        pskv_served_add(partition);
    partition->account.restoring = true;
    partition->restored_in = generation + 1;
}

static void end(pskv_checkpoint_service *service, const pskv_checkpoint_op *op)
{
    pskv_partition *partition = service->partition;
    const pskv_pinned_keys *view = service->saving.view;
    bool has_succeeded = op->flags & PSKV_OP_SUCCEEDED;
    pskv_saving_end(&service->saving, has_succeeded && view && view->id == op->id);
    if (partition->config->serves && partition->account.restoring)
        pskv_served_end_load(partition, has_succeeded);
    partition->account.restoring = false;
}

static void run_for_save(pskv_checkpoint_service *service, const pskv_data *data,
                         pskv_op_answer *answer)
{
    const pskv_checkpoint_op *op = &data->checkpoint_op;
    pskv_saving *saving = &service->saving;
    if (!saving->view || saving->view->id != op->id || op->verb == PSKV_OP_PIN)
        pskv_fail(&answer->outcome, PSKV_ERR_SKIPPED,
                  "it took over a partition during the save, and lacks the instant that was saved");
    else if (op->verb == PSKV_OP_DESCRIBE)
        pskv_saving_describe(saving, op, answer);
    else if (op->verb == PSKV_OP_WRITE)
        service->work =
            pskv_saving_write(saving, op, data->payload, service->partition->config->uses_files);
    else
        service->work = pskv_saving_read(saving, op);
}

/* With `is_repeat`, only the former primary had the answer. */
static void run(pskv_checkpoint_service *service, const pskv_data *data, bool is_repeat)
{
    pskv_partition *partition = service->partition;
    const pskv_checkpoint_op *op = &data->checkpoint_op;
    pskv_op_answer answer = {0};
    if (op->verb == PSKV_OP_PIN && !is_repeat && !partition->resync_epoch)
        pskv_saving_pin(&service->saving, &partition->keys, op, &answer);
    else if (op->verb == PSKV_OP_LOAD)
        pskv_load_all(partition, data->payload, &answer.result.size, &answer.outcome);
    else if (op->verb == PSKV_OP_END)
        end(service, op);
    else if (op->verb == PSKV_OP_KEEP)
        pskv_served_keep(partition, op->offset, data->payload);
    else if (op->verb == PSKV_OP_TRIM)
        answer.result.size = pskv_served_trim(partition, op->size);
    else if (partition->account.is_backup)
        return;
    else if (op->verb <= PSKV_OP_READ)
        run_for_save(service, data, &answer);
    else if (partition->config->uses_files)
        service->work = pskv_files_read(op->verb, data->payload, partition->config->num_partitions);
    else
        pskv_fail(&answer.outcome, PSKV_ERR_SKIPPED, "it reads no files");
    if (service->work)
        advance_work(service, false);
    else
        send_answer(service, &answer);
}

static void say_that_worker_died(pskv_partition *partition, pskv_data request)
{
    request.type = PSKV_CHECKPOINT_DONE;
    request.checkpoint_op.status = PSKV_ERR_NO_KEY;
    pskv_outbox_add(&partition->outbox, encode_for(partition, request.sender.rank, request));
}

/* Blocks of the workers' own tensors. Workers have no links to each other, so a partition passes
 * them on. It keeps no bytes: the one who asks repeats an operation that gets no answer. */
static void pass_on(pskv_checkpoint_service *service, const pskv_data *data)
{
    pskv_partition *partition = service->partition;
    pskv_data passed = *data,
              bare = {data->type, data->sender, .number = data->number,
                      .generation = data->generation, .checkpoint_op = data->checkpoint_op};
    uint32_t to = data->checkpoint_op.rank;
    pskv_standing standing = {0};
    if (to < partition->config->num_workers)
        standing = partition->attendance.workers[to].standing;
    if (standing.incarnation > 0 && standing.first_generation <= data->generation) {
        passed.checkpoint_op.rank = data->sender.rank;
        pskv_outbox_add(&partition->outbox, encode_for(partition, to, passed));
        if (data->type == PSKV_CHECKPOINT_OP)
            service->passed = bare;
    } else if (data->type == PSKV_CHECKPOINT_OP) {
        say_that_worker_died(partition, bare);
    }
}

bool pskv_checkpoint_service_take(pskv_checkpoint_service *service, const pskv_data *data)
{
    pskv_partition *partition = service->partition;
    pskv_roster *roster = &partition->attendance.roster;
    pskv_checkpoint_verb verb = data->checkpoint_op.verb;
    uint64_t *last = &partition->attendance.workers[data->sender.rank].last_checkpoint_op;
    bool is_repeat = data->number == *last;
    bool loads = verb == PSKV_OP_LOAD || verb == PSKV_OP_LOAD_FILES;
    bool ends_generation = loads || verb == PSKV_OP_PIN;
    if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op)) {
        pass_on(service, data);
        return false;
    }
    if (is_repeat && service->sender.rank == data->sender.rank &&
        (service->answer || service->work)) {
        if (service->answer)
            pskv_outbox_add(&partition->outbox, pskv_message_joined(service->answer));
        return false;
    }
    /* A late repeat must not undo what another worker has begun since. */
    bool is_late = is_repeat && data->generation < service->generation;
    if (data->type != PSKV_CHECKPOINT_OP || data->number < *last || is_late ||
        (ends_generation && data->generation + 1 < roster->first_generation))
        return false;
    give_up_work(service);
    pskv_message_free(service->answer);
    service->answer = NULL;
    *last = data->number;
    service->sender = data->sender;
    service->generation = data->generation;
    pskv_op_answer refusal = {0};
    if (loads && !has_room_to_load(partition, &refusal.outcome)) {
        send_answer(service, &refusal);
        return false;
    }
    if (ends_generation)
        roster->first_generation = PSKV_MAX(roster->first_generation, data->generation + 1);
    if (loads)
        begin_loading(service, data->generation);
    run(service, data, is_repeat);
    return true;
}

static uint32_t incarnation_in(pskv_slice standings, uint32_t rank)
{
    pskv_standing standing;
    memcpy(&standing, standings.data + rank * sizeof standing, sizeof standing);
    return standing.incarnation;
}

void pskv_checkpoint_service_take_roster(pskv_checkpoint_service *service, pskv_roster roster,
                                         pskv_slice standings)
{
    const pskv_attendance *attendance = &service->partition->attendance;
    if (roster.number <= attendance->roster.number)
        return;
    pskv_sender asker = service->passed.sender;
    uint32_t asked = service->passed.checkpoint_op.rank;
    if (asker.incarnation > 0 && asker.incarnation == incarnation_in(standings, asker.rank) &&
        attendance->workers[asked].standing.incarnation != incarnation_in(standings, asked)) {
        say_that_worker_died(service->partition, service->passed);
        service->passed = (pskv_data){0};
    }
    if (incarnation_in(standings, service->sender.rank) == service->sender.incarnation)
        return;
    give_up_work(service);
    pskv_saving_end(&service->saving, false);
}

bool pskv_checkpoint_service_is_short(const pskv_checkpoint_service *service)
{
    return service->saving.view && !service->saving.is_spent &&
           pskv_budget_pins_too_much(&service->partition->config->budget);
}

pskv_op_work *pskv_checkpoint_service_lend(pskv_checkpoint_service *service)
{
    return service->lent ? NULL : (service->lent = service->work);
}

pskv_slice pskv_checkpoint_service_go_on(pskv_checkpoint_service *service)
{
    pskv_op_work *work = service->lent;
    pskv_slice loads = work->loads;
    service->lent = NULL;
    if (work != service->work) {
        free_work(work);
        return (pskv_slice){0};
    }
    work->loads = (pskv_slice){0};
    pskv_error outcome = {0};
    if (loads.size > 0 && has_room_to_load(service->partition, &outcome))
        pskv_load_all(service->partition, loads, &work->answer.result.size, &outcome);
    else
        pskv_slice_drop(&loads);
    if (outcome.status != PSKV_OK)
        work->answer.outcome = outcome;
    advance_work(service, outcome.status != PSKV_OK);
    return loads;
}

void pskv_checkpoint_service_clear(pskv_checkpoint_service *service)
{
    give_up_work(service);
    if (service->lent)
        free_work(service->lent);
    pskv_saving_end(&service->saving, false);
    pskv_message_free(service->answer);
}
