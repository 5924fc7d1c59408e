/* Reading a chunk's rows: those of some ids, or all of them in steps. */
#pragma once

#include "common/tensor/kernels.h"
#include "common/wire/command.h"
#include "server/table/rows.h"

/* Writes the rows of a query's `count` ids. Unless `is_use` it changes nothing; otherwise it
 * creates the missing rows, if the table has no min_count. */
void pskv_rows_read(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                    size_t count, bool is_use, uint8_t *out);
/* The same for the rows as they were pinned, with an index. It changes nothing. */
void pskv_rows_read_pinned(pskv_row_store *store, const pskv_pinned_rows *pinned,
                           const pskv_kernels *kernels, const uint8_t *ids, size_t count,
                           uint8_t *out);

/* The answer to a PSKV_COMMAND_SCAN, which is the caller's. NULL when memory is refused. `pinned`
 * may be NULL. */
pskv_buffer *pskv_rows_scan(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                            const pskv_kernels *kernels, pskv_scan_cursor cursor);
