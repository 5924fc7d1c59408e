#include "common/base/id_set.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"

#define IDS_AT_ONCE 256
/* While the slots fit in the cache, more of them save more time in collisions than they cost. */
#define MOST_ROOMY_IDS ((size_t)32 << 10)

static size_t count_slots(size_t most)
{
    size_t wanted = 2 * most + 2 * PSKV_MIN(most, MOST_ROOMY_IDS), count = 4;
    while (count < wanted && count < 2 * (size_t)PSKV_MAX_IDS)
        count *= 2;
    return count;
}

size_t pskv_id_set_bytes(size_t most)
{
    return (most + 1) * sizeof(uint64_t) + count_slots(most) * sizeof(uint32_t);
}

void pskv_id_set_init_in(pskv_id_set *set, void *memory, size_t most)
{
    set->ids = memory;
    set->slots = (uint32_t *)(set->ids + most + 1);
    pskv_id_set_reset(set, most);
}

bool pskv_id_set_init(pskv_id_set *set, size_t most)
{
    *set = (pskv_id_set){0};
    void *memory = most <= PSKV_MAX_IDS ? malloc(pskv_id_set_bytes(most)) : NULL;
    if (memory)
        pskv_id_set_init_in(set, memory, most);
    return memory;
}

void pskv_id_set_reset(pskv_id_set *set, size_t most)
{
    set->count = 0;
    set->mask = count_slots(most) - 1;
    memset(set->slots, 0, (set->mask + 1) * sizeof *set->slots);
}

void pskv_id_set_clear(pskv_id_set *set)
{
    free(set->ids);
    *set = (pskv_id_set){0};
}

/* Whether an id is new cannot be foreseen, so only a collision takes a branch. Each id is put after
 * the last, where an empty slot finds it. */
static void add_hashed(pskv_id_set *set, const uint64_t *ids, size_t count, uint32_t *numbers)
{
    pskv_id_set own = *set;
    for (size_t i = 0; i < count; i++) {
        size_t at = (size_t)numbers[i] - 1;
        uint32_t number, is_new;
        own.ids[own.count] = ids[i];
        do {
            uint32_t slot = own.slots[++at & own.mask];
            is_new = slot == 0;
            number = slot - 1 + (-is_new & (own.count + 1));
        } while (own.ids[number] != ids[i]);
        own.slots[at & own.mask] = number + 1;
        own.count += is_new;
        numbers[i] = number;
    }
    set->count = own.count;
}

/* Ids are read and hashed in a loop of their own, where none waits for the one before it. */
void pskv_id_set_add_all(pskv_id_set *set, const void *ids, pskv_id_layout layout, size_t count,
                         uint32_t *numbers)
{
    uint64_t some[IDS_AT_ONCE];
    for (size_t first = 0; first < count; first += IDS_AT_ONCE) {
        size_t size = PSKV_MIN(count - first, IDS_AT_ONCE);
        for (size_t i = 0; i < size; i++) {
            pskv_memory_prefetch_next_page((const uint8_t *)ids + (first + i) * layout.stride);
            some[i] = pskv_id_at(ids, layout, first + i);
            numbers[first + i] = (uint32_t)pskv_mix(some[i]);
        }
        add_hashed(set, some, size, numbers + first);
    }
}

void pskv_id_set_find_all(const pskv_id_set *set, const uint64_t *ids, size_t count,
                          uint32_t *numbers)
{
    for (size_t i = 0; i < count; i++) {
        size_t at = (uint32_t)pskv_mix(ids[i]);
        uint32_t slot;
        __builtin_prefetch(&set->slots[pskv_mix(ids[PSKV_MIN(i + 16, count - 1)]) & set->mask]);
        while ((slot = set->slots[at & set->mask]) && set->ids[slot - 1] != ids[i])
            at++;
        numbers[i] = slot ? slot - 1 : set->count;
    }
}
