/* Workers in step send the same small keys in the same order, and opening a round for each would
 * cost more than its arithmetic. So messages of such pushes are held as they came, until every
 * worker's are there, and are then applied side by side, with no seats and no tasks.
 *
 * A held message is one that has yet to arrive, which the protocol allows of any. Whatever else
 * happens, it is simply let in, as of the time when it came. */
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "server/partition/state.h"

/* A larger sum is worth a task, which another thread can run. */
#define MAX_PUSH_BYTES ((size_t)16 << 10)
/* Past this, pushes go to rounds, which can sum them ahead to free them. */
#define MAX_HELD_BYTES ((uint64_t)16 << 20)

struct pskv_held_message {
    TAILQ_ENTRY(pskv_held_message) link;
    STAILQ_ENTRY(pskv_held_message) own_link;
    pskv_slice header;
    pskv_data data;     /* with references of its own */
    pskv_cursor cursor; /* at the first request that is not applied */
    uint64_t arrived_us;
    uint8_t *room; /* its payload, if the answers can overwrite that */
};

void pskv_convoy_init(pskv_partition *partition)
{
    pskv_convoy *convoy = &partition->convoy;
    size_t num_workers = partition->config.num_workers;
    TAILQ_INIT(&convoy->messages);
    convoy->lanes = pskv_memory_new(num_workers, sizeof *convoy->lanes);
    convoy->requests = pskv_memory_new(num_workers, sizeof *convoy->requests);
    convoy->terms = pskv_memory_new(num_workers, sizeof *convoy->terms);
    for (size_t rank = 0; rank < num_workers; rank++)
        STAILQ_INIT(&convoy->lanes[rank]);
}

/* Takes the first of its worker's. */
static void drop(pskv_partition *partition, pskv_held_message *held)
{
    pskv_convoy *convoy = &partition->convoy;
    pskv_lane *lane = &convoy->lanes[held->data.ends.rank];
    TAILQ_REMOVE(&convoy->messages, held, link);
    STAILQ_REMOVE_HEAD(lane, own_link);
    convoy->num_present -= STAILQ_EMPTY(lane);
    partition->counters.held_bytes -= held->data.payload.size;
    pskv_slice_drop(&held->header);
    pskv_slice_drop(&held->data.payload);
    pskv_data_clear(&held->data);
    free(held);
}

void pskv_convoy_clear(pskv_partition *partition)
{
    pskv_convoy *convoy = &partition->convoy;
    while (!TAILQ_EMPTY(&convoy->messages))
        drop(partition, TAILQ_FIRST(&convoy->messages));
    free(convoy->lanes);
    free(convoy->requests);
    free(convoy->terms);
}

void pskv_convoy_disband(pskv_partition *partition)
{
    uint64_t now_us = partition->now_us;
    for (pskv_held_message *held; (held = TAILQ_FIRST(&partition->convoy.messages));) {
        partition->now_us = held->arrived_us;
        pskv_partition_take_requests(partition, &held->data, held->cursor);
        drop(partition, held);
    }
    partition->now_us = now_us;
}

/* Whether the push would open the chunk's next round. */
static bool opens_round(const pskv_chunk *chunk, const pskv_piece *piece)
{
    return !chunk->open && piece->generation >= chunk->generation &&
           piece->round == (piece->generation == chunk->generation ? chunk->rounds : 0);
}

/* A right push of a whole, small, synchronous key, with nothing special about it. */
static bool is_plain(const pskv_partition *partition, const pskv_request *request)
{
    const pskv_piece *piece = &request->piece;
    if ((piece->flags & ~(PSKV_PIECE_PULL | PSKV_PIECE_CHECKED)) != PSKV_PIECE_PUSH ||
        piece->bytes == 0 || piece->bytes > MAX_PUSH_BYTES || piece->chunk != 0 ||
        piece->generation != partition->convoy.generation ||
        (piece->detail && !request->optimizer.data))
        return false;
    const pskv_stored_key *key = pskv_partition_key(partition, piece->key);
    return key && key->spec.mode == PSKV_MODE_SYNC && key->spec.num_chunks == 1 &&
           !key->spec.coding.kind && key->chunks->value && opens_round(key->chunks, piece) &&
           pskv_seat_is_sound_push(&key->spec, request);
}

static bool may_hold(pskv_partition *partition, const pskv_data *data)
{
    pskv_convoy *convoy = &partition->convoy;
    /* A backup would have to know when each was let in, and an image points at the values. */
    if (data->type != PSKV_REQUESTS || data->num_pieces < 2 || data->num_specs > 0 ||
        partition->stance != PSKV_ALONE || partition->checkpoint_ops.image ||
        partition->checkpoint_ops.is_waiting)
        return false;
    if (partition->counters.held_bytes + data->payload.size >
        PSKV_MIN(partition->config.hold_bytes, MAX_HELD_BYTES))
        return false;
    if (TAILQ_EMPTY(&convoy->messages)) {
        convoy->generation = pskv_data_piece(data, 0).generation;
        if (!pskv_roster_is_full(partition, convoy->generation))
            return false;
    }
    for (pskv_cursor cursor = {0}; cursor.index < data->num_pieces;) {
        pskv_partition_look_ahead(partition, data, cursor.index);
        pskv_request request = pskv_request_next(data, &cursor);
        if (!is_plain(partition, &request))
            return false;
    }
    return true;
}

bool pskv_convoy_hold(pskv_partition *partition, pskv_slice header, const pskv_data *data)
{
    if (!may_hold(partition, data))
        return false;
    pskv_convoy *convoy = &partition->convoy;
    pskv_held_message *held = pskv_memory_new(1, sizeof *held);
    held->header = pskv_slice_ref(header);
    held->data = *data;
    pskv_buffer_ref(data->payload.owner);
    pskv_buffer_ref(data->optimizers);
    held->arrived_us = partition->now_us;
    partition->counters.held_bytes += data->payload.size;
    pskv_lane *lane = &convoy->lanes[data->ends.rank];
    convoy->num_present += STAILQ_EMPTY(lane);
    STAILQ_INSERT_TAIL(lane, held, own_link);
    TAILQ_INSERT_TAIL(&convoy->messages, held, link);
    return true;
}

static bool have_same_optimizer(pskv_slice a, pskv_slice b)
{
    return a.data && b.data ? pskv_optimizer_equal((const pskv_optimizer *)a.data,
                                                   (const pskv_optimizer *)b.data)
                            : a.data == b.data;
}

/* What the first requests of all workers have to say together. */
typedef struct abreast {
    double weight;
    uint64_t complete_us;
    bool vetted;
} abreast;

/* False unless they are all for one round, with one optimizer. */
static bool line_up(pskv_partition *partition, abreast *all)
{
    pskv_convoy *convoy = &partition->convoy;
    const pskv_request *first = convoy->requests;
    *all = (abreast){.vetted = true};
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++) {
        const pskv_held_message *held = STAILQ_FIRST(&convoy->lanes[rank]);
        pskv_cursor cursor = held->cursor;
        pskv_request *request = &convoy->requests[rank];
        *request = pskv_request_next(&held->data, &cursor);
        if (rank > 0 &&
            (request->piece.key != first->piece.key || request->piece.round != first->piece.round ||
             !have_same_optimizer(request->optimizer, first->optimizer)))
            return false;
        convoy->terms[rank] = (pskv_term){request->bytes.data, .weight = request->piece.weight};
        all->weight += request->piece.weight;
        all->complete_us = PSKV_MAX(all->complete_us, held->arrived_us);
        all->vetted &= (request->piece.flags & PSKV_PIECE_CHECKED) != 0;
    }
    return true;
}

/* False, with nothing changed, if it is not that simple. */
static bool update(pskv_partition *partition, pskv_stored_key *key, const abreast *all)
{
    const pskv_request *first = partition->convoy.requests;
    pskv_chunk *chunk = key->chunks;
    const pskv_optimizer *optimizer = first->optimizer.data
                                          ? (const pskv_optimizer *)first->optimizer.data
                                          : pskv_chunk_optimizer(chunk);
    const pskv_sum sum = {
        .kernels = partition->config.kernels,
        .dtype = key->spec.dtype,
        .count = key->spec.count,
        .weighted = key->spec.reduce == PSKV_MEAN,
        .terms = partition->convoy.terms,
        .num_terms = partition->config.num_workers,
    };
    size_t state_bytes = chunk->state.bytes;
    if (!opens_round(chunk, &first->piece) || pskv_buffer_is_shared(chunk->value) ||
        (!all->vetted && pskv_rule_is_optimizer(optimizer->rule)) ||
        !pskv_update_apply(&sum, all->weight, optimizer, &chunk->state, chunk->value->data,
                           chunk->value->data))
        return false;
    chunk->generation = first->piece.generation;
    chunk->rounds = first->piece.round + 1;
    chunk->skipped_for = chunk->state.overflowed ? 1 + PSKV_NO_CULPRIT : 0;
    partition->counters.stored_bytes += chunk->state.bytes - state_bytes;
    pskv_chunk_count_update(partition, key, chunk, 0, optimizer);
    if (first->optimizer.data && !have_same_optimizer(first->optimizer, chunk->optimizer)) {
        pskv_slice_drop(&chunk->optimizer);
        chunk->optimizer = pskv_slice_ref(first->optimizer);
    }
    return true;
}

static uint8_t *room_in(pskv_slice payload)
{
    const pskv_buffer *owner = payload.owner;
    return owner->room == payload.data && !pskv_buffer_is_shared(owner) ? owner->room : NULL;
}

/* Answers that replace their pushes lie side by side, and so go back without a copy. */
static void answer(pskv_partition *partition, const pskv_stored_key *key, uint32_t rank,
                   uint64_t complete_us)
{
    const pskv_request *request = &partition->convoy.requests[rank];
    pskv_held_message *held = STAILQ_FIRST(&partition->convoy.lanes[rank]);
    if (held->cursor.index == 0)
        held->room = room_in(held->data.payload);
    pskv_slice bytes = {0};
    if (request->piece.flags & PSKV_PIECE_PULL)
        bytes = pskv_slice_of(key->chunks->value);
    if (bytes.size > 0 && held->room) {
        memcpy(held->room + held->cursor.offset, bytes.data, bytes.size);
        bytes = request->bytes;
    }
    partition->counters.pushed_bytes += request->bytes.size;
    partition->counters.pulled_bytes += bytes.size;
    pskv_piece piece = {
        .key = request->piece.key,
        .serial = request->piece.serial,
        .version = key->chunks->version,
        .held_up_us = complete_us - held->arrived_us,
        .flags = pskv_rule_is_optimizer(key->news.rule) ? PSKV_PIECE_OPTIMIZED : 0,
    };
    if (key->chunks->skipped_for) {
        piece.flags |= PSKV_PIECE_NONFINITE;
        piece.detail = PSKV_NO_CULPRIT;
    }
    pskv_partition_answer(partition, rank, piece, bytes);
    held->cursor.offset += request->bytes.size;
    if (++held->cursor.index < held->data.num_pieces)
        return;
    pskv_builder_flush(&partition->workers[rank].answers);
    drop(partition, held);
}

/* With many small keys, the time goes in waiting for memory. */
static void look_ahead(const pskv_partition *partition)
{
    const pskv_held_message *held = STAILQ_FIRST(partition->convoy.lanes);
    size_t index = held->cursor.index + 1;
    pskv_partition_look_ahead(partition, &held->data, index);
    if (index >= held->data.num_pieces)
        return;
    const pskv_buffer *value =
        partition->keys[pskv_data_piece(&held->data, index).key]->chunks->value;
    pskv_memory_prefetch(value->data, PSKV_MIN(value->size, 1024));
}

static bool apply_first(pskv_partition *partition)
{
    abreast all;
    look_ahead(partition);
    if (!line_up(partition, &all))
        return false;
    pskv_stored_key *key = partition->keys[partition->convoy.requests->piece.key];
    if (!update(partition, key, &all))
        return false;
    for (uint32_t rank = 0; rank < partition->config.num_workers; rank++)
        answer(partition, key, rank, all.complete_us);
    return true;
}

uint64_t pskv_convoy_deadline(const pskv_partition *partition)
{
    const pskv_held_message *first = TAILQ_FIRST(&partition->convoy.messages);
    if (!first)
        return PSKV_NEVER;
    if (partition->convoy.num_present == partition->config.num_workers)
        return first->arrived_us;
    return pskv_round_receipts_due_us(partition, first->arrived_us);
}

bool pskv_convoy_tick(pskv_partition *partition)
{
    while (pskv_convoy_deadline(partition) <= partition->now_us) {
        if (partition->convoy.num_present < partition->config.num_workers ||
            !apply_first(partition)) {
            pskv_convoy_disband(partition);
            return true;
        }
    }
    return false;
}
