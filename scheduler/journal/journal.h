/* The journal: entries of bytes from which another scheduler can recover the job. The first entry
 * is the whole state, and each later one has what changed. */
#pragma once

#include "scheduler/sync/collective.h"
#include "scheduler/sync/deadlock.h"

#define PSKV_JOURNAL_DAMAGED                                                                       \
    "it is damaged, so the job is lost: remove the file, and start again from a checkpoint"

/* The parts of the core that the entries describe, all borrowed. */
typedef struct pskv_journal {
    pskv_job *job;
    pskv_partition_map *partitions;
    pskv_registry *registry;
    pskv_collectives *collectives;
    pskv_deadlock *deadlock;
} pskv_journal;

/* Whether an entry must be made durable before the messages that were flushed are sent. */
bool pskv_journal_needs_entry(const pskv_journal *self);
/* All of the state, or what has changed since the last entry. The slice is the caller's. */
pskv_slice pskv_journal_entry(pskv_journal *self, bool whole);
/* Takes a whole entry, and then each that followed it, in a scheduler that is new. */
pskv_status pskv_journal_replay(pskv_journal *self, pskv_slice entry, pskv_error *error);
/* Goes on from the last entry. After either call fails, the scheduler can only be freed. */
pskv_status pskv_journal_recover(pskv_journal *self, pskv_error *error);
