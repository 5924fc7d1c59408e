#include "server/partition/round.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/model/optimizer.h"
#include "server/partition/parked.h"

#define MOST_PREFETCHED_BYTES 2048

void pskv_partition_out_of_memory(pskv_partition *partition, const pskv_stored_key *key)
{
    const pskv_budget *budget = &partition->config->budget;
    if (partition->failure.status == PSKV_OK)
        pskv_fail(&partition->failure, PSKV_ERR_MEMORY,
                  "ran out of memory for key %s, with %s stored: add servers",
                  pskv_quote(key->spec.name).text,
                  pskv_phrase_bytes(pskv_budget_key_bytes(budget)).text);
    partition->outbox.is_muted = true;
}

pskv_round *pskv_round_open(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk)
{
    if (chunk->open)
        return chunk->open;
    uint32_t num_workers = partition->config->num_workers;
    pskv_round *round = pskv_spare_rounds_take(partition->spare, PSKV_ROUND_PREFETCH_BYTES);
    if (!round) {
        round = pskv_memory_new(1, sizeof *round + num_workers * sizeof(pskv_request));
        round->count[PSKV_REQUEST_NONE] = num_workers;
    }
    round->key = key;
    round->chunk = chunk;
    TAILQ_INSERT_TAIL(&partition->open, round, link);
    return chunk->open = round;
}

void pskv_round_enqueue(pskv_round *round, pskv_rounds *queue)
{
    if (round->queue == queue)
        return;
    if (round->queue)
        TAILQ_REMOVE(round->queue, round, queue_link);
    if (queue)
        TAILQ_INSERT_TAIL(queue, round, queue_link);
    round->queue = queue;
}

void pskv_round_linger(pskv_partition *partition, pskv_round *round, bool anew)
{
    if (round->is_lingering && !anew)
        return;
    if (round->is_lingering)
        TAILQ_REMOVE(&partition->lingering, round, linger_link);
    round->is_lingering = true;
    round->lingering_since_us = partition->now_us;
    TAILQ_INSERT_TAIL(&partition->lingering, round, linger_link);
}

static void close_round(pskv_partition *partition, pskv_round *round)
{
    round->chunk->open = NULL;
    TAILQ_REMOVE(&partition->open, round, link);
    if (round->is_lingering)
        TAILQ_REMOVE(&partition->lingering, round, linger_link);
    pskv_round_enqueue(round, NULL);
    round->is_lingering = round->is_prompt = false;
    round->next_rank = round->first_held = 0;
    pskv_spare_rounds_add(&partition->spare, round, partition->config->num_workers);
}

void pskv_round_drop_request(pskv_partition *partition, pskv_round *round, pskv_request *request)
{
    pskv_round_hold(partition, &request->bytes, (pskv_slice){0});
    pskv_round_drop_query(partition, request);
    if (request->state != PSKV_REQUEST_READING) {
        pskv_round_hold(partition, &request->staged, (pskv_slice){0});
        pskv_slice_drop(&request->optimizer);
    }
    pskv_round_set_state(round, request, PSKV_REQUEST_NONE);
    request->has_answer = request->awaits_receipt = request->is_invited = false;
}

void pskv_round_send(pskv_partition *partition, const pskv_round *round, uint32_t rank,
                     pskv_piece answer, pskv_slice bytes)
{
    const pskv_standing *standing = &partition->attendance.workers[rank].standing;
    answer.key = round->key->spec.id;
    answer.chunk = round->chunk->store->chunk;
    answer.serial = round->requests[rank].serial;
    /* The answer to a dead worker must not reach its successor. */
    if (round->chunk->generation >= standing->first_generation)
        pskv_outbox_answer(&partition->outbox, rank, standing->incarnation, answer, bytes);
}

static void answer(pskv_partition *partition, pskv_round *round, uint32_t rank, pskv_slice bytes,
                   bool is_full)
{
    const pskv_chunk *chunk = round->chunk;
    pskv_request *request = &round->requests[rank];
    bool pushed = request->flags & PSKV_PIECE_PUSH;
    pskv_piece piece = {.version = chunk->version};
    if (pskv_rule_is_optimizer(round->key->rule))
        piece.flags |= PSKV_PIECE_OPTIMIZED;
    if (round->unblocked_us > request->arrived_us && round->key->spec.mode != PSKV_MODE_ASYNC)
        piece.held_up_us = round->unblocked_us - request->arrived_us;
    if (pushed && chunk->skipped_for) {
        piece.flags |= PSKV_PIECE_NONFINITE;
        piece.detail = (uint16_t)(chunk->skipped_for - 1);
    }
    if (is_full || (pushed && chunk->was_full))
        piece.flags |= PSKV_PIECE_FULL;
    if (!request->is_repeat)
        partition->pulled_bytes += bytes.size;
    if (!request->is_repeat && request->query.size > 0)
        round->key->pulled_bytes += bytes.size;
    bool is_placed = bytes.size > 0 && bytes.owner == request->room.owner;
    partition->placed_pieces += is_placed;
    if (is_placed && request->is_room_lent) {
        piece.placed_bytes = (uint32_t)bytes.size;
        bytes = (pskv_slice){0};
    }
    pskv_round_send(partition, round, rank, piece, bytes);
    pskv_round_drop_request(partition, round, request);
}

/* The most pushes that a worker may have made and still read. */
static uint64_t furthest_reader(const pskv_partition *partition, const pskv_round *round)
{
    const pskv_stored_key *key = round->key;
    uint64_t furthest = UINT64_MAX;
    if (key->spec.mode != PSKV_MODE_STALE)
        return furthest;
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++)
        if (!pskv_roster_is_absent(&partition->attendance, key, rank, round->chunk->generation))
            furthest = PSKV_MIN(furthest,
                                pskv_chunk_applied(key, round->chunk, rank) + key->spec.staleness);
    return furthest;
}

static void answer_readers(pskv_partition *partition, pskv_round *round)
{
    pskv_chunk_store *store = round->chunk->store;
    uint64_t furthest = furthest_reader(partition, round);
    pskv_slice read = {0};
    bool is_of_all = false; /* it was read with no query, and so serves the next such reader too */
    for (uint32_t rank = 0;
         rank < partition->config->num_workers && round->count[PSKV_REQUEST_READING]; rank++) {
        const pskv_request *request = &round->requests[rank];
        bool pulls = request->flags & PSKV_PIECE_PULL;
        if (request->state != PSKV_REQUEST_READING || (pulls && request->pushes > furthest))
            continue;
        if (!pulls || request->has_answer) {
            answer(partition, round, rank, request->bytes, false);
            continue;
        }
        pskv_store_result result = 0;
        if (!is_of_all || request->query.size > 0) {
            pskv_query query = {request->query, !(request->flags & PSKV_PIECE_PEEK), request->room};
            pskv_slice_drop(&read);
            result = store->kind->read(store, &query, &read);
            is_of_all = request->query.size == 0;
        }
        if (!is_of_all)
            pskv_keys_note_change(&partition->keys, round->key, store);
        if (result & PSKV_STORE_NO_MEMORY)
            pskv_partition_out_of_memory(partition, round->key);
        answer(partition, round, rank, read, result & PSKV_STORE_FULL);
    }
    pskv_slice_drop(&read);
}

/* The held pushes of the ranks from `first` to before `end`, after the partial sum. Each is
 * listed once. */
static pskv_terms list_terms(const pskv_partition *partition, const pskv_round *round,
                             uint32_t first, uint32_t end)
{
    pskv_term *term = partition->terms;
    for (const pskv_request *each = round->requests + first; each < round->requests + end; each++) {
        if (each->state != PSKV_REQUEST_HELD)
            continue;
        *term++ = (pskv_term){each->bytes.data, each->weight, each->bytes.size, each->reply};
        if (round->key->spec.table)
            round->key->pushed_bytes += each->bytes.size;
    }
    return (pskv_terms){round->partial, partition->terms, (size_t)(term - partition->terms)};
}

void pskv_round_sum_ordered(pskv_partition *partition, pskv_round *round)
{
    const pskv_chunk_store *store = round->chunk->store;
    pskv_terms terms = list_terms(partition, round, round->first_held, round->next_rank);
    pskv_slice partial = store->kind->sum(store, &terms);
    if (!partial.owner) {
        pskv_partition_out_of_memory(partition, round->key);
        return;
    }
    pskv_round_hold(partition, &round->partial, partial);
    for (; round->first_held < round->next_rank; round->first_held++) {
        pskv_request *each = &round->requests[round->first_held];
        if (each->state != PSKV_REQUEST_HELD)
            continue;
        pskv_round_hold(partition, &each->bytes, (pskv_slice){0});
        pskv_round_set_state(round, each, PSKV_REQUEST_SUMMED);
    }
    round->num_ordered = 0;
}

/* What follows a small push in its message is mostly the push that is applied next but one. */
static void prefetch_following(const pskv_slice *push)
{
    if (push->size > MOST_PREFETCHED_BYTES || push->size == 0)
        return;
    size_t left = push->owner->size - (size_t)(push->data - push->owner->data);
    if (left >= 3 * push->size)
        pskv_memory_prefetch(push->data + 2 * push->size, push->size);
}

static const pskv_optimizer *optimizer_in(pskv_slice slice)
{
    static const pskv_optimizer no_rule = {.size = sizeof no_rule, .rescale = 1};
    return slice.data ? (const pskv_optimizer *)slice.data : &no_rule;
}

static void warn_of_optimizers(pskv_partition *partition, const pskv_round *round, uint32_t chosen,
                               uint32_t other)
{
    /* Only a key's first chunk speaks, so that one server warns and not all. */
    if (round->chunk->store->chunk > 0 || partition->account.is_backup ||
        atomic_exchange(&partition->config->has_warned_of_optimizers, true))
        return;
    pskv_log_write(&partition->config->log, PSKV_LOG_WARNING,
                   "key %s: worker %u pushed with %s, but worker %u with %s; the lowest rank's "
                   "hyperparameters apply. Run schedules on the key's version, not on a worker's "
                   "own count of steps",
                   pskv_quote(round->key->spec.name).text, chosen,
                   pskv_optimizer_describe(optimizer_in(round->requests[chosen].optimizer)).text,
                   other,
                   pskv_optimizer_describe(optimizer_in(round->requests[other].optimizer)).text);
}

/* What the pushes of a round say together. Each rank is 1 + the lowest such, or 0. */
typedef struct tally {
    uint32_t with_optimizer, nonfinite, unchecked;
    double weight;
} tally;

/* Also gives the chunk the optimizer of the lowest rank that names one. */
static tally take_tally(pskv_partition *partition, pskv_round *round, uint32_t first, uint32_t end)
{
    pskv_slice *chosen = &round->chunk->optimizer;
    tally all = {0};
    for (uint32_t rank = first; rank < end; rank++) {
        const pskv_request *request = &round->requests[rank];
        if (!pskv_request_has_pushed(request))
            continue;
        prefetch_following(&request->bytes);
        bool differs = request->optimizer.data &&
                       !(chosen->data && pskv_optimizer_equal(optimizer_in(request->optimizer),
                                                              optimizer_in(*chosen)));
        if (differs && all.with_optimizer) {
            warn_of_optimizers(partition, round, all.with_optimizer - 1, rank);
        } else if (differs) {
            pskv_slice_drop(chosen);
            *chosen = pskv_slice_ref(request->optimizer);
        }
        if (!all.with_optimizer && request->optimizer.data)
            all.with_optimizer = rank + 1;
        if (!all.nonfinite && (request->flags & PSKV_PIECE_NONFINITE))
            all.nonfinite = rank + 1;
        if (!all.unchecked && !(request->flags & PSKV_PIECE_CHECKED))
            all.unchecked = rank + 1;
        all.weight += request->weight;
    }
    return all;
}

static pskv_store_result update_store(pskv_partition *partition, const pskv_round *round,
                                      pskv_terms terms, const tally *all)
{
    pskv_chunk *chunk = round->chunk;
    const pskv_optimizer *optimizer = optimizer_in(chunk->optimizer);
    pskv_update update = {terms, all->weight, optimizer,
                          all->unchecked && pskv_rule_is_optimizer(optimizer->rule)};
    pskv_store_result result = chunk->store->kind->apply(chunk->store, &update);
    if (result & PSKV_STORE_NO_MEMORY)
        pskv_partition_out_of_memory(partition, round->key);
    if (result & PSKV_STORE_NONFINITE)
        return result;
    chunk->version++;
    partition->updates += chunk->store->chunk == 0;
    round->key->rule = optimizer->rule;
    round->key->lr = optimizer->lr;
    pskv_keys_note_change(&partition->keys, round->key, chunk->store);
    if (!LIST_EMPTY(&partition->parked))
        pskv_parked_wake(partition, chunk);
    return result;
}

/* The network copies an answer that is not in a worker's memory. Those that fill a message are all
 * sent from one reply buffer, which stays in the cache. Returns it, with a reference; or nothing.
 */
static pskv_slice share_reply(pskv_round *round, uint32_t first, uint32_t end)
{
    pskv_slice shared = {0};
    for (pskv_request *each = round->requests + first; each < round->requests + end; each++) {
        pskv_buffer *owner = each->bytes.owner;
        if (each->state != PSKV_REQUEST_HELD || !each->reply || owner->size != each->bytes.size ||
            owner->transient || owner->lent)
            continue;
        if (shared.owner)
            each->reply = NULL;
        else
            shared = (pskv_slice){pskv_buffer_ref(owner), each->reply, owner->size};
    }
    return shared;
}

/* Applies the pushes of the ranks from `first` to before `end`, which then only await answers. */
static void apply(pskv_partition *partition, pskv_round *round, uint32_t first, uint32_t end)
{
    pskv_chunk *chunk = round->chunk;
    bool is_sync = round->key->spec.mode == PSKV_MODE_SYNC;
    tally all = take_tally(partition, round, first, end);
    pskv_slice shared = share_reply(round, first, end);
    pskv_store_result result = 0;
    if (!all.nonfinite && all.weight > 0)
        result = update_store(partition, round, list_terms(partition, round, first, end), &all);
    uint32_t culprit = result & PSKV_STORE_NONFINITE ? all.unchecked : all.nonfinite;
    partition->skipped += culprit && chunk->store->chunk == 0;
    chunk->skipped_for = result & PSKV_STORE_OVERFLOWED ? 1 + PSKV_NO_CULPRIT
                         : is_sync                      ? culprit
                                                        : 0;
    chunk->was_full = result & PSKV_STORE_FULL;

    for (pskv_request *each = round->requests + first; each < round->requests + end; each++) {
        if (!pskv_request_has_pushed(each))
            continue;
        bool has_own = each->state == PSKV_REQUEST_HELD && each->reply;
        each->has_answer = (result & PSKV_STORE_REPLIED) &&
                           (has_own || (shared.owner && (each->flags & PSKV_PIECE_PULL)));
        if (each->has_answer && has_own)
            each->bytes.data = each->reply;
        else
            pskv_round_hold(partition, &each->bytes,
                            each->has_answer ? pskv_slice_ref(shared) : (pskv_slice){0});
        pskv_slice_drop(&each->optimizer);
        pskv_round_set_state(round, each, PSKV_REQUEST_READING);
    }
    pskv_slice_drop(&shared);
    pskv_round_hold(partition, &round->partial, (pskv_slice){0});
    round->next_rank = round->num_ordered = round->first_held = 0;
    if (!is_sync && !chunk->applied)
        chunk->applied = pskv_memory_new(partition->config->num_workers, sizeof *chunk->applied);
    ++*(is_sync ? &chunk->rounds : &chunk->applied[first]);
}

/* Returns whether it applied any push. */
static bool try_to_apply(pskv_partition *partition, pskv_round *round)
{
    uint32_t num_workers = partition->config->num_workers;
    if (round->key->spec.mode != PSKV_MODE_SYNC) {
        uint32_t rank = 0;
        while (!pskv_request_has_pushed(&round->requests[rank]))
            rank++;
        apply(partition, round, rank, rank + 1);
        return true;
    }
    for (; round->next_rank < num_workers; round->next_rank++) {
        const pskv_request *request = &round->requests[round->next_rank];
        if (!pskv_request_has_pushed(request) &&
            (pskv_request_is_coming(request) ||
             !pskv_roster_is_absent(&partition->attendance, round->key, round->next_rank,
                                    round->chunk->generation)))
            return false;
        round->num_ordered += request->state == PSKV_REQUEST_HELD;
    }
    apply(partition, round, 0, num_workers);
    return true;
}

void pskv_round_advance(pskv_partition *partition, pskv_round *round)
{
    do {
        if (round->count[PSKV_REQUEST_READING] > 0)
            answer_readers(partition, round);
    } while (pskv_round_count_pushed(round) > 0 && try_to_apply(partition, round));
    uint32_t num_coming = pskv_round_count_coming(round);
    if (round->invited_bytes > 0 && num_coming == 0) {
        partition->config->budget.invited_bytes -= round->invited_bytes;
        round->invited_bytes = 0;
    }
    if (round->count[PSKV_REQUEST_NONE] == partition->config->num_workers)
        close_round(partition, round);
    else if (num_coming > 0 || round->is_prompt ||
             round->num_ordered >= (round->partial.owner ? 1 : PSKV_SUM_AHEAD_AT))
        pskv_round_enqueue(round, &partition->to_review);
}

void pskv_round_free_all(pskv_partition *partition)
{
    pskv_spare_rounds_free(partition->spare);
    pskv_spare_rounds_free(atomic_exchange(&partition->config->spare, NULL));
    for (pskv_round *round = TAILQ_FIRST(&partition->open), *next; round; round = next) {
        next = TAILQ_NEXT(round, link);
        for (uint32_t rank = 0; rank < partition->config->num_workers; rank++)
            pskv_round_drop_request(partition, round, &round->requests[rank]);
        pskv_slice_drop(&round->partial);
        partition->config->budget.invited_bytes -= round->invited_bytes;
        free(round);
    }
}
