#include "worker/lib/core/sit_out.h"

#include <stdlib.h>
#include <string.h>

void pskv_sit_outs_list(pskv_sit_outs *self, const pskv_known_key *key)
{
    if (!pskv_sit_outs_are_needed(self))
        return;
    for (uint32_t chunk = 0; chunk < PSKV_MIN(key->spec.num_chunks, self->links->num_partitions);
         chunk++) {
        pskv_sit_out *own =
            &self->partitions[pskv_key_partition(&key->spec, chunk, self->links->num_partitions)];
        own->listed_keys = pskv_memory_grow(own->listed_keys, &own->listed_keys_capacity,
                                            own->num_listed_keys + 1, sizeof(uint32_t));
        own->listed_keys[own->num_listed_keys++] = key->spec.id;
    }
}

/* Sends the partition's list of keys, and empties it. */
static void send_list(pskv_sit_outs *self, uint32_t partition, pskv_data_type type, bool closing)
{
    pskv_sit_out *own = &self->partitions[partition];
    pskv_buffer *ids = pskv_buffer_small(own->num_listed_keys * sizeof(uint32_t));
    if (ids->size > 0)
        memcpy(ids->data, own->listed_keys, ids->size);
    own->num_listed_keys = 0;
    pskv_data data = {
        .type = type,
        .number = ++own->number,
        .generation = self->context->generation,
        .closing = closing,
        .payload = pskv_slice_of(ids),
    };
    pskv_message_free(own->unanswered);
    own->unanswered = pskv_links_encode(self->links, partition, &data);
    pskv_buffer_unref(ids);
    pskv_sit_outs_resend(self, partition);
}

void pskv_sit_outs_take_answer(pskv_sit_outs *self, uint32_t partition, uint64_t number)
{
    pskv_sit_out *own = &self->partitions[partition];
    if (!own->unanswered || number != own->number)
        return;
    pskv_message_free(own->unanswered);
    own->unanswered = NULL;
    self->context->progress++;
    self->context->due.data |= own->num_listed_keys > 0;
}

void pskv_sit_outs_begin(pskv_sit_outs *self, bool closing)
{
    if (!pskv_sit_outs_are_needed(self))
        return;
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++)
        send_list(self, partition, PSKV_SIT_OUT, closing);
}

void pskv_sit_outs_flush(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++) {
        const pskv_sit_out *own = &self->partitions[partition];
        if (own->num_listed_keys > 0 && !own->unanswered &&
            self->links->of_partition[partition]->up)
            send_list(self, partition, PSKV_SIT_OUT_KEYS, false);
    }
}

void pskv_sit_outs_resend(pskv_sit_outs *self, uint32_t partition)
{
    if (self->partitions[partition].unanswered)
        pskv_links_send(self->links, pskv_message_joined(self->partitions[partition].unanswered));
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
}

void pskv_sit_outs_clear(pskv_sit_outs *self)
{
    for (uint32_t partition = 0; partition < self->links->num_partitions; partition++) {
        pskv_message_free(self->partitions[partition].unanswered);
        free(self->partitions[partition].listed_keys);
    }
    free(self->partitions);
}
