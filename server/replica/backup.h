/* A backup: it replays its primary's log on a partition of its own, whose answers go nowhere. */
#pragma once

#include "server/snapshot/checkpoint_service.h"

typedef struct pskv_backup pskv_backup;

/* Borrows the checkpoint operations and their partition, which is new. */
pskv_backup *pskv_backup_new(pskv_checkpoint_service *checkpoints, uint32_t epoch);
/* Leaves the partition to go on by itself, from the last entry that was replayed. Accepts NULL. */
void pskv_backup_free(pskv_backup *backup);

/* Borrows a message of the log. If it cannot follow that, the partition fails. */
void pskv_backup_take(pskv_backup *backup, const pskv_data *log);
/* Returns an acknowledgement, or NULL if none is due. */
pskv_message *pskv_backup_flush(pskv_backup *backup, uint64_t peer);
