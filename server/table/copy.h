/* Copying a view of a table's chunk to a backup. Rows keep their numbers and their uses, and those
 * that have expired come too, so that the backup goes on to evict and to refuse the same ones. */
#pragma once

#include "server/table/view.h"

/* As the view is pinned, and as it is cleared. */
void pskv_table_begin_copy(table_view *self, pskv_row_store *store);
void pskv_table_end_copy(const table_view *self, pskv_row_store *store);

bool pskv_table_write_copy(pskv_chunk_view *view, pskv_codec *codec);
void pskv_table_take_copy(pskv_chunk_store *store, pskv_codec *codec);
