#include "server/idle_sit_outs.h"

/* A backup would have to have the sit-out before it is answered. */
static bool are_all_idle(const pskv_turns *turns)
{
    const pskv_copy *copy;
    TAILQ_FOREACH (copy, &turns->copies, link)
        if (!pskv_turns_is_idle(copy) || !copy->is_primary || copy->replica.primary ||
            copy->for_disk || !TAILQ_EMPTY(&copy->replica.partition->open))
            return false;
    return true;
}

bool pskv_idle_sit_outs_keep(pskv_idle_sit_outs *self, const pskv_turns *turns,
                             const pskv_data *batch)
{
    pskv_piece piece = batch->num_pieces == 1 ? pskv_data_piece(batch, 0) : (pskv_piece){0};
    if (!(piece.flags & PSKV_PIECE_SIT_OUT) || piece.detail == PSKV_SITS_OUT_KEYS || piece.bytes)
        return false;
    self->is_idle = self->is_idle || are_all_idle(turns);
    pskv_piece *kept = &self->by_rank[batch->sender.rank];
    if (self->is_idle && piece.round > kept->round) {
        *kept = piece;
        self->has_any = true;
    }
    return self->is_idle;
}

void pskv_idle_sit_outs_hand_on(pskv_idle_sit_outs *self, const pskv_turns *turns,
                                uint32_t num_workers)
{
    for (uint32_t rank = 0; self->has_any && rank < num_workers; rank++) {
        if (!self->by_rank[rank].flags)
            continue;
        const pskv_copy *copy;
        TAILQ_FOREACH (copy, &turns->copies, link)
            pskv_partition_sit_out(copy->replica.partition, rank, &self->by_rank[rank],
                                   (pskv_slice){0});
        self->by_rank[rank] = (pskv_piece){0};
    }
    self->is_idle = self->has_any = false;
}
