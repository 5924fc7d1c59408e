#include "common/checkpoint/format1.h"

#include <string.h>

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

/* A piece has its rows in the order in which they first came, and an id that comes often comes
 * early. So the first half of them get one use, the first quarter two, and so on. */
void pskv_format1_make_up(const pskv_saved_piece *piece, pskv_array array, uint64_t first,
                          size_t count, void *data)
{
    if (array == PSKV_ARRAY_DROPPED)
        memset(data, 0, count * sizeof(pskv_dropped_rows));
    for (size_t i = 0; array == PSKV_ARRAY_USES && i < count; i++)
        ((uint8_t *)data)[i] = (uint8_t)(63 - __builtin_clzll(piece->count / (first + i + 1)));
}
