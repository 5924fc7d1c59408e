/* Numbers the distinct row ids of one request from 0, in the order in which they first appear. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/id_layout.h"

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
/* The same in the caller's memory, of so many bytes and aligned for ids. Do not clear it. */
size_t pskv_id_set_bytes(size_t most);
void pskv_id_set_init_in(pskv_id_set *set, void *memory, size_t most);

/* Empties it, for up to `most` ids, which are no more than it was made for. */
void pskv_id_set_reset(pskv_id_set *set, size_t most);

/* Adds `count` ids, and writes their numbers. An id is new if its number equals the set's count
 * just before it. */
void pskv_id_set_add_all(pskv_id_set *set, const void *ids, pskv_id_layout layout, size_t count,
                         uint32_t *numbers);

static inline uint32_t pskv_id_set_add(pskv_id_set *set, uint64_t id)
{
    uint32_t number;
    pskv_id_set_add_all(set, &id, PSKV_ARRAY_OF_IDS, 1, &number);
    return number;
}

/* Writes the numbers of `count` ids, and the set's count for one that it does not have. */
void pskv_id_set_find_all(const pskv_id_set *set, const uint64_t *ids, size_t count,
                          uint32_t *numbers);
