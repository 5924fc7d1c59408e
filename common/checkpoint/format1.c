#include "common/checkpoint/format1.h"

#include <string.h>

#define LEAST_PROTECTING_USES 16 /* so a sixteenth of the rows have fewer */

void pskv_format1_upgrade(json_t *keys)
{
    for (size_t i = 0; i < json_array_size(keys); i++) {
        json_t *table = json_object_get(json_array_get(keys, i), "table");
        json_t *arrays = json_object_get(json_array_get(keys, i), "arrays");
        if (!table)
            continue;
        json_object_set_new(table, "min_count", json_integer(1));
        json_object_set_new(table, "ttl", json_integer(0));
        json_object_set_new(table, "missing", json_string("init"));
        json_array_append_new(arrays, json_string("uses"));
        json_array_append_new(arrays, json_string("dropped"));
    }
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

void pskv_format1_make_up(const pskv_saved_piece *piece, pskv_array array, uint64_t first,
                          size_t count, void *data)
{
    if (array == PSKV_ARRAY_DROPPED)
        memset(data, 0, count * sizeof(pskv_dropped_rows));
    for (size_t i = 0; array == PSKV_ARRAY_USES && i < count; i++)
        ((uint8_t *)data)[i] = uses_at(first + i, piece->count);
}
