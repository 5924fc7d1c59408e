/* The program of a serving job's observer. It holds snapshots while later checkpoints are loaded,
 * and reads inside and outside them. Every read must show exactly its checkpoint. Only one of a
 * checkpoint that has been replaced may fail, and only if the observer has lost the scheduler, or a
 * backup that was filled later has taken over. */
#pragma once

#include "tests/sim/feed.h"

typedef struct sim_reader sim_reader;

/* `salt` tells it from other readers. */
sim_reader *sim_reader_new(const sim_feed *feed, pskv_client *client, uint64_t salt);
/* Accepts NULL. The client must have failed. */
void sim_reader_free(sim_reader *reader);

/* As sim_observer_run. */
bool sim_reader_run(sim_reader *reader, bool may_read, bool may_ask);
/* The snapshot of the call that is starting, or 0. */
uint32_t sim_reader_snapshot(const sim_reader *reader);
