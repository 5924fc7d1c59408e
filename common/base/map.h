/* The hash map: byte strings to pointers. Start from zeroes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct pskv_map_entry {
    uint64_t hash;
    const void *key;
    size_t key_size;
    void *value; /* NULL in an empty entry */
} pskv_map_entry;

typedef struct pskv_map {
    pskv_map_entry *entries;
    size_t capacity, count;
} pskv_map;

void *pskv_map_get(const pskv_map *map, const void *key, size_t key_size);
/* The key must be absent. Its bytes are borrowed until removed, so keep them inside `value`. */
void pskv_map_put(pskv_map *map, const void *key, size_t key_size, void *value);
/* Returns the value that was there, or NULL. */
void *pskv_map_remove(pskv_map *map, const void *key, size_t key_size);
/* Visits the values: start `*cursor` at 0, stop at NULL, and do not change the map meanwhile. */
void *pskv_map_next(const pskv_map *map, size_t *cursor);
/* Frees the map's own memory, not the values. */
void pskv_map_clear(pskv_map *map);
