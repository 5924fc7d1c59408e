/* A view of a table's chunk. Private to this folder. */
#pragma once

#include "server/table/chunk.h"
#include "server/table/pinned_candidates.h"
#include "server/table/pinned_rows.h"

typedef struct table_view {
    pskv_chunk_view view;
    pskv_pinned_rows rows;
    pskv_pinned_candidates candidates; /* but not for observers */
    pskv_bits chosen[2];               /* the rows, by selection */
    /* For a save. */
    pskv_instant instant;
    uint64_t oldest[2]; /* the greatest age of a candidate, by selection */
    uint64_t *removed;
    uint32_t measured_rows, measured_shards;
    /* For a backup. The rows that have been written are chosen no more. */
    uint64_t next_row, rows_left;
    uint32_t num_steps;
} table_view;

extern const pskv_view_kind pskv_table_view;
