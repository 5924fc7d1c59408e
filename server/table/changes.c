#include "server/table/changes.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

/* It keeps a removed id for each so many that the chunk has, and a few more. */
#define IDS_PER_REMOVAL 4
#define FEW_REMOVALS 64

void pskv_changes_forget(pskv_changes *self)
{
    pskv_bits_clear(&self->same);
    for (size_t i = 0; i < PSKV_BASELINES; i++)
        pskv_bits_clear(&self->baselines[i].same);
    free(self->removed);
    *self = (pskv_changes){.lapses = self->lapses + 1};
}

static size_t most_removed(uint64_t num_ids)
{
    return num_ids / IDS_PER_REMOVAL + FEW_REMOVALS;
}

void pskv_changes_note_removal(pskv_changes *self, uint64_t id, uint64_t num_ids)
{
    if (self->num_removed >= most_removed(num_ids))
        pskv_changes_forget(self);
    if (!self->same.words)
        return;
    self->removed =
        pskv_memory_grow(self->removed, &self->capacity, self->num_removed + 1, sizeof id);
    self->removed[self->num_removed++] = id;
    self->removals++;
}

static void copy_bit(pskv_bits *bits, uint32_t from, uint32_t to)
{
    if (pskv_bits_get(*bits, from))
        pskv_bits_set(bits, to);
    else
        pskv_bits_unset(*bits, to);
}

void pskv_changes_note_move(pskv_changes *self, uint32_t from, uint32_t to)
{
    copy_bit(&self->same, from, to);
    for (size_t i = 0; i < PSKV_BASELINES; i++)
        copy_bit(&self->baselines[i].same, from, to);
}

void pskv_changes_pin(pskv_changes *self, pskv_instant *instant)
{
    for (size_t i = 0; i < PSKV_BASELINES; i++)
        pskv_bits_keep(self->baselines[i].same, self->same, true);
    pskv_bits_fill(&self->same, instant->num_rows);
    instant->removals = self->removals;
    instant->lapses = self->lapses;
}

/* A baseline that is far behind goes, before it makes the others lose track with it. */
void pskv_changes_commit(pskv_changes *self, uint32_t baseline, const pskv_instant *instant)
{
    if (instant->lapses != self->lapses)
        return;
    self->baselines[baseline].instant = *instant;
    pskv_bits_fill(&self->baselines[baseline].same, instant->num_rows);
    size_t needed = 0;
    for (pskv_baseline *each = self->baselines; each < self->baselines + PSKV_BASELINES; each++) {
        if (instant->removals - each->instant.removals > most_removed(instant->num_rows) / 2)
            pskv_bits_clear(&each->same);
        if (each->same.words)
            needed = PSKV_MAX(needed, self->removals - each->instant.removals);
    }
    if (needed > 0)
        memmove(self->removed, self->removed + self->num_removed - needed,
                needed * sizeof(uint64_t));
    self->num_removed = needed;
}
