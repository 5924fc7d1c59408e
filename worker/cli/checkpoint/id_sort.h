/* Sorting rows by their ids, in time that grows with their number however the ids are spread. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Where a row's values are: its block, and its number in that. */
typedef struct pskv_row_place {
    uint32_t block, row;
} pskv_row_place;

typedef struct pskv_placed_id {
    uint64_t id;
    pskv_row_place place;
} pskv_placed_id;

/* `spare` has room for `count` too, and is overwritten. */
void pskv_id_sort(pskv_placed_id *ids, pskv_placed_id *spare, size_t count);
