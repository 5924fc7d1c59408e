/* The store of a table's chunk, and its charges. Private to this folder. */
#pragma once

#include "server/store/view.h"
#include "server/table/rows.h"

typedef struct table {
    pskv_chunk_store store;
    pskv_row_store *rows;
    uint32_t init_serial; /* of the last part of the first rows, and how that went */
    pskv_store_result init_result;
    pskv_load_mode load_mode; /* of the last PSKV_LOAD_KEY */
} table;

/* Lists of ids that lie alike, and a partial sum. */
typedef struct id_lists {
    pskv_terms terms;
    pskv_id_layout layout;
} id_lists;

/* Reserves `cost` for each new id of the lists, and for what `optimizer`, unless it is NULL, adds
 * to the state of the others. Call pskv_table_count_bytes after the work. */
void pskv_table_reserve(table *self, const id_lists *lists, size_t cost,
                        const pskv_optimizer *optimizer);
/* The same for one list, and the present cost of a row. */
void pskv_table_reserve_rows(table *self, const void *list, size_t size, pskv_id_layout layout);
/* Brings the charge to what the rows take, and says how the work on them went. */
pskv_store_result pskv_table_count_bytes(table *self);
/* Gives it no rows, and returns those that it had, or NULL. */
pskv_row_store *pskv_table_start_afresh(table *self);

/* load.c */
pskv_store_result pskv_table_load(pskv_chunk_store *store, const pskv_load *load);
/* queries.c: a store's reads and commands. `pinned` may be NULL. */
pskv_store_result pskv_table_read(table *self, const pskv_pinned_rows *pinned,
                                  const pskv_query *query, pskv_slice *answer);
pskv_store_result pskv_table_inspect(const table *self, const pskv_pinned_rows *pinned,
                                     pskv_command command, pskv_slice bytes, pskv_buffer **answer);
