/* Removing the rows and candidates that have outlived their table's ttl. Whoever looks one up
 * checks its age, so no result depends on when this gets to it. It goes round all of them several
 * times in each ttl, a few with each request, and so does the same in a backup. */
#pragma once

#include "common/wire/command.h"
#include "server/table/rows.h"

/* Moves to another version, at which more may have expired. An update ends with the next. */
void pskv_expiry_advance(pskv_row_store *store, uint64_t version);
/* Each does work in proportion to a request for `num_ids`: the first what is due, and the second as
 * much as it may, since room is short. */
void pskv_expiry_keep_pace(pskv_row_store *store, size_t num_ids);
void pskv_expiry_hurry(pskv_row_store *store, size_t num_ids);

/* Counts some more of what has not expired, and changes nothing. `pinned`, which has no
 * candidates, may be NULL. */
void pskv_expiry_count(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                       pskv_count_cursor *cursor);
