/* The work of a save: it fetches every partition's part in small pieces, so that a failover can
 * come between them, and holds the values against the script's. */
#pragma once

#include "tests/sim/actor.h"

typedef struct sim_saver sim_saver;

/* For the save at the end of the script's `generation`. */
sim_saver *sim_saver_new(const sim_script *script, uint32_t generation, pskv_client *client);
/* Accepts NULL. */
void sim_saver_free(sim_saver *saver);
/* Goes on until it must wait. Returns whether it is done, or the store has failed. */
bool sim_saver_run(sim_saver *saver);
