/* What a primary does for its backup. It logs each event, and keeps every answer back until the
 * backup has the events before it. That also fences the primary: once another has taken over, no
 * answer leaves. */
#pragma once

#include "server/partition/partition.h"
#include "server/replica/log.h"

typedef struct pskv_primary pskv_primary;

/* Messages for the partition's other copy have this peer; those for workers have their rank. */
#define PSKV_TO_OTHER_COPY UINT64_MAX

/* Borrows the partition. The backup is lost if it owes an acknowledgement for `patience_us`. */
pskv_primary *pskv_primary_new(pskv_partition *partition, uint32_t epoch, uint64_t patience_us);
/* Leaves the partition alone, and gives it back the answers that were kept. Accepts NULL. */
void pskv_primary_free(pskv_primary *primary);

/* Logs the event that the partition has just had. `payload` is borrowed. */
void pskv_primary_log(pskv_primary *primary, pskv_entry event, pskv_slice payload);
/* Logs what the partition has decided since. */
void pskv_primary_log_decisions(pskv_primary *primary);
/* For a read that is not logged: keeps its answer back until the backup has shown that it has not
 * taken over. */
void pskv_primary_confirm(pskv_primary *primary);
void pskv_primary_link(pskv_primary *primary, bool up);
void pskv_primary_acknowledged(pskv_primary *primary, uint64_t number);

/* Goes on filling the backup, if that has had all so far. */
void pskv_primary_resync(pskv_primary *primary);
/* Whether workers must wait until a chunk is copied: it changes too fast, or its view lacks room.
 */
bool pskv_primary_is_outrun(const pskv_primary *primary);
/* Appends the log, and the partition's answers that need wait no longer. */
void pskv_primary_flush(pskv_primary *primary, pskv_messages *messages);
/* When the backup is lost, unless it answers. */
uint64_t pskv_primary_deadline(const pskv_primary *primary);

/* The place in the log up to which all has been flushed, and whether the backup has that much. */
uint64_t pskv_primary_position(const pskv_primary *primary);
bool pskv_primary_is_safe(const pskv_primary *primary, uint64_t position);
pskv_backing pskv_primary_backing(const pskv_primary *primary);
