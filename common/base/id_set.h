/* Numbers the distinct row ids of one request from 0, in the order in which they first appear. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/random.h"

#define PSKV_MAX_IDS (UINT32_C(1) << 30)

typedef struct pskv_id_set {
    uint64_t *ids; /* by number */
    uint32_t count;
    uint32_t *slots; /* 1 + a number, or 0 */
    size_t mask;
} pskv_id_set;

/* For up to `most` ids, at most PSKV_MAX_IDS. False when memory is refused; clear it anyway. */
bool pskv_id_set_init(pskv_id_set *set, size_t most);
void pskv_id_set_clear(pskv_id_set *set);

/* The id's number. It is new if that equals the count before the call. */
static inline uint32_t pskv_id_set_add(pskv_id_set *set, uint64_t id)
{
    for (size_t at = pskv_mix(id);; at++) {
        uint32_t *slot = &set->slots[at & set->mask];
        if (*slot == 0) {
            set->ids[set->count] = id;
            *slot = ++set->count;
        }
        if (set->ids[*slot - 1] == id)
            return *slot - 1;
    }
}
