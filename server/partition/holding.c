#include "server/partition/holding.h"

#include "common/base/clock.h"
#include "server/partition/parked.h"
#include "server/partition/round.h"

/* A receipt waits for the answer that would make it needless. That keeps workers that are nearly
 * in step together, and lets their bytes be summed where they arrived. It waits longer while the
 * server has other work, as the missing push is then likely to be behind that. */
#define IDLE_LINGER_US (4 * PSKV_MS)
#define BUSY_LINGER_US (24 * PSKV_MS)
/* Room for invitations may come free in another partition, which cannot say so. */
#define INVITE_AGAIN_US (2 * PSKV_MS)
/* What a push in parts is taken to need, as only its first part is known. */
#define UNKNOWN_BYTES ((uint64_t)1 << 30)

static void note_decision(pskv_partition *partition, const pskv_round *round,
                          pskv_decision_kind kind, uint32_t rank)
{
    if (!partition->account.has_backup)
        return;
    partition->decisions =
        pskv_memory_grow(partition->decisions, &partition->decisions_capacity,
                         partition->num_decisions + 1, sizeof *partition->decisions);
    partition->decisions[partition->num_decisions++] =
        (pskv_decision){kind, round->key->spec.id, round->chunk->store->chunk, rank};
}

static void tell(pskv_partition *partition, pskv_round *round, uint32_t rank, uint16_t flags)
{
    round->requests[rank].awaits_receipt = false;
    pskv_round_send(partition, round, rank, (pskv_piece){.flags = flags}, (pskv_slice){0});
}

/* A receipt lets the worker send more, so held bytes must no longer tie up its arena, nor a message
 * that is much larger than they are. Memory that it has lent stays lent. False if it failed. */
static bool copy_if_costly(pskv_partition *partition, pskv_slice *held)
{
    const pskv_buffer *owner = held->owner;
    if (!owner || owner->lent || (!owner->transient && owner->size <= 2 * held->size))
        return true;
    pskv_buffer *copy = pskv_buffer_copy(held->data, held->size);
    if (copy)
        pskv_round_hold(partition, held, pskv_slice_of(copy));
    return copy;
}

/* The receipt for a part is its answer. */
static void keep(pskv_partition *partition, pskv_round *round, uint32_t rank)
{
    pskv_request *request = &round->requests[rank];
    const uint8_t *before = request->bytes.data;
    if (!copy_if_costly(partition, &request->bytes) ||
        !copy_if_costly(partition, &request->query)) {
        pskv_partition_out_of_memory(partition, round->key);
        return;
    }
    if (!request->is_room_lent)
        pskv_slice_drop(&request->room);
    if (request->bytes.data != before)
        request->reply = NULL;
    request->is_kept = true;
    tell(partition, round, rank, request->state == PSKV_REQUEST_STAGING ? 0 : PSKV_PIECE_RECEIPT);
}

static bool has_pushed_bytes(const pskv_request *request)
{
    return request->state == PSKV_REQUEST_HELD || request->state == PSKV_REQUEST_STAGING;
}

static void defer(pskv_partition *partition, pskv_round *round, uint32_t rank)
{
    pskv_request *request = &round->requests[rank];
    if (request->state == PSKV_REQUEST_HELD)
        partition->pushed_bytes -= request->bytes.size;
    request->deferred_bytes = (uint32_t)request->bytes.size;
    pskv_round_hold(partition, &request->bytes, (pskv_slice){0});
    pskv_round_drop_query(partition, request);
    pskv_slice_drop(&request->optimizer);
    pskv_round_set_state(round, request, PSKV_REQUEST_DEFERRED);
    round->next_rank = round->num_ordered = round->first_held = 0;
    partition->deferrals++;
}

/* What the round's pushes that are yet to come will take; or 0 while some are not announced. */
static uint64_t bytes_to_come(const pskv_partition *partition, const pskv_round *round)
{
    uint64_t bytes = 1;
    for (uint32_t rank = round->next_rank; rank < partition->config->num_workers; rank++) {
        const pskv_request *request = &round->requests[rank];
        if (pskv_request_is_coming(request))
            bytes += request->flags & PSKV_PIECE_MORE ? UNKNOWN_BYTES : request->deferred_bytes;
        else if (round->key->spec.mode == PSKV_MODE_SYNC && !pskv_request_has_pushed(request) &&
                 !pskv_roster_is_absent(&partition->attendance, round->key, rank,
                                        round->chunk->generation))
            return 0;
    }
    return bytes;
}

/* Invites the pushes that are yet to come, if they are all that the round lacks. Those in parts
 * come one at a time, so that each can be summed before the next. False if it lacks only room. */
static bool invite(pskv_partition *partition, pskv_round *round)
{
    if (round->invited_bytes == 0) {
        uint64_t bytes = bytes_to_come(partition, round);
        if (bytes == 0 || !pskv_budget_invite(&partition->config->budget, bytes))
            return bytes == 0;
        round->invited_bytes = bytes;
    }
    for (uint32_t rank = round->next_rank; rank < partition->config->num_workers; rank++) {
        pskv_request *request = &round->requests[rank];
        if (!pskv_request_is_coming(request))
            continue;
        if (request->state == PSKV_REQUEST_DEFERRED && !request->is_invited)
            tell(partition, round, rank, PSKV_PIECE_INVITED);
        request->is_invited = true;
        if (request->flags & PSKV_PIECE_MORE)
            break;
    }
    return true;
}

/* A new partial sum takes memory that cannot be deferred, so a server that is short of room makes
 * one only in a round that is sure to end soon. */
static bool should_sum_ahead(const pskv_round *round, bool is_short)
{
    if (is_short && (round->partial.owner || round->invited_bytes > 0))
        return round->num_ordered >= (round->partial.owner ? 1 : 2);
    return !is_short && round->num_ordered >= PSKV_SUM_AHEAD_AT &&
           round->chunk->store->kind->sums_in_place;
}

/* Returns whether it deferred any. */
static bool send_receipts(pskv_partition *partition, pskv_round *round, bool is_short, bool is_due)
{
    bool deferred = false;
    for (uint32_t rank = 0; rank < partition->config->num_workers; rank++) {
        const pskv_request *request = &round->requests[rank];
        bool is_part = request->state == PSKV_REQUEST_STAGING;
        if (!request->awaits_receipt)
            continue;
        if (request->state == PSKV_REQUEST_DEFERRED) {
            tell(partition, round, rank,
                 request->is_invited ? PSKV_PIECE_INVITED : PSKV_PIECE_DEFERRED);
        } else if (!is_short || !has_pushed_bytes(request) || request->is_kept ||
                   request->is_invited || (round->invited_bytes > 0 && !is_part)) {
            if (is_due || is_part || (request->flags & PSKV_PIECE_PROMPT))
                keep(partition, round, rank);
        } else if (is_due || is_part) {
            defer(partition, round, rank);
            note_decision(partition, round, PSKV_DECIDED_TO_DEFER, rank);
            tell(partition, round, rank, PSKV_PIECE_DEFERRED);
            deferred = true;
        }
    }
    return deferred;
}

/* `is_due`: its receipts have lingered for long enough. */
static void review(pskv_partition *partition, pskv_round *round, bool is_due)
{
    bool decides = !partition->account.is_backup;
    pskv_account_publish(&partition->account);
    bool is_short = decides && pskv_budget_holds_too_much(&partition->config->budget);
    bool has_room = true;
    if (decides && (round->count[PSKV_REQUEST_DEFERRED] > 0 ||
                    (is_short && round->count[PSKV_REQUEST_STAGING] > 0)))
        has_room = invite(partition, round);
    if (decides && should_sum_ahead(round, is_short)) {
        pskv_round_sum_ordered(partition, round);
        note_decision(partition, round, PSKV_DECIDED_TO_SUM, 0);
    }
    if ((is_due || round->is_prompt) && send_receipts(partition, round, is_short, is_due))
        has_room = invite(partition, round);
    round->is_prompt = false;
    pskv_round_enqueue(round, has_room ? NULL : &partition->uninvited);
}

static uint64_t receipts_due_us(const pskv_partition *partition, uint64_t active_us)
{
    const pskv_round *oldest = TAILQ_FIRST(&partition->lingering);
    if (!oldest)
        return PSKV_NEVER;
    uint64_t since_us = oldest->lingering_since_us;
    return PSKV_MIN(PSKV_MAX(since_us, active_us) + IDLE_LINGER_US, since_us + BUSY_LINGER_US);
}

void pskv_holding_review(pskv_partition *partition, uint64_t active_us)
{
    pskv_round *round;
    while ((round = TAILQ_FIRST(&partition->uninvited)) &&
           (round->count[PSKV_REQUEST_DEFERRED] == 0 || invite(partition, round)))
        pskv_round_enqueue(round, NULL);
    while ((round = TAILQ_FIRST(&partition->to_review)))
        review(partition, round, false);
    while (receipts_due_us(partition, active_us) <= partition->now_us) {
        round = TAILQ_FIRST(&partition->lingering);
        TAILQ_REMOVE(&partition->lingering, round, linger_link);
        round->is_lingering = false;
        review(partition, round, true);
    }
    pskv_account_publish(&partition->account);
    pskv_parked_review(partition);
}

uint64_t pskv_holding_deadline(const pskv_partition *partition, uint64_t active_us)
{
    uint64_t due_us =
        PSKV_MIN(receipts_due_us(partition, active_us), pskv_parked_deadline(partition));
    return TAILQ_EMPTY(&partition->uninvited)
               ? due_us
               : PSKV_MIN(due_us, partition->now_us + INVITE_AGAIN_US);
}

bool pskv_holding_follow(pskv_partition *partition, pskv_decision decision)
{
    pskv_chunk *chunk =
        pskv_key_chunk(pskv_keys_find(&partition->keys, decision.key), decision.chunk);
    if (pskv_partition_lacks(partition, chunk))
        return true;
    pskv_round *round = chunk ? chunk->open : NULL;
    if (round && decision.kind == PSKV_DECIDED_TO_SUM && round->num_ordered > 0)
        pskv_round_sum_ordered(partition, round);
    else if (round && decision.kind == PSKV_DECIDED_TO_DEFER &&
             decision.rank < partition->config->num_workers &&
             has_pushed_bytes(&round->requests[decision.rank]))
        defer(partition, round, decision.rank);
    else
        return false;
    return true;
}

void pskv_holding_take_over(pskv_partition *partition)
{
    pskv_round *round;
    TAILQ_FOREACH (round, &partition->open, link) {
        for (uint32_t rank = 0; rank < partition->config->num_workers; rank++)
            round->requests[rank].is_kept = true;
        pskv_round_enqueue(round, &partition->to_review);
    }
}
