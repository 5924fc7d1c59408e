/* The state file: a heading, a whole record of the scheduler, then those of its changes. Each has
 * its size and its SHA-256 before it. When the changes outgrow the first, a new file takes its
 * place. Only the version of pskv that wrote it reads it, so the records are free to change. */
#pragma once

#include "scheduler/scheduler.h"

typedef struct pskv_journal pskv_journal;

/* Recovers the job in `core`, which is new, if the file exists. Borrows `path` and `core`. */
pskv_status pskv_journal_open(const char *path, pskv_scheduler *core, pskv_journal **journal,
                              pskv_error *error);
/* Makes the core's state durable. After a failure the file is gone, and nothing more is written. */
pskv_status pskv_journal_commit(pskv_journal *journal, pskv_error *error);
/* Removes the file, as the job is over. Accepts NULL. */
void pskv_journal_close(pskv_journal *journal);
