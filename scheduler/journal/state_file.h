/* The file that keeps the journal: a heading, a whole entry, then entries of changes, each after
 * its size and SHA-256. When the changes outgrow the first entry, a new file takes its place. Only
 * the version of pskv that wrote the file reads it, so the entries' format is free to change. */
#pragma once

#include "scheduler/journal/journal.h"

typedef struct pskv_state_file pskv_state_file;

/* If the file exists, recovers the job into `journal`, which is borrowed from a new scheduler. */
pskv_status pskv_state_file_open(const char *path, pskv_journal *journal, pskv_state_file **self,
                                 pskv_error *error);
void pskv_state_file_take_entry(pskv_state_file *self);
/* Makes the entry that was taken durable. It does not touch the scheduler, so another thread may
 * call it. After a failure the file is gone, and can only be closed. */
pskv_status pskv_state_file_write(pskv_state_file *self, pskv_error *error);
/* Removes the file, as the job is over. Accepts NULL. */
void pskv_state_file_close(pskv_state_file *self);
