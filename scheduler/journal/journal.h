/* The journal: entries of bytes from which another scheduler can recover the job. The first entry
 * is the whole state, and each later one has what changed. */
#pragma once

#include "scheduler/sync/collective.h"
#include "scheduler/sync/deadlock.h"
#include "scheduler/sync/serving.h"

#define PSKV_JOURNAL_DAMAGED                                                                       \
    "it is damaged, so the job is lost: remove the file, and start again from a checkpoint"

typedef struct pskv_journal {
    pskv_job *job; /* borrowed, as are the other parts that the entries describe */
    pskv_partition_map *partitions;
    pskv_registry *registry;
    pskv_job_collectives *collectives;
    pskv_deadlock *deadlock;
    pskv_messages held; /* until the entry that is being written is durable */
    pskv_job_serving *serving;
} pskv_journal;

/* hold.c. Whether messages wait for an entry, which may not have been begun. */
bool pskv_journal_holds_messages(const pskv_journal *self);
/* Returns whether an entry is due. If so, take it at once, write it, and then end the write. The
 * core goes on meanwhile, but sends only heartbeats. */
bool pskv_journal_begin_write(pskv_journal *self);
/* If the entry is not durable, the journal must be gone: nothing is held back any more. */
void pskv_journal_end_write(pskv_journal *self, bool is_durable);

/* All of the state, or what has changed since the last entry. The slice is the caller's. */
pskv_slice pskv_journal_entry(pskv_journal *self, bool whole);
/* Takes a whole entry, and then each that followed it, in a scheduler that is new. */
pskv_status pskv_journal_replay(pskv_journal *self, pskv_slice entry, pskv_error *error);
/* Goes on from the last entry. After either call fails, the scheduler can only be freed. */
pskv_status pskv_journal_recover(pskv_journal *self, pskv_error *error);
