/* The jobs that this process has joined as a worker. A worker joins once, and a second try would
 * wait for a scheduler that has left, or take the place of the first. Any thread may call these. */
#pragma once

#include "common/config/settings.h"

typedef struct pskv_joined pskv_joined;

/* Refuses a worker's second store in the job that `settings` describe: under the launcher, also
 * if an earlier process had the first. */
pskv_status pskv_joined_check(const pskv_settings *settings, pskv_error *error);
/* Notes a store that has joined. Give the result to pskv_joined_end, once. */
pskv_joined *pskv_joined_add(const pskv_settings *settings, uint32_t rank);
/* The store has closed, or else failed. */
void pskv_joined_end(pskv_joined *joined, bool closed);
