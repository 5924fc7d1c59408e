#include "common/base/id_set.h"

#include <stdlib.h>

bool pskv_id_set_init(pskv_id_set *set, size_t most)
{
    *set = (pskv_id_set){0};
    if (most > PSKV_MAX_IDS)
        return false;
    size_t capacity = 4;
    while (capacity < 2 * most)
        capacity *= 2;
    set->mask = capacity - 1;
    set->ids = malloc((most + 1) * sizeof *set->ids);
    set->slots = calloc(capacity, sizeof *set->slots);
    return set->ids && set->slots;
}

void pskv_id_set_clear(pskv_id_set *set)
{
    free(set->ids);
    free(set->slots);
    *set = (pskv_id_set){0};
}
