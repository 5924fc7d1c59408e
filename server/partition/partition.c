#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "server/partition/state.h"

pskv_partition *pskv_partition_new(const pskv_partition_config *config)
{
    pskv_partition *partition = pskv_memory_new(1, sizeof *partition);
    partition->config = *config;
    TAILQ_INIT(&partition->open);
    TAILQ_INIT(&partition->lingering);
    TAILQ_INIT(&partition->spare);
    STAILQ_INIT(&partition->tasks);
    STAILQ_INIT(&partition->keys_with_news);
    STAILQ_INIT(&partition->outbox);
    partition->workers = pskv_memory_new(config->num_workers, sizeof *partition->workers);
    partition->unflushed = pskv_memory_new(config->num_workers, sizeof *partition->unflushed);
    partition->is_unflushed = pskv_memory_new(config->num_workers, sizeof(bool));
    for (uint32_t rank = 0; rank < config->num_workers; rank++) {
        partition->workers[rank].standing.incarnation = 1;
        partition->workers[rank].answers = (pskv_message_builder){
            .type = PSKV_ANSWERS,
            .ends = {config->job_id, rank, .incarnation = 1, .partition = config->index},
            .peer = rank,
            .outbox = &partition->outbox,
        };
    }
    pskv_convoy_init(partition);
    partition->visit_answers =
        (pskv_message_builder){.type = PSKV_ANSWERS, .outbox = &partition->outbox};
    return partition;
}

void pskv_partition_free(pskv_partition *partition)
{
    if (!partition)
        return;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        pskv_builder_flush(&partition->workers[rank].answers);
        pskv_builder_clear(&partition->workers[rank].answers);
    }
    pskv_builder_flush(&partition->visit_answers);
    pskv_builder_clear(&partition->visit_answers);
    pskv_messages_clear(&partition->outbox);
    pskv_convoy_clear(partition);
    pskv_checkpoint_op_clear(partition);
    pskv_visit_drop_all(&partition->visits);
    pskv_round_clear_all(partition);
    pskv_partition_clear_keys(partition);
    free(partition->choices.list);
    free(partition->workers);
    free(partition->unflushed);
    free(partition->is_unflushed);
    free(partition);
}

void pskv_partition_begin(pskv_partition *partition, uint64_t now_us)
{
    partition->now_us = partition->active_us = now_us;
    if (partition->stance != PSKV_FOLLOWING)
        partition->choices.over_budget =
            partition->counters.held_bytes > partition->config.hold_bytes;
}

void pskv_partition_add_choice(pskv_partition *partition, pskv_choice choice)
{
    pskv_choices *choices = &partition->choices;
    choices->list =
        pskv_memory_grow(choices->list, &choices->capacity, choices->count + 1, sizeof choice);
    choices->list[choices->count++] = choice;
}

uint64_t pskv_partition_choose(pskv_partition *partition, uint32_t key, uint32_t chunk,
                               uint64_t own)
{
    pskv_choices *choices = &partition->choices;
    if (partition->stance == PSKV_LEADING)
        pskv_partition_add_choice(partition, (pskv_choice){key, chunk, own, false});
    if (partition->stance != PSKV_FOLLOWING)
        return own;
    for (size_t i = choices->first_untaken; i < choices->count; i++) {
        pskv_choice *choice = &choices->list[i];
        if (!choice->taken && choice->key == key && choice->chunk == chunk) {
            choice->taken = true;
            choices->first_untaken += i == choices->first_untaken;
            return choice->value;
        }
    }
    return own; /* for a chunk that is yet to be copied */
}

void pskv_partition_answer(pskv_partition *partition, uint32_t rank, pskv_piece answer,
                           pskv_slice bytes)
{
    if (!partition->is_unflushed[rank]) {
        partition->is_unflushed[rank] = true;
        partition->unflushed[partition->num_unflushed++] = rank;
    }
    pskv_builder_add(&partition->workers[rank].answers, answer, bytes, NULL, NULL);
}

void pskv_partition_acknowledge(pskv_partition *partition, const pskv_request *request,
                                uint16_t flags)
{
    const pskv_piece *piece = &request->piece;
    pskv_piece answer = {
        .key = piece->key, .chunk = piece->chunk, .serial = piece->serial, .flags = flags};
    if (partition->failure.status == PSKV_OK)
        pskv_partition_answer(partition, request->rank, answer, (pskv_slice){0});
}

void pskv_partition_out_of_memory(pskv_partition *partition, const pskv_stored_key *key)
{
    if (partition->failure.status == PSKV_OK)
        pskv_fail(&partition->failure, PSKV_ERR_MEMORY,
                  "ran out of memory for key %s, with %s stored: add servers",
                  pskv_quote(key->spec.name).text,
                  pskv_phrase_bytes(partition->counters.stored_bytes).text);
}

/* Answers an init or a refusal itself; other requests are answered from their seat. */
static void take_request(pskv_partition *partition, const pskv_data *data,
                         const pskv_request *request)
{
    const pskv_piece *piece = &request->piece;
    uint16_t flags = PSKV_PIECE_REFUSED;
    if (partition->filling_in &&
        pskv_partition_lacks(
            partition, pskv_partition_chunk(partition, pskv_partition_key(partition, piece->key),
                                            piece->chunk)))
        return;
    if (piece->flags & PSKV_PIECE_INIT) {
        if (piece->detail < data->num_specs)
            flags = pskv_partition_init_chunk(partition, &data->specs[piece->detail], request);
    } else if (piece->detail <= data->num_optimizers && pskv_seat_take(partition, request)) {
        return;
    }
    pskv_partition_acknowledge(partition, request, flags);
}

/* With many small requests, the time goes in waiting for their keys to come from memory. */
#define LOOK_AHEAD 4

void pskv_partition_look_ahead(const pskv_partition *partition, const pskv_data *data, size_t index)
{
    if (index + LOOK_AHEAD < data->num_pieces)
        pskv_partition_prefetch(partition, pskv_data_piece(data, index + LOOK_AHEAD).key,
                                pskv_data_piece(data, index + LOOK_AHEAD / 2).key);
}

void pskv_partition_take_requests(pskv_partition *partition, const pskv_data *data,
                                  pskv_cursor cursor)
{
    while (cursor.index < data->num_pieces) {
        pskv_partition_look_ahead(partition, data, cursor.index);
        pskv_request request = pskv_request_next(data, &cursor);
        take_request(partition, data, &request);
    }
}

/* The worker's requests on which nothing can happen until another worker acts. */
static uint64_t count_parked(const pskv_partition *partition, uint32_t rank)
{
    uint64_t parked = 0;
    const pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link)
        parked +=
            !round->busy && !round->chunk->paused && round->seats[rank].state != PSKV_SEAT_EMPTY;
    return parked;
}

static void reply(pskv_partition *partition, const pskv_data *to, pskv_data_type type)
{
    uint32_t rank = to->ends.rank;
    pskv_data data = {.type = type, .ends = to->ends, .number = to->number};
    if (type == PSKV_PONG)
        data.parked = count_parked(partition, rank);
    pskv_builder_flush(&partition->workers[rank].answers);
    pskv_message *message = pskv_data_encode(&data, rank, 0);
    STAILQ_INSERT_TAIL(&partition->outbox, message, link);
}

static bool admit(const pskv_partition *partition, const pskv_ends *ends)
{
    const pskv_partition_config *config = &partition->config;
    if (ends->job_id != config->job_id || ends->partition != config->index ||
        ends->rank >= config->num_workers + PSKV_MAX_OBSERVERS || ends->incarnation == 0)
        return false;
    return ends->rank >= config->num_workers ||
           ends->incarnation == partition->workers[ends->rank].standing.incarnation;
}

static bool dispatch(pskv_partition *partition, pskv_slice header, const pskv_data *data)
{
    if (data->ends.rank >= partition->config.num_workers) {
        pskv_visit_take(partition, data);
        return data->type == PSKV_REQUESTS || data->type == PSKV_PING;
    }
    if (pskv_convoy_hold(partition, header, data))
        return true;
    pskv_convoy_disband(partition);
    switch (data->type) {
    case PSKV_REQUESTS:
        pskv_partition_take_requests(partition, data, (pskv_cursor){0});
        return true;
    case PSKV_SIT_OUT:
    case PSKV_SIT_OUT_KEYS:
        pskv_roster_sit_out(partition, data);
        reply(partition, data, PSKV_SAT_OUT);
        return true;
    case PSKV_PING:
        reply(partition, data, PSKV_PONG);
        return true;
    case PSKV_CHECKPOINT_OP:
    case PSKV_CHECKPOINT_DONE:
        if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op))
            pskv_checkpoint_op_pass_on(partition, data);
        else if (data->type == PSKV_CHECKPOINT_OP)
            pskv_checkpoint_op_take(partition, data);
        else
            return false;
        return true;
    default:
        return false;
    }
}

bool pskv_partition_receive(pskv_partition *partition, const pskv_message *message, uint64_t now_us)
{
    pskv_data data;
    if (!pskv_data_decode(message, &data))
        return false;
    pskv_partition_begin(partition, now_us);
    bool understood = admit(partition, &data.ends) && dispatch(partition, message->header, &data);
    pskv_data_clear(&data);
    return understood;
}

pskv_task *pskv_partition_next_task(pskv_partition *partition)
{
    const pskv_task *first = STAILQ_FIRST(&partition->tasks);
    if (!first || first == &partition->checkpoint_ops.task)
        return pskv_tasks_pop(&partition->tasks);
    /* Any other task may change what an image points to. */
    if (partition->checkpoint_ops.writing)
        return NULL;
    pskv_checkpoint_op_drop_image(partition);
    return pskv_tasks_pop(&partition->tasks);
}

void pskv_partition_finish(pskv_partition *partition, pskv_task *task, uint64_t now_us)
{
    pskv_partition_begin(partition, now_us);
    if (task == &partition->checkpoint_ops.task)
        pskv_checkpoint_op_finish_writing(partition);
    else
        pskv_round_finish_task(partition, (pskv_round *)task);
    pskv_checkpoint_op_resume(partition);
}

static uint64_t receipts_due_us(const pskv_partition *partition)
{
    const pskv_round *first = TAILQ_FIRST(&partition->lingering);
    return first ? pskv_round_receipts_due_us(partition, first->lingering_since_us) : PSKV_NEVER;
}

bool pskv_partition_tick(pskv_partition *partition, uint64_t now_us)
{
    partition->now_us = now_us;
    bool went_on = pskv_convoy_tick(partition);
    while (receipts_due_us(partition) <= now_us) {
        pskv_round *round = TAILQ_FIRST(&partition->lingering);
        TAILQ_REMOVE(&partition->lingering, round, linger_link);
        round->lingering = false;
        if (!pskv_seat_send_receipts(partition, round, false))
            pskv_round_linger(partition, round);
    }
    return went_on;
}

uint64_t pskv_partition_deadline(const pskv_partition *partition)
{
    return PSKV_MIN(receipts_due_us(partition), pskv_convoy_deadline(partition));
}

void pskv_partition_flush(pskv_partition *partition, pskv_messages *messages)
{
    for (uint32_t i = 0; i < partition->num_unflushed; i++) {
        uint32_t rank = partition->unflushed[i];
        partition->is_unflushed[rank] = false;
        pskv_builder_flush(&partition->workers[rank].answers);
    }
    partition->num_unflushed = 0;
    pskv_builder_flush(&partition->visit_answers);
    STAILQ_CONCAT(messages, &partition->outbox);
}

const pskv_error *pskv_partition_failure(const pskv_partition *partition)
{
    return partition->failure.status == PSKV_OK ? NULL : &partition->failure;
}
