/* An update can write the new value over the pushes that it has just read, while they are in the
 * cache, or where a worker has lent room for it. Such an echo is then the answer. One that lies in
 * a worker's shared memory needs no copy; of the others, one serves every worker. */
#include "server/partition/state.h"

static bool may_overwrite(const pskv_seat *seat)
{
    const pskv_buffer *owner = seat->bytes.owner;
    return (seat->flags & PSKV_PIECE_PULL) && owner->room && owner->size == seat->bytes.size;
}

static bool is_workers(const pskv_buffer *buffer)
{
    return buffer->transient || buffer->lent;
}

void pskv_echo_offer(pskv_round *round)
{
    /* A stale key's answer may wait, and must then show later updates. */
    if (round->key->spec.mode == PSKV_MODE_STALE)
        return;
    if (round->key->spec.coding.kind) /* its pushes have no room for the value */
        return;
    /* Any other rule reads the value, which is then in the cache itself. */
    pskv_rule rule = round->task.optimizer->rule;
    bool wants_common = rule == PSKV_RULE_NONE || rule == PSKV_RULE_ASSIGN;
    pskv_term *term = round->terms;
    for (uint32_t rank = round->first_rank; rank < round->end_rank; rank++) {
        const pskv_seat *seat = &round->seats[rank];
        if (seat->state != PSKV_SEAT_SUMMING)
            continue;
        if (may_overwrite(seat) && (is_workers(seat->bytes.owner) || wants_common)) {
            term->echo = seat->bytes.owner;
            wants_common &= is_workers(term->echo);
            round->task.echoing = round->terms;
        }
        term++;
    }
}

void pskv_echo_keep(pskv_round *round)
{
    if (!round->task.echoing)
        return;
    pskv_buffer *common = NULL;
    for (size_t i = 0; i < round->task.sum.num_terms; i++)
        if (round->terms[i].echo && !is_workers(round->terms[i].echo))
            common = round->terms[i].echo;
    const pskv_term *term = round->terms;
    for (uint32_t rank = round->first_rank; rank < round->end_rank; rank++) {
        pskv_seat *seat = &round->seats[rank];
        pskv_buffer *own = seat->state == PSKV_SEAT_SUMMING ? (term++)->echo : NULL;
        if (pskv_seat_has_pushed(seat))
            seat->echo = pskv_buffer_ref(own ? own : common);
    }
}
