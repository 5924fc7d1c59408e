#include "worker/lib/core/served.h"

#include "common/base/memory.h"

static void report(const pskv_checkpoints_read *self, pskv_channel *channel)
{
    pskv_buffer *older = pskv_buffer_small(self->num_uses * sizeof(uint32_t));
    size_t count = 0;
    for (size_t i = 0; i < self->num_uses; i++)
        if (self->uses[i].number < self->latest)
            ((uint32_t *)older->data)[count++] = self->uses[i].number;
    pskv_channel_send(channel,
                      &(pskv_control){PSKV_READING, .served.number = self->latest,
                                      .payload = {older, older->data, count * sizeof(uint32_t)}});
    pskv_buffer_unref(older);
}

void pskv_checkpoints_read_move_on(pskv_checkpoints_read *self, pskv_channel *channel,
                                   uint32_t number)
{
    self->latest = PSKV_MAX(self->latest, number);
    report(self, channel);
}

static pskv_checkpoint_use *use_of(pskv_checkpoints_read *self, uint32_t number)
{
    for (size_t i = 0; i < self->num_uses; i++)
        if (self->uses[i].number == number)
            return &self->uses[i];
    self->uses =
        pskv_memory_grow(self->uses, &self->capacity, self->num_uses + 1, sizeof *self->uses);
    self->uses[self->num_uses] = (pskv_checkpoint_use){.number = number};
    return &self->uses[self->num_uses++];
}

uint32_t pskv_checkpoints_read_hold(pskv_checkpoints_read *self, uint32_t number)
{
    number = number ? number : self->latest;
    if (number > 0)
        use_of(self, number)->count++;
    return number;
}

void pskv_checkpoints_read_let_go(pskv_checkpoints_read *self, pskv_channel *channel,
                                  uint32_t number)
{
    pskv_checkpoint_use *use = number > 0 ? use_of(self, number) : NULL;
    if (!use || --use->count > 0)
        return;
    *use = self->uses[--self->num_uses];
    if (number < self->latest)
        report(self, channel);
}
