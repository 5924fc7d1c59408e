/* The state file: a heading, a whole entry of the scheduler, then those of its changes. Each has
 * its size and its SHA-256 before it. When the changes outgrow the first, a new file takes its
 * place. Only the version of pskv that wrote it reads it, so the entries are free to change. */
#pragma once

#include "scheduler/journal/journal.h"

typedef struct pskv_state_file pskv_state_file;

/* Recovers the job in `journal`, which is new, if the file exists. Borrows `path` and `journal`. */
pskv_status pskv_state_file_open(const char *path, pskv_journal *journal, pskv_state_file **self,
                                 pskv_error *error);
/* Makes the journal's state durable. After a failure the file is gone, and nothing more is written.
 */
pskv_status pskv_state_file_commit(pskv_state_file *self, pskv_error *error);
/* Removes the file, as the job is over. Accepts NULL. */
void pskv_state_file_close(pskv_state_file *self);
