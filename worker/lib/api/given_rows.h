/* Checking rows that are to be stored as they are. It reads all of them, so hold no lock. */
#pragma once

#include <stdbool.h>

#include "pskv.h"

/* Refuses an id that is repeated, and an element that the table's `dtype` would make infinite; or
 * with `must_be_finite`, one that is so already. NULL ids stand for 0, 1, 2 and so on. `what` names
 * the values in a message. */
pskv_status pskv_given_rows_check(const pskv_row_item *rows, pskv_dtype dtype, bool must_be_finite,
                                  const char *what, pskv_error *error);
