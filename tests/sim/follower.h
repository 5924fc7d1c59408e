/* The program of a serving job's worker: it loads the feed's checkpoints in turn, as changes where
 * it can, gives some loads up halfway, and has the servers let go of what nobody reads. It closes
 * once all observers have moved on to the last. */
#pragma once

#include "tests/sim/feed.h"

typedef struct sim_follower sim_follower;

sim_follower *sim_follower_new(sim_feed *feed, pskv_client *client);
/* Accepts NULL. The client must have closed or failed. */
void sim_follower_free(sim_follower *follower);
/* Goes on until it must wait. */
void sim_follower_run(sim_follower *follower, uint64_t now_us);
/* When it ends a pause, or PSKV_NEVER. */
uint64_t sim_follower_deadline(const sim_follower *follower);
