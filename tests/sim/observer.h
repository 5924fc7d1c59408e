/* An observer's program: it reads keys while the job runs, and checks that each read shows a state
 * that existed, and none older than what a worker had seen when the read began. A sync dense
 * key must be of one version. It also watches for versions, and pulls meanwhile. */
#pragma once

#include "tests/sim/actor.h"

typedef struct sim_observer sim_observer;

sim_observer *sim_observer_new(const sim_script *script, pskv_client *client);
/* Accepts NULL. The client must have failed. */
void sim_observer_free(sim_observer *observer);

/* Checks a read that is over. With `may_read`, it starts another, and with `may_ask` that may be a
 * question to the scheduler. Returns whether it started one. */
bool sim_observer_run(sim_observer *observer, bool may_read, bool may_ask);
