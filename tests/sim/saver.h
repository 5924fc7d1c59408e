/* The work of a save, which may go on beside training. It pins the partitions, and fetches their
 * changes, all that they have, or both. It does so in small blocks, so that pushes and failovers
 * come between them, and holds what it gets against the script. */
#pragma once

#include "tests/sim/actor.h"

typedef struct sim_saver sim_saver;

/* For the save at the end of the script's `generation`. Takes over `gathered`, as in courier.h. */
sim_saver *sim_saver_new(const sim_script *script, uint32_t generation, pskv_client *client,
                         pskv_buffer *gathered);
/* Accepts NULL. */
void sim_saver_free(sim_saver *saver);
/* Goes on until it must wait. Returns whether it is done, or the store has failed. */
bool sim_saver_run(sim_saver *saver);
/* Whether it has its instant, and the workers need not wait for the rest. */
bool sim_saver_lets_go(const sim_saver *saver);
/* Once it is done: PSKV_ERR_SKIPPED if it has lost its instant after it let go. */
pskv_status sim_saver_status(const sim_saver *saver);
