#include "common/base/map.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/stable_hash.h"

/* The entry that holds the key, or the empty one where it would go. */
static pskv_map_entry *probe(const pskv_map *map, uint64_t hash, const void *key, size_t key_size)
{
    for (size_t i = hash;; i++) {
        pskv_map_entry *entry = &map->entries[i & (map->capacity - 1)];
        if (!entry->value || (entry->hash == hash && entry->key_size == key_size &&
                              memcmp(entry->key, key, key_size) == 0))
            return entry;
    }
}

void *pskv_map_get(const pskv_map *map, const void *key, size_t key_size)
{
    return map->count ? probe(map, pskv_hash(key, key_size), key, key_size)->value : NULL;
}

static void grow(pskv_map *map)
{
    pskv_map old = *map;
    map->capacity = PSKV_MAX(16, 2 * old.capacity);
    map->entries = pskv_memory_new(map->capacity, sizeof *map->entries);
    for (size_t i = 0; i < old.capacity; i++) {
        const pskv_map_entry *entry = &old.entries[i];
        if (entry->value)
            *probe(map, entry->hash, entry->key, entry->key_size) = *entry;
    }
    free(old.entries);
}

void pskv_map_put(pskv_map *map, const void *key, size_t key_size, void *value)
{
    if (2 * (map->count + 1) > map->capacity)
        grow(map);
    uint64_t hash = pskv_hash(key, key_size);
    *probe(map, hash, key, key_size) = (pskv_map_entry){hash, key, key_size, value};
    map->count++;
}

void *pskv_map_remove(pskv_map *map, const void *key, size_t key_size)
{
    if (!map->count)
        return NULL;
    pskv_map_entry *found = probe(map, pskv_hash(key, key_size), key, key_size);
    void *value = found->value;
    if (!value)
        return NULL;
    /* Moves later entries of the run into the hole where their probe would pass it. */
    size_t mask = map->capacity - 1, hole = (size_t)(found - map->entries);
    for (size_t i = (hole + 1) & mask; map->entries[i].value; i = (i + 1) & mask) {
        if (((i - map->entries[i].hash) & mask) >= ((i - hole) & mask)) {
            map->entries[hole] = map->entries[i];
            hole = i;
        }
    }
    map->entries[hole].value = NULL;
    map->count--;
    return value;
}

void *pskv_map_next(const pskv_map *map, size_t *cursor)
{
    while (*cursor < map->capacity) {
        void *value = map->entries[(*cursor)++].value;
        if (value)
            return value;
    }
    return NULL;
}

void pskv_map_clear(pskv_map *map)
{
    free(map->entries);
    *map = (pskv_map){0};
}
