/* Copying a table's rows to a backup, in steps, while they are in use. They keep their numbers and
 * their heat, so that the backup goes on to evict the same ones. */
#pragma once

#include "server/store/store.h"
#include "server/table/rows.h"

/* Writes some of the rows that are new or have changed since they were last written. */
void pskv_rows_write_copy(pskv_codec *codec, pskv_row_store *store, pskv_copy_progress *progress);
void pskv_rows_read_copy(pskv_codec *codec, pskv_row_store *store);
