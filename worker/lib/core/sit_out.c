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

/* Makes the partition's next piece of its list of keys, and empties that. */
static void prepare(pskv_sit_outs *self, uint32_t partition, pskv_sit_out_kind kind)
{
    pskv_sit_out *own = &self->partitions[partition];
    self->num_unanswered += !own->is_unanswered;
    own->is_unanswered = true;
    pskv_slice_drop(&own->keys);
    if (own->num_listed_keys > 0)
        own->keys = pskv_slice_of(pskv_memory_must_have(
            pskv_buffer_copy(own->listed_keys, own->num_listed_keys * sizeof(uint32_t))));
    self->num_listed -= own->num_listed_keys;
    own->num_listed_keys = 0;
    own->piece = (pskv_piece){.generation = self->context->generation,
                              .round = self->number,
                              .flags = PSKV_PIECE_SIT_OUT,
                              .detail = kind};
}

static void send_on(pskv_sit_outs *self, pskv_link *link, const pskv_sit_out *own,
                    uint32_t partition)
{
    if (!own->is_unanswered || !link->up)
        return;
    pskv_builder_add_request(&link->requests, own->piece, own->keys,
                             &(pskv_request_extras){.partition = partition});
    self->context->due.data = true;
}

static void take_answer(pskv_sit_outs *self, pskv_sit_out *own, uint64_t number)
{
    if (!own->is_unanswered || number != own->piece.round)
        return;
    own->is_unanswered = false;
    pskv_slice_drop(&own->keys);
    self->num_unanswered--;
    self->context->progress++;
    self->context->due.data |= own->num_listed_keys > 0;
}

void pskv_sit_outs_take_answer(pskv_sit_outs *self, const pskv_link *link, uint32_t partition,
                               uint64_t number)
{
    const pskv_links *links = self->links;
    if (partition < links->num_partitions)
        take_answer(self, &self->partitions[partition], number);
    for (uint32_t i = 0; partition == PSKV_ALL_PARTITIONS && i < links->num_partitions; i++)
        if (links->of_partition[i] == link)
            take_answer(self, &self->partitions[i], number);
}

void pskv_sit_outs_begin(pskv_sit_outs *self, bool closing)
{
    if (!pskv_sit_outs_are_needed(self))
        return;
    const pskv_links *links = self->links;
    /* With replicas partitions move, so a server might answer for others than were meant. */
    bool is_for_all = self->num_listed == 0 && self->context->member.welcome.replicas == 1;
    self->number++;
    for (uint32_t partition = 0; partition < links->num_partitions; partition++) {
        prepare(self, partition, closing ? PSKV_SITS_OUT_FOR_GOOD : PSKV_SITS_OUT_GENERATION);
        if (!is_for_all)
            pskv_sit_outs_resend(self, partition);
    }
    for (uint32_t server = 0; is_for_all && server < links->num_links; server++)
        send_on(self, &links->all[server], self->partitions, PSKV_ALL_PARTITIONS);
}

void pskv_sit_outs_flush(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions && self->num_listed > 0;
         partition++) {
        const pskv_sit_out *own = &self->partitions[partition];
        if (own->num_listed_keys > 0 && !own->is_unanswered &&
            self->links->of_partition[partition]->up) {
            self->number++;
            prepare(self, partition, PSKV_SITS_OUT_KEYS);
            pskv_sit_outs_resend(self, partition);
        }
    }
}

void pskv_sit_outs_resend(pskv_sit_outs *self, uint32_t partition)
{
    send_on(self, self->links->of_partition[partition], &self->partitions[partition], partition);
}

bool pskv_sit_outs_are_told(const pskv_sit_outs *self, uint32_t partition)
{
    const pskv_sit_out *own = &self->partitions[partition];
    return !own->is_unanswered && own->num_listed_keys == 0;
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
        pskv_slice_drop(&self->partitions[partition].keys);
        free(self->partitions[partition].listed_keys);
    }
    free(self->partitions);
}
