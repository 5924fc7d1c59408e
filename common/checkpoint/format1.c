#include "common/checkpoint/format1.h"

#define LEAST_PROTECTING_USES 16 /* so a sixteenth of the rows have fewer */

void pskv_format1_upgrade(json_t *key)
{
    json_t *table = json_object_get(key, "table");
    if (!table)
        return;
    json_object_set_new(table, "min_count", json_integer(1));
    json_object_set_new(table, "ttl", json_integer(0));
    json_object_set_new(table, "missing", json_string("init"));
    json_array_append_new(json_object_get(key, "arrays"), json_string("uses"));
}

/* Nothing says which rows are in use, so most get more uses than eviction heeds. New rows then take
 * turns in the places of the last few, while the others have time to show whether they are used. A
 * piece has its rows as they first came, and an id that comes often comes early: so the uses fall
 * from first to last, for a restore into less room. */
static uint8_t uses_at(uint64_t row, uint64_t count)
{
    uint8_t uses = (uint8_t)(PSKV_MOST_USES - row * (PSKV_MOST_USES + 1) / count);
    return uses < LEAST_PROTECTING_USES ? PSKV_UNKNOWN_USES : uses;
}

void pskv_format1_make_up_uses(const pskv_saved_piece *piece, uint64_t first, size_t count,
                               uint8_t *uses)
{
    for (size_t i = 0; i < count; i++)
        uses[i] = uses_at(first + i, piece->count);
}
