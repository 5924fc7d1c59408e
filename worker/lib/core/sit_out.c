#include "worker/lib/core/sit_out.h"

#include <stdlib.h>
#include <string.h>

void pskv_sit_outs_list(pskv_sit_outs *self, const pskv_known_key *key)
{
    if (!pskv_sit_outs_are_needed(self))
        return;
    for (uint32_t chunk = 0; chunk < key->spec.spread; chunk++, self->num_listed++) {
        pskv_sit_out *own =
            &self->partitions[pskv_key_partition(&key->spec, chunk, self->links->num_partitions)];
        own->listed_keys = pskv_memory_grow(own->listed_keys, &own->listed_keys_capacity,
                                            own->num_listed_keys + 1, sizeof(uint32_t));
        own->listed_keys[own->num_listed_keys++] = key->spec.id;
    }
}

/* Sends the partition's list of keys, and empties it. */
static void send_list(pskv_sit_outs *self, uint32_t partition, pskv_sit_out_kind kind)
{
    pskv_sit_out *own = &self->partitions[partition];
    self->num_unanswered += !own->unanswered;
    pskv_buffer_unref(own->unanswered);
    own->unanswered = pskv_memory_must_have(
        pskv_buffer_copy(own->listed_keys, own->num_listed_keys * sizeof(uint32_t)));
    self->num_listed -= own->num_listed_keys;
    own->num_listed_keys = 0;
    own->piece = (pskv_piece){.chunk = partition,
                              .generation = self->context->generation,
                              .round = own->piece.round + 1,
                              .flags = PSKV_PIECE_SIT_OUT,
                              .detail = kind};
    pskv_sit_outs_resend(self, partition);
}

void pskv_sit_outs_take_answer(pskv_sit_outs *self, uint32_t partition, uint64_t number)
{
    pskv_sit_out *own =
        partition < self->links->num_partitions ? &self->partitions[partition] : NULL;
    if (!own || !own->unanswered || number != own->piece.round)
        return;
    pskv_buffer_unref(own->unanswered);
    own->unanswered = NULL;
    self->num_unanswered--;
    self->context->progress++;
    self->context->due.data |= own->num_listed_keys > 0;
}

void pskv_sit_outs_begin(pskv_sit_outs *self, bool closing)
{
    if (!pskv_sit_outs_are_needed(self))
        return;
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++)
        send_list(self, partition, closing ? PSKV_SITS_OUT_FOR_GOOD : PSKV_SITS_OUT_GENERATION);
}

void pskv_sit_outs_flush(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions && self->num_listed > 0;
         partition++) {
        const pskv_sit_out *own = &self->partitions[partition];
        if (own->num_listed_keys > 0 && !own->unanswered &&
            self->links->of_partition[partition]->up)
            send_list(self, partition, PSKV_SITS_OUT_KEYS);
    }
}

void pskv_sit_outs_resend(pskv_sit_outs *self, uint32_t partition)
{
    const pskv_sit_out *own = &self->partitions[partition];
    pskv_link *link = self->links->of_partition[partition];
    if (!own->unanswered || !link->up)
        return;
    pskv_builder_add_request(&link->requests, own->piece, pskv_slice_of(own->unanswered),
                             &(pskv_request_extras){.partition = partition});
    self->context->due.data = true;
}

bool pskv_sit_outs_are_told(const pskv_sit_outs *self, uint32_t partition)
{
    const pskv_sit_out *own = &self->partitions[partition];
    return !own->unanswered && own->num_listed_keys == 0;
}

void pskv_sit_outs_end(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++)
        self->partitions[partition].num_listed_keys = 0;
    self->num_listed = 0;
}

void pskv_sit_outs_clear(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++) {
        pskv_buffer_unref(self->partitions[partition].unanswered);
        free(self->partitions[partition].listed_keys);
    }
    free(self->partitions);
}
