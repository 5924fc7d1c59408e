/* A backup: it replays the primary's log on a partition of its own, whose answers go nowhere. */
#pragma once

#include "server/partition/state.h"

typedef struct pskv_follower pskv_follower;

/* Borrows the partition, which is new. */
pskv_follower *pskv_follower_new(pskv_partition *partition, uint32_t epoch);
/* Leaves the partition to go on by itself, from the last event that was replayed. Accepts NULL. */
void pskv_follower_free(pskv_follower *follower);

/* Borrows `message`, a part of the log whose number is `number`. */
void pskv_follower_receive(pskv_follower *follower, const pskv_message *message, uint64_t number);
/* In place of pskv_partition_finish. */
void pskv_follower_finish(pskv_follower *follower, pskv_task *task);
/* Returns an acknowledgement, or NULL if none is due. */
pskv_message *pskv_follower_flush(pskv_follower *follower);

bool pskv_follower_is_whole(const pskv_follower *follower);
/* The primary's time at the last event. */
uint64_t pskv_follower_time(const pskv_follower *follower);
