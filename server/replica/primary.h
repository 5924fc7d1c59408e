/* What a primary does for its backup. It logs each event, and keeps every answer back until the
 * backup has the events before it. That also fences the primary: once another has taken over, no
 * answer leaves. */
#pragma once

#include "server/partition/state.h"
#include "server/replica/log.h"

typedef struct pskv_leader pskv_leader;

/* Messages for the backup have this peer; those for workers have their rank. */
#define PSKV_TO_BACKUP UINT64_MAX

/* Borrows the partition. The backup is lost if it owes an acknowledgement for `patience_us`. */
pskv_leader *pskv_leader_new(pskv_partition *partition, uint32_t epoch, uint64_t patience_us,
                             uint64_t now_us);
/* Leaves the partition alone, and gives it back the answers that were kept. Accepts NULL. */
void pskv_leader_free(pskv_leader *leader);

/* Records the event that the partition has just had. `snapshot` and `payload` are borrowed. */
void pskv_leader_log(pskv_leader *leader, pskv_entry event, pskv_slice snapshot,
                     pskv_slice payload);
/* For a read that is not logged: keeps its answer back until the backup has shown that it has not
 * taken over. */
void pskv_leader_confirm(pskv_leader *leader);
void pskv_leader_link(pskv_leader *leader, bool up);
void pskv_leader_acknowledged(pskv_leader *leader, uint64_t number, uint64_t now_us);
/* Goes on filling the backup. Returns whether it did, which may have made tasks. */
bool pskv_leader_tick(pskv_leader *leader, uint64_t now_us);
/* In place of pskv_partition_flush. */
void pskv_leader_flush(pskv_leader *leader, pskv_messages *messages);

/* The place in the log up to which all has been flushed, and whether the backup has that much. */
uint64_t pskv_leader_position(const pskv_leader *leader);
bool pskv_leader_is_safe(const pskv_leader *leader, uint64_t position);
pskv_backing pskv_leader_backing(const pskv_leader *leader);
