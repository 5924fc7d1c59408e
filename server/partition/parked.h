/* Observers' requests that wait for their chunk to reach a version. An observer has at most one on
 * a chunk, which holds no bytes. A backup has none: after a failover they are sent again. */
#pragma once

#include "server/partition/partition.h"

/* Forgets the request that the observer has parked on the chunk, as `piece` takes its place. False
 * if `piece` is the older of the two, and so needs no answer. */
bool pskv_parked_supersede(pskv_chunk *chunk, const pskv_sender *sender, const pskv_piece *piece);
/* Keeps a sound request that has no query, unless its answer is due. Returns whether it did. */
bool pskv_parked_keep(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                      const pskv_sender *sender, const pskv_piece *piece);
/* Answers the requests that waited for the version which an update has just made. */
void pskv_parked_wake(pskv_partition *partition, pskv_chunk *chunk);
/* Answers the requests whose time is up, and all of them once a restore has ended. */
void pskv_parked_review(pskv_partition *partition);
uint64_t pskv_parked_deadline(const pskv_partition *partition);
void pskv_parked_free_all(pskv_partition *partition);
