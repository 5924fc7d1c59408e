/* Combining the pushes to a chunk, and applying them. A sync round waits for every worker that
 * does not sit out, and is summed in rank order; a push to any other key is a round by itself. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "server/partition/state.h"

/* A receipt waits for the answer that would make it needless. That keeps workers that are nearly
 * in step together, and lets their bytes be summed where they arrived. It waits longer while the
 * partition has other work, as the missing push is then likely to be behind that. */
#define IDLE_LINGER_US (4 * PSKV_MS)
#define BUSY_LINGER_US (24 * PSKV_MS)
/* Summing fewer pushes than this ahead of their round's end costs more than it frees. */
#define FOLD_AT_PUSHES 4
#define MAX_SPARE_SEATS 16384

pskv_round *pskv_round_open(pskv_partition *partition, pskv_stored_key *key, uint32_t number)
{
    size_t num_workers = partition->config.num_workers;
    pskv_round *round = TAILQ_FIRST(&partition->spare);
    if (round) {
        TAILQ_REMOVE(&partition->spare, round, link);
        partition->num_spare--;
    } else {
        round = pskv_memory_new(1, sizeof *round +
                                       num_workers * (sizeof(pskv_seat) + sizeof(pskv_term)));
        round->terms = (pskv_term *)(round->seats + num_workers);
    }
    round->key = key;
    round->chunk_number = number;
    round->chunk = pskv_partition_chunk(partition, key, number);
    round->chunk->open = round;
    round->next_rank = 0;
    round->since_us = partition->now_us;
    TAILQ_INSERT_TAIL(&partition->open, round, link);
    return round;
}

static void retire(pskv_partition *partition, pskv_round *round)
{
    round->chunk->open = NULL;
    TAILQ_REMOVE(&partition->open, round, link);
    if (round->lingering)
        TAILQ_REMOVE(&partition->lingering, round, linger_link);
    round->lingering = false;
    if (partition->num_spare * partition->config.num_workers >= MAX_SPARE_SEATS) {
        free(round);
        return;
    }
    TAILQ_INSERT_HEAD(&partition->spare, round, link);
    partition->num_spare++;
}

void pskv_round_linger(pskv_partition *partition, pskv_round *round)
{
    if (round->lingering)
        return;
    round->lingering = true;
    round->lingering_since_us = partition->now_us;
    TAILQ_INSERT_TAIL(&partition->lingering, round, linger_link);
}

uint64_t pskv_round_receipts_due_us(const pskv_partition *partition, uint64_t since_us)
{
    uint64_t idle_since_us = PSKV_MAX(since_us, partition->active_us);
    return PSKV_MIN(idle_since_us + IDLE_LINGER_US, since_us + BUSY_LINGER_US);
}

/* Starts a task on the held pushes of the ranks that the round now covers. */
static void start_task(pskv_partition *partition, pskv_round *round, pskv_task task)
{
    const pskv_key_spec *spec = &round->key->spec;
    size_t num_terms = 0, bytes = 0;
    bool lent = false;
    for (uint32_t rank = round->first_rank; rank < round->end_rank; rank++) {
        pskv_seat *seat = &round->seats[rank];
        if (seat->state != PSKV_SEAT_HELD)
            continue;
        seat->state = PSKV_SEAT_SUMMING;
        round->terms[num_terms++] =
            (pskv_term){.data = seat->bytes.data, .weight = seat->weight, .size = seat->bytes.size};
        bytes += seat->bytes.size;
        lent |= seat->bytes.owner->lent;
    }
    round->num_held -= (uint32_t)num_terms;
    round->num_ordered = 0;
    round->task = task;
    round->task.bytes = bytes;
    round->task.sum = (pskv_sum){
        .kernels = partition->config.kernels,
        .dtype = spec->dtype,
        .coding = spec->coding,
        .count = spec->table ? spec->count : pskv_key_chunk_elements(spec, round->chunk_number),
        .weighted = spec->reduce == PSKV_MEAN,
        .partial = round->partial ? round->partial->data : NULL,
        .lent = lent,
        .terms = round->terms,
        .num_terms = num_terms,
    };
    round->busy = true;
    STAILQ_INSERT_TAIL(&partition->tasks, &round->task, link);
}

static void start_fold(pskv_partition *partition, pskv_round *round, uint32_t end_rank)
{
    const pskv_key_spec *spec = &round->key->spec;
    pskv_buffer *partial = round->partial;
    if (!partial)
        partial = pskv_buffer_new(pskv_key_chunk_elements(spec, round->chunk_number) *
                                  pskv_dtype_size(pskv_dtype_wide(spec->dtype)));
    if (!partial) {
        pskv_partition_out_of_memory(partition, round->key);
        return;
    }
    round->first_rank = 0;
    round->end_rank = end_rank;
    start_task(partition, round, (pskv_task){.kind = PSKV_TASK_FOLD, .output = partial->data});
    round->partial = partial;
}

/* Sums ahead where that frees memory: in rank order if it can, and past the budget regardless. */
static void fold_early(pskv_partition *partition, pskv_round *round)
{
    if (round->key->spec.table)
        return;
    bool over_budget = partition->choices.over_budget;
    uint32_t enough = round->partial ? 1 : 2;
    if (round->num_ordered >= (over_budget ? enough : FOLD_AT_PUSHES)) {
        start_fold(partition, round, round->next_rank);
    } else if (over_budget && round->num_held >= enough) {
        if (partition->counters.unordered_sums++ == 0)
            pskv_log_write(&partition->config.log, PSKV_LOG_WARNING,
                           "pushes that wait for a slower worker take over %s, so they are now "
                           "summed as they come, and this run is no longer reproducible to the "
                           "bit: raise PSKV_HOLD_BYTES, or add servers",
                           pskv_phrase_bytes(partition->config.hold_bytes).text);
        start_fold(partition, round, partition->config.num_workers);
    }
}

/* Ends the round for the ranks that it covers: only their answers are left. */
static void complete(pskv_partition *partition, pskv_round *round, uint32_t skipped_for)
{
    pskv_chunk *chunk = round->chunk;
    for (uint32_t rank = round->first_rank; rank < round->end_rank; rank++) {
        pskv_seat *seat = &round->seats[rank];
        if (!pskv_seat_has_pushed(seat))
            continue;
        round->num_held -= seat->state == PSKV_SEAT_HELD;
        pskv_seat_drop_bytes(partition, seat);
        pskv_slice_drop(&seat->optimizer);
        seat->state = PSKV_SEAT_READING;
        round->num_pushes--;
        round->num_readers++;
    }
    partition->counters.skipped += skipped_for && round->chunk_number == 0;
    pskv_buffer_unref(round->partial);
    round->partial = NULL;
    round->num_ordered = 0;
    if (round->key->spec.mode == PSKV_MODE_SYNC) {
        round->next_rank = 0;
        chunk->rounds++;
        chunk->skipped_for = skipped_for;
        return;
    }
    if (!chunk->applied)
        chunk->applied = pskv_memory_new(partition->config.num_workers, sizeof *chunk->applied);
    chunk->applied[round->first_rank]++;
}

void pskv_chunk_count_update(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                             uint32_t number, const pskv_optimizer *optimizer)
{
    partition->counters.updates += number == 0;
    pskv_survey_update(partition, key, number, ++chunk->version, optimizer);
}

const pskv_optimizer *pskv_chunk_optimizer(const pskv_chunk *chunk)
{
    static const pskv_optimizer no_rule = {.size = sizeof no_rule, .rescale = 1};
    return chunk->optimizer.data ? (const pskv_optimizer *)chunk->optimizer.data : &no_rule;
}

/* What the contributors of a round have to say together. Ranks are 1 + the lowest, or 0. */
typedef struct tally {
    const pskv_optimizer *optimizer;
    uint32_t leader, nonfinite, unvetted;
    double weight;
} tally;

static void compare_optimizers(pskv_partition *partition, const pskv_round *round,
                               const tally *so_far, uint32_t rank, const pskv_optimizer *optimizer)
{
    /* Only a key's first chunk speaks, so that one server warns and not all. */
    if (round->chunk_number > 0 || partition->warned_of_optimizers ||
        optimizer == so_far->optimizer || pskv_optimizer_equal(optimizer, so_far->optimizer))
        return;
    partition->warned_of_optimizers = true;
    pskv_log_write(&partition->config.log, PSKV_LOG_WARNING,
                   "key %s: worker %u pushed with %s, but worker %u with %s; the lowest rank's "
                   "hyperparameters apply. Run schedules on the key's version, not on a worker's "
                   "own count of steps",
                   pskv_quote(round->key->spec.name).text, so_far->leader - 1,
                   pskv_optimizer_describe(so_far->optimizer).text, rank,
                   pskv_optimizer_describe(optimizer).text);
}

static tally take_tally(pskv_partition *partition, const pskv_round *round)
{
    tally result = {.optimizer = pskv_chunk_optimizer(round->chunk)};
    for (uint32_t rank = round->first_rank; rank < round->end_rank; rank++) {
        const pskv_seat *seat = &round->seats[rank];
        if (!pskv_seat_has_pushed(seat))
            continue;
        const pskv_optimizer *optimizer = (const pskv_optimizer *)seat->optimizer.data;
        if (optimizer && result.leader) {
            compare_optimizers(partition, round, &result, rank, optimizer);
        } else if (optimizer) {
            result.leader = rank + 1;
            result.optimizer = optimizer;
        }
        if (!result.nonfinite && (seat->flags & PSKV_PIECE_NONFINITE))
            result.nonfinite = rank + 1;
        if (!result.unvetted && !(seat->flags & PSKV_PIECE_CHECKED))
            result.unvetted = rank + 1;
        result.weight += seat->weight;
    }
    return result;
}

static void apply(pskv_partition *partition, pskv_round *round, uint32_t first, uint32_t end)
{
    pskv_chunk *chunk = round->chunk;
    round->first_rank = first;
    round->end_rank = end;
    chunk->was_full = false;
    chunk->skipped_for = 0;
    tally all = take_tally(partition, round);
    if (all.leader) {
        pskv_slice_drop(&chunk->optimizer);
        chunk->optimizer = pskv_slice_ref(round->seats[all.leader - 1].optimizer);
    }
    if (all.nonfinite || all.weight == 0 || round->key->spec.count == 0) {
        if (!all.nonfinite && all.weight > 0)
            pskv_chunk_count_update(partition, round->key, chunk, round->chunk_number,
                                    all.optimizer);
        complete(partition, round, all.nonfinite);
        return;
    }
    pskv_task task = {
        .kind = PSKV_TASK_UPDATE,
        .optimizer = all.optimizer,
        .vet = all.unvetted && pskv_rule_is_optimizer(all.optimizer->rule),
        .total_weight = all.weight,
    };
    if (chunk->table) {
        start_task(partition, round, task);
        pskv_table_prepare_update(partition, round);
        return;
    }
    if (pskv_buffer_is_shared(chunk->value)) {
        round->output = pskv_buffer_new(chunk->value->size);
        if (!round->output) {
            pskv_partition_out_of_memory(partition, round->key);
            return;
        }
    }
    round->state_bytes = chunk->state.bytes;
    task.state = &chunk->state;
    task.value = chunk->value->data;
    task.output = (round->output ? round->output : chunk->value)->data;
    start_task(partition, round, task);
    pskv_echo_offer(round);
}

/* Returns whether it applied the round. */
static bool advance_sync(pskv_partition *partition, pskv_round *round)
{
    uint32_t num_workers = partition->config.num_workers;
    for (; round->next_rank < num_workers; round->next_rank++) {
        const pskv_seat *seat = &round->seats[round->next_rank];
        if (!pskv_seat_has_pushed(seat) &&
            !pskv_roster_is_absent(partition, round->key, round->next_rank,
                                   round->chunk->generation)) {
            fold_early(partition, round);
            return false;
        }
        round->num_ordered += seat->state == PSKV_SEAT_HELD;
    }
    apply(partition, round, 0, num_workers);
    return true;
}

/* Workers take turns, so that none starves while tasks queue. */
static void apply_next_push(pskv_partition *partition, pskv_round *round)
{
    uint32_t rank = round->next_rank % partition->config.num_workers;
    while (!pskv_seat_has_pushed(&round->seats[rank]))
        rank = (rank + 1) % partition->config.num_workers;
    round->next_rank = rank + 1;
    apply(partition, round, rank, rank + 1);
}

void pskv_round_advance(pskv_partition *partition, pskv_round *round)
{
    while (!round->busy && !round->chunk->paused && partition->failure.status == PSKV_OK) {
        pskv_seat_answer_readers(partition, round);
        if (round->num_pushes == 0 || round->busy)
            break;
        if (round->key->spec.mode != PSKV_MODE_SYNC)
            apply_next_push(partition, round);
        else if (!advance_sync(partition, round))
            break;
    }
    if (round->num_pushes + round->num_readers == 0 && !round->busy)
        retire(partition, round);
    else if (round->num_prompt > 0)
        pskv_seat_send_receipts(partition, round, true);
}

static void finish_fold(pskv_partition *partition, pskv_round *round)
{
    for (uint32_t rank = 0; rank < round->end_rank; rank++) {
        pskv_seat *seat = &round->seats[rank];
        if (seat->state == PSKV_SEAT_SUMMING) {
            seat->state = PSKV_SEAT_SUMMED;
            pskv_seat_drop_bytes(partition, seat);
        }
    }
}

static void finish_update(pskv_partition *partition, pskv_round *round)
{
    pskv_chunk *chunk = round->chunk;
    pskv_buffer *spent = round->output;
    round->output = NULL;
    if (chunk->table)
        chunk->was_full = pskv_table_settle(partition, round->key, chunk->table);
    else
        partition->counters.stored_bytes += chunk->state.bytes - round->state_bytes;
    if (round->task.result == PSKV_TASK_NO_MEMORY) {
        pskv_partition_out_of_memory(partition, round->key);
    } else if (round->task.result == PSKV_TASK_NONFINITE) {
        complete(partition, round, take_tally(partition, round).unvetted);
    } else {
        if (spent) {
            pskv_buffer *old = chunk->value;
            chunk->value = spent;
            spent = old;
        }
        pskv_chunk_count_update(partition, round->key, chunk, round->chunk_number,
                                round->task.optimizer);
        pskv_echo_keep(round);
        complete(partition, round, 0);
        if (round->task.result == PSKV_TASK_OVERFLOWED)
            chunk->skipped_for = 1 + PSKV_NO_CULPRIT;
    }
    pskv_buffer_unref(spent);
}

void pskv_round_finish_task(pskv_partition *partition, pskv_round *round)
{
    round->busy = false;
    if (round->task.kind == PSKV_TASK_FOLD)
        finish_fold(partition, round);
    else if (round->task.optimizer)
        finish_update(partition, round);
    else
        pskv_table_finish_read(partition, round);
    if (round->visits)
        pskv_visit_resume_all(partition, &round->visits);
    pskv_round_advance(partition, round);
}

void pskv_round_clear_all(pskv_partition *partition)
{
    TAILQ_CONCAT(&partition->open, &partition->spare, link);
    for (pskv_round *round = TAILQ_FIRST(&partition->open), *next; round; round = next) {
        next = TAILQ_NEXT(round, link);
        for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
            pskv_slice_drop(&round->seats[rank].bytes);
            pskv_slice_drop(&round->seats[rank].optimizer);
            pskv_buffer_unref(round->seats[rank].echo);
        }
        pskv_buffer_unref(round->partial);
        pskv_buffer_unref(round->output);
        pskv_slice_drop(&round->task.ids);
        pskv_visit_drop_all(&round->visits);
        free(round);
    }
}
