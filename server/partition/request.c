/* One worker's request on a chunk: telling it from a repeat, its receipt, and its answer. */
#include <math.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/model/role.h"
#include "server/partition/state.h"

bool pskv_seat_is_sound_push(const pskv_key_spec *spec, const pskv_request *request)
{
    const pskv_piece *piece = &request->piece;
    const pskv_optimizer *optimizer = (const pskv_optimizer *)request->optimizer.data;
    if (optimizer && pskv_key_check_rule(spec, optimizer, NULL) != PSKV_OK)
        return false;
    if (spec->mode != PSKV_MODE_SYNC && (!optimizer || optimizer->rule == PSKV_RULE_NONE))
        return false;
    if (!isfinite(piece->weight) || piece->weight < 0 || (piece->flags & PSKV_PIECE_AGAIN))
        return false;
    bool empty = (piece->flags & PSKV_PIECE_NONFINITE) || piece->weight == 0;
    if (spec->table && !empty)
        return piece->bytes % pskv_key_record_bytes(spec) == 0;
    return !(piece->flags & PSKV_PIECE_MORE) &&
           piece->bytes == (empty ? 0 : pskv_key_push_bytes(spec, piece->chunk));
}

/* A pull of a table carries ids, and is never also a push. */
static bool is_sound_pull(const pskv_key_spec *spec, const pskv_piece *piece)
{
    return !spec->table ||
           (!(piece->flags & PSKV_PIECE_PUSH) && piece->bytes % sizeof(uint64_t) == 0 &&
            piece->bytes / sizeof(uint64_t) <= spec->chunk_elements);
}

static void set_receipted(pskv_round *round, pskv_seat *seat, bool receipted)
{
    if (seat->receipted != receipted && (seat->flags & PSKV_PIECE_PROMPT))
        round->num_prompt = receipted ? round->num_prompt - 1 : round->num_prompt + 1;
    seat->receipted = receipted;
}

static void vacate_reader(pskv_partition *partition, pskv_round *round, pskv_seat *seat)
{
    set_receipted(round, seat, true);
    if (seat->bytes.owner)
        pskv_seat_drop_bytes(partition, seat);
    pskv_buffer_unref(seat->echo);
    seat->echo = NULL;
    seat->state = PSKV_SEAT_EMPTY;
    round->num_readers--;
}

/* A barrier has passed, so every request of the earlier generation has had its answer. */
static bool begin_generation(pskv_partition *partition, pskv_chunk *chunk, uint32_t generation)
{
    uint32_t num_workers = partition->config.num_workers;
    if (chunk->open && chunk->open->num_pushes > 0)
        return false;
    for (uint32_t rank = 0; chunk->open && rank < num_workers; rank++)
        if (chunk->open->seats[rank].state == PSKV_SEAT_READING)
            vacate_reader(partition, chunk->open, &chunk->open->seats[rank]);
    chunk->generation = generation;
    chunk->rounds = 0;
    if (chunk->applied)
        memset(chunk->applied, 0, num_workers * sizeof *chunk->applied);
    return true;
}

static void sit_down(pskv_partition *partition, pskv_round *round, const pskv_request *request,
                     bool new_push)
{
    const pskv_piece *piece = &request->piece;
    pskv_seat *seat = &round->seats[request->rank];
    *seat = (pskv_seat){
        .state = PSKV_SEAT_READING,
        .receipted = true,
        .flags = piece->flags,
        .repeat = (piece->flags & PSKV_PIECE_PUSH) && !new_push,
        .serial = piece->serial,
        .arrived_us = partition->now_us,
        .pushes = piece->round + ((piece->flags & PSKV_PIECE_PUSH) != 0),
    };
    set_receipted(round, seat, false);
    pskv_table_chunk *table = round->chunk->table;
    if (new_push && table)
        seat->bytes = pskv_table_whole_push(partition, round->key, table, request);
    else if (new_push || (table && (piece->flags & PSKV_PIECE_PULL)))
        seat->bytes = pskv_slice_ref(request->bytes);
    partition->counters.held_bytes += seat->bytes.size;
    if (!new_push) {
        round->num_readers++;
        return;
    }
    round->num_pushes++;
    round->unblocked_us = partition->now_us;
    partition->counters.pushed_bytes += seat->bytes.size;
    seat->state = PSKV_SEAT_SUMMED;
    seat->weight = piece->weight;
    seat->optimizer = pskv_slice_ref(request->optimizer);
    if (seat->bytes.size > 0) {
        seat->state = PSKV_SEAT_HELD;
        round->num_held++;
    }
}

/* Whether the seat holds this request already, or a later one. */
static bool is_seated(pskv_partition *partition, pskv_round *round, const pskv_request *request)
{
    pskv_seat *seat = &round->seats[request->rank];
    int32_t newer_by = (int32_t)(request->piece.serial - seat->serial);
    if (seat->state == PSKV_SEAT_EMPTY || newer_by > 0)
        return false;
    partition->counters.repeats += (request->piece.flags & PSKV_PIECE_PUSH) != 0;
    if (newer_by == 0) { /* its receipt may have been lost */
        set_receipted(round, seat, false);
        pskv_round_linger(partition, round);
    }
    return true;
}

static bool take_in_generation(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                               const pskv_request *request)
{
    const pskv_piece *piece = &request->piece;
    if (chunk->open && is_seated(partition, chunk->open, request))
        return true;
    pskv_seat *seat = chunk->open ? &chunk->open->seats[request->rank] : NULL;
    uint64_t applied = pskv_chunk_applied(key, chunk, request->rank);
    bool push = piece->flags & PSKV_PIECE_PUSH;
    bool repeat = piece->round < applied;
    if ((seat && pskv_seat_has_pushed(seat)) ||
        ((piece->flags & PSKV_PIECE_PULL) && !is_sound_pull(&key->spec, piece)))
        return false;
    if (push && !repeat &&
        (piece->round > applied || !pskv_seat_is_sound_push(&key->spec, request) ||
         pskv_roster_is_absent(partition, key, request->rank, piece->generation)))
        return false;
    partition->counters.repeats += push && repeat;

    if (push && (piece->flags & PSKV_PIECE_MORE)) {
        if (!repeat)
            pskv_table_stage(partition, key, chunk->table, request);
        pskv_partition_acknowledge(partition, request, 0);
        return true;
    }
    if (seat && seat->state == PSKV_SEAT_READING)
        vacate_reader(partition, chunk->open, seat);
    pskv_round *round = chunk->open ? chunk->open : pskv_round_open(partition, key, piece->chunk);
    sit_down(partition, round, request, push && !repeat);
    pskv_round_linger(partition, round);
    pskv_round_advance(partition, round);
    return true;
}

bool pskv_seat_take(pskv_partition *partition, const pskv_request *request)
{
    const pskv_piece *piece = &request->piece;
    pskv_stored_key *key = pskv_partition_key(partition, piece->key);
    pskv_chunk *chunk = pskv_partition_chunk(partition, key, piece->chunk);
    if (!chunk || (!chunk->value && !chunk->table))
        return false;
    if (piece->generation < PSKV_MAX(chunk->generation, partition->first_generation))
        return true;
    if (piece->generation > chunk->generation &&
        !begin_generation(partition, chunk, piece->generation))
        return false;
    return take_in_generation(partition, key, chunk, request);
}

void pskv_seat_drop_bytes(pskv_partition *partition, pskv_seat *seat)
{
    partition->counters.held_bytes -= seat->bytes.size;
    pskv_slice_drop(&seat->bytes);
}

static pskv_piece answer_for(const pskv_round *round, const pskv_seat *seat, uint16_t flags)
{
    return (pskv_piece){.key = round->key->spec.id,
                        .chunk = round->chunk_number,
                        .serial = seat->serial,
                        .flags = flags};
}

/* The answer to a dead worker must not reach its successor. */
static bool is_heard(const pskv_partition *partition, const pskv_round *round, uint32_t rank)
{
    return round->chunk->generation >= partition->workers[rank].standing.first_generation;
}

/* The most pushes that a worker may have made and still read. */
static uint64_t furthest_reader(const pskv_partition *partition, const pskv_round *round)
{
    const pskv_stored_key *key = round->key;
    uint64_t furthest = UINT64_MAX;
    if (key->spec.mode != PSKV_MODE_STALE)
        return furthest;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        if (!pskv_roster_is_absent(partition, key, rank, round->chunk->generation))
            furthest = PSKV_MIN(furthest,
                                pskv_chunk_applied(key, round->chunk, rank) + key->spec.staleness);
    return furthest;
}

void pskv_seat_answer(pskv_partition *partition, pskv_round *round, uint32_t rank, pskv_slice bytes,
                      uint16_t flags)
{
    const pskv_chunk *chunk = round->chunk;
    pskv_seat *seat = &round->seats[rank];
    pskv_piece answer = answer_for(round, seat, flags);
    answer.version = chunk->version;
    if (pskv_rule_is_optimizer(round->key->news.rule))
        answer.flags |= PSKV_PIECE_OPTIMIZED;
    if (round->unblocked_us > seat->arrived_us && round->key->spec.mode != PSKV_MODE_ASYNC)
        answer.held_up_us = round->unblocked_us - seat->arrived_us;
    if ((seat->flags & PSKV_PIECE_PUSH) && chunk->skipped_for) {
        answer.flags |= PSKV_PIECE_NONFINITE;
        answer.detail = (uint16_t)(chunk->skipped_for - 1);
    }
    if ((seat->flags & PSKV_PIECE_PUSH) && chunk->was_full)
        answer.flags |= PSKV_PIECE_FULL;
    if (!seat->repeat)
        partition->counters.pulled_bytes += bytes.size;
    if (bytes.owner && bytes.owner->lent) {
        answer.flags |= PSKV_PIECE_PLACED;
        bytes = (pskv_slice){0};
    }
    if (is_heard(partition, round, rank))
        pskv_partition_answer(partition, rank, answer, bytes);
    vacate_reader(partition, round, seat);
    round->since_us = partition->now_us;
}

/* Reading rows takes the chunk's turn, so a stream of pulls must not starve an older push. */
static bool pushes_come_first(const pskv_partition *partition, const pskv_round *round,
                              const pskv_seat *reader)
{
    if (round->key->spec.mode == PSKV_MODE_SYNC || round->num_pushes == 0)
        return false;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        if (pskv_seat_has_pushed(&round->seats[rank]) &&
            round->seats[rank].arrived_us < reader->arrived_us)
            return true;
    return false;
}

void pskv_seat_answer_readers(pskv_partition *partition, pskv_round *round)
{
    if (round->num_readers == 0)
        return;
    uint64_t furthest = furthest_reader(partition, round);
    uint32_t reads_rows = PSKV_NO_RANK;
    pskv_dtype pulled = pskv_coding_pull_dtype(round->key->spec.coding, round->key->spec.dtype);
    pskv_buffer *narrowed = NULL;
    for (uint32_t rank = 0; rank < partition->config.num_workers && round->num_readers; rank++) {
        const pskv_seat *seat = &round->seats[rank];
        bool pull = seat->flags & PSKV_PIECE_PULL;
        if (seat->state != PSKV_SEAT_READING || (pull && seat->pushes > furthest))
            continue;
        pskv_buffer *value = seat->echo ? seat->echo : round->chunk->value;
        if (pull && pulled != round->key->spec.dtype) {
            value = narrowed = narrowed
                                   ? narrowed
                                   : pskv_chunk_narrow(partition, round->key, round->chunk, pulled);
            if (!value)
                return;
        }
        if (seat->bytes.size == 0)
            pskv_seat_answer(partition, round, rank,
                             pull && value ? pskv_slice_of(value) : (pskv_slice){0}, 0);
        else if (reads_rows == PSKV_NO_RANK ||
                 seat->arrived_us < round->seats[reads_rows].arrived_us)
            reads_rows = rank;
    }
    pskv_buffer_unref(narrowed);
    if (reads_rows != PSKV_NO_RANK &&
        !pushes_come_first(partition, round, &round->seats[reads_rows]))
        pskv_table_start_read(partition, round, reads_rows);
}

/* A receipt lets the worker send more, so the bytes must no longer tie up its shared memory, nor
 * a message that is much larger than they are. */
static bool take_ownership(pskv_seat *seat)
{
    const pskv_buffer *owner = seat->bytes.owner;
    if (!owner || (!owner->transient && owner->size <= 2 * seat->bytes.size))
        return true;
    pskv_buffer *copy = pskv_buffer_copy(seat->bytes.data, seat->bytes.size);
    if (!copy)
        return false;
    pskv_slice_drop(&seat->bytes);
    seat->bytes = pskv_slice_of(copy);
    return true;
}

bool pskv_seat_send_receipts(pskv_partition *partition, pskv_round *round, bool only_prompt)
{
    /* Keeping receipts back while there is arithmetic to do is what slows the pushers down. */
    if (round->busy)
        return false;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        pskv_seat *seat = &round->seats[rank];
        if (seat->state == PSKV_SEAT_EMPTY || seat->receipted ||
            (only_prompt && !(seat->flags & PSKV_PIECE_PROMPT)))
            continue;
        if (!take_ownership(seat)) {
            pskv_partition_out_of_memory(partition, round->key);
            return false;
        }
        set_receipted(round, seat, true);
        if (is_heard(partition, round, rank))
            pskv_partition_answer(partition, rank, answer_for(round, seat, PSKV_PIECE_RECEIPT),
                                  (pskv_slice){0});
    }
    return true;
}
