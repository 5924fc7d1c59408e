/* One update of a table's chunk: its rule, applied to the total of each id that it names. */
#pragma once

#include "server/store/store.h"
#include "server/table/rows.h"

/* False, with nothing changed, if the totals were to be checked and are not finite. */
bool pskv_rows_update(pskv_row_store *store, const pskv_kernels *kernels,
                      const pskv_update *update);
