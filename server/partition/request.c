#include "server/partition/request.h"

#include <math.h>
#include <string.h>

#include "server/partition/command.h"
#include "server/partition/round.h"

void pskv_request_acknowledge(pskv_partition *partition, const pskv_arrival *arrival,
                              uint16_t flags)
{
    const pskv_piece *piece = &arrival->piece;
    pskv_piece answer = {piece->key, piece->chunk, piece->serial, .flags = flags};
    if (flags & PSKV_PIECE_SIT_OUT)
        answer.version = piece->round;
    pskv_outbox_answer(&partition->outbox, arrival->rank,
                       partition->attendance.workers[arrival->rank].standing.incarnation, answer,
                       (pskv_slice){0});
}

static bool is_sound_push(const pskv_chunk_store *store, const pskv_arrival *arrival)
{
    const pskv_piece *piece = &arrival->piece;
    const pskv_optimizer *optimizer = (const pskv_optimizer *)arrival->optimizer.data;
    if ((piece->flags & PSKV_PIECE_AGAIN) ||
        ((piece->flags & PSKV_PIECE_MORE) &&
         (!store->kind->has_parts || (piece->flags & PSKV_PIECE_PULL))))
        return false;
    if (piece->flags & PSKV_PIECE_DEFERRED)
        return piece->bytes == 0 && piece->deferred_bytes <= PSKV_MAX_PAYLOAD_BYTES;
    if (optimizer && pskv_key_check_rule(store->spec, optimizer, NULL) != PSKV_OK)
        return false;
    if (store->spec->mode != PSKV_MODE_SYNC && (!optimizer || optimizer->rule == PSKV_RULE_NONE))
        return false;
    if (!isfinite(piece->weight) || piece->weight < 0)
        return false;
    if ((piece->flags & PSKV_PIECE_NONFINITE) || piece->weight == 0)
        return piece->bytes == 0 && !(piece->flags & PSKV_PIECE_MORE);
    return store->kind->accepts(store, PSKV_PIECE_PUSH, piece->bytes);
}

/* A barrier has passed, so every request of the earlier generation has had its answer. */
static bool begin_generation(pskv_partition *partition, pskv_chunk *chunk, uint32_t generation)
{
    uint32_t num_workers = partition->config->num_workers;
    pskv_round *round = chunk->open;
    if (round && pskv_round_count_pushed(round) + pskv_round_count_coming(round) > 0)
        return false;
    for (uint32_t rank = 0; round && rank < num_workers; rank++)
        pskv_round_drop_request(partition, round, &round->requests[rank]);
    if (round)
        pskv_round_advance(partition, round);
    chunk->generation = generation;
    chunk->rounds = 0;
    if (chunk->applied)
        memset(chunk->applied, 0, num_workers * sizeof *chunk->applied);
    if (chunk->latest)
        memset(chunk->latest, 0, num_workers * sizeof *chunk->latest);
    return true;
}

/* Appends the request's latest part to those before it. */
static void stage(pskv_partition *partition, const pskv_round *round, pskv_request *request)
{
    pskv_slice all = pskv_slice_ref(request->staged);
    size_t size = all.size + request->bytes.size;
    if (!all.owner || size > all.owner->size) {
        pskv_buffer *larger = pskv_buffer_new(size + size / 2);
        if (larger && all.size > 0)
            memcpy(larger->data, all.data, all.size);
        pskv_buffer_unref(all.owner);
        if (!larger) {
            pskv_partition_out_of_memory(partition, round->key);
            return;
        }
        all = (pskv_slice){larger, larger->data, all.size};
    }
    if (request->bytes.size > 0)
        memcpy(all.owner->data + all.size, request->bytes.data, request->bytes.size);
    all.size = size;
    pskv_round_hold(partition, &request->staged, all);
    pskv_round_hold(partition, &request->bytes, (pskv_slice){0});
}

static void take_push(pskv_partition *partition, pskv_round *round, pskv_request *request,
                      const pskv_arrival *arrival)
{
    const pskv_piece *piece = &arrival->piece;
    if (request->state == PSKV_REQUEST_STAGING)
        stage(partition, round, request);
    if (piece->flags & PSKV_PIECE_DEFERRED) {
        request->deferred_bytes = (uint32_t)piece->deferred_bytes;
        request->awaits_receipt = request->is_invited;
        pskv_round_set_state(round, request, PSKV_REQUEST_DEFERRED);
        return;
    }
    pskv_round_hold(partition, &request->bytes, pskv_slice_ref(arrival->bytes));
    if (piece->flags & PSKV_PIECE_MORE) {
        pskv_round_set_state(round, request, PSKV_REQUEST_STAGING);
        return;
    }
    /* A stale key's answer may wait, and must then show later updates. A query's has its own size.
     */
    if ((piece->flags & PSKV_PIECE_PULL) && round->key->spec.mode != PSKV_MODE_STALE &&
        !round->key->spec.table)
        request->reply = arrival->reply;
    if (request->staged.owner) {
        stage(partition, round, request);
        pskv_round_hold(partition, &request->bytes, pskv_slice_ref(request->staged));
        pskv_round_hold(partition, &request->staged, (pskv_slice){0});
        request->is_kept = true; /* its worker would send again only the last part */
    }
    request->weight = piece->weight;
    request->optimizer = pskv_slice_ref(arrival->optimizer);
    pskv_round_set_state(round, request,
                         request->bytes.size > 0 ? PSKV_REQUEST_HELD : PSKV_REQUEST_SUMMED);
    round->unblocked_us = partition->now_us;
    partition->pushed_bytes += request->bytes.size;
}

static void admit(pskv_partition *partition, pskv_round *round, const pskv_arrival *arrival,
                  bool is_new_push)
{
    const pskv_piece *piece = &arrival->piece;
    pskv_request *request = &round->requests[arrival->rank];
    bool pushes = piece->flags & PSKV_PIECE_PUSH;
    if (request->state == PSKV_REQUEST_READING)
        pskv_round_drop_request(partition, round, request);
    request->flags = piece->flags;
    request->is_repeat = pushes && !is_new_push;
    request->serial = piece->serial;
    request->pushes = piece->round + pushes;
    request->arrived_us = partition->now_us;
    request->reply = NULL;
    request->awaits_receipt = true;
    request->is_kept = false;
    pskv_round_drop_query(partition, request);
    if (arrival->query.size > 0 && !(is_new_push && (piece->flags & PSKV_PIECE_DEFERRED))) {
        pskv_round_hold(partition, &request->query, pskv_slice_ref(arrival->query));
        /* The worker may have had a repeat's answer, and be using that memory for another. */
        request->room = pskv_slice_ref(request->is_repeat ? (pskv_slice){0} : arrival->room);
        request->is_room_lent = arrival->is_room_lent;
    }
    if (is_new_push)
        take_push(partition, round, request, arrival);
    else
        pskv_round_set_state(round, request, PSKV_REQUEST_READING);
}

/* Whether the round has this piece already, or a later one of its worker's. */
static bool has_already(pskv_partition *partition, pskv_round *round, const pskv_arrival *arrival)
{
    pskv_request *request = &round->requests[arrival->rank];
    int32_t newer_by = (int32_t)(arrival->piece.serial - request->serial);
    bool brings_bytes = newer_by == 0 && request->state == PSKV_REQUEST_DEFERRED &&
                        !(arrival->piece.flags & PSKV_PIECE_DEFERRED);
    if (request->state == PSKV_REQUEST_NONE || newer_by > 0 || brings_bytes)
        return false;
    partition->repeats += (arrival->piece.flags & PSKV_PIECE_PUSH) != 0;
    if (newer_by == 0) { /* its receipt may have been lost */
        request->awaits_receipt = true;
        pskv_round_linger(partition, round, false);
    }
    return true;
}

/* For a table: how much newer the piece is than its worker's latest, which it may now be. */
static int32_t note_serial(const pskv_partition *partition, pskv_chunk *chunk,
                           const pskv_arrival *arrival)
{
    if (!chunk->latest)
        chunk->latest = pskv_memory_new(partition->config->num_workers, sizeof *chunk->latest);
    pskv_latest_request *latest = &chunk->latest[arrival->rank];
    int32_t newer_by = latest->is_known ? (int32_t)(arrival->piece.serial - latest->serial) : 1;
    if (newer_by > 0)
        *latest = (pskv_latest_request){arrival->piece.serial, .is_known = true};
    return newer_by;
}

static bool take_in_generation(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                               const pskv_arrival *arrival)
{
    const pskv_piece *piece = &arrival->piece;
    if (chunk->open && has_already(partition, chunk->open, arrival))
        return true;
    const pskv_request *open = chunk->open ? &chunk->open->requests[arrival->rank] : NULL;
    int32_t newer_by = key->spec.table ? note_serial(partition, chunk, arrival) : 1;
    if (newer_by < 0) {
        partition->repeats += (piece->flags & PSKV_PIECE_PUSH) != 0;
        return true;
    }
    if (piece->flags & PSKV_PIECE_COMMAND)
        return (!open || open->state <= PSKV_REQUEST_READING) &&
               pskv_command_take(partition, key, chunk, arrival, newer_by == 0);
    uint64_t applied = pskv_chunk_applied(key, chunk, arrival->rank);
    bool pushes = piece->flags & PSKV_PIECE_PUSH;
    bool repeat = piece->round < applied;
    bool is_new_push = pushes && !repeat;
    if (open && (pskv_request_has_pushed(open) || (pskv_request_is_coming(open) && !is_new_push)))
        return false;
    if (is_new_push &&
        (piece->round > applied || !is_sound_push(chunk->store, arrival) ||
         pskv_roster_is_absent(&partition->attendance, key, arrival->rank, piece->generation)))
        return false;
    if ((!pushes && piece->bytes > 0) ||
        (piece->query_bytes > 0 &&
         !chunk->store->kind->accepts(chunk->store, PSKV_PIECE_PULL, piece->query_bytes)))
        return false;
    partition->repeats += pushes && repeat;
    if (pushes && repeat && (piece->flags & PSKV_PIECE_MORE)) {
        pskv_request_acknowledge(partition, arrival, 0);
        return true;
    }
    pskv_round *round = pskv_round_open(partition, key, chunk);
    admit(partition, round, arrival, is_new_push);
    if (newer_by == 0 && !is_new_push) /* it has created its rows once */
        round->requests[arrival->rank].flags |= PSKV_PIECE_PEEK;
    /* No answer could make needless the word that a part, or an invitation, is waiting for. */
    round->is_prompt |=
        (piece->flags & (PSKV_PIECE_PROMPT | PSKV_PIECE_MORE | PSKV_PIECE_DEFERRED)) != 0;
    pskv_round_advance(partition, round);
    /* While a round goes on gaining pushes, its answers are likely to come soon. */
    if (chunk->open)
        pskv_round_linger(partition, round,
                          pskv_request_has_pushed(&round->requests[arrival->rank]));
    return true;
}

bool pskv_request_take(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                       const pskv_arrival *arrival)
{
    uint32_t generation = arrival->piece.generation;
    if (generation < PSKV_MAX(chunk->generation, partition->attendance.roster.first_generation))
        return true;
    if (generation > chunk->generation && !begin_generation(partition, chunk, generation))
        return false;
    return take_in_generation(partition, key, chunk, arrival);
}
