#include "common/checkpoint/format1.h"

/* A restore turns the sixteen counts from here down into 14 uses, in each of the sectors. */
#define FIRST_USES 119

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

/* Nothing says which rows are in use, so most get nearly as many uses as eviction heeds. New rows
 * then take turns in the places of the last few, while the others have time to show whether they
 * are used. A piece has its rows as they first came, and an id that comes often comes early: so the
 * uses fall from first to last, for a restore into less room. */
static uint8_t uses_at(uint64_t row, uint64_t count)
{
    uint64_t step = row * PSKV_SECTORS / count;
    return step < PSKV_SECTORS - 1 ? (uint8_t)(FIRST_USES - step) : PSKV_UNKNOWN_USES;
}

void pskv_format1_make_up_uses(const pskv_saved_piece *piece, uint64_t first, size_t count,
                               uint8_t *uses)
{
    for (size_t i = 0; i < count; i++)
        uses[i] = uses_at(first + i, piece->count);
}
