/* The part of a restore that has no files: it places the keys that the script models, and loads
 * their restored values into the partitions in small pieces. Keys that count pushes stay. */
#pragma once

#include "tests/sim/actor.h"

typedef struct sim_restorer sim_restorer;

/* For the restore that ends `generation`. The job's keys are as the scheduler gave them. */
sim_restorer *sim_restorer_new(const sim_script *script, uint32_t generation, pskv_client *client,
                               const pskv_bytes *job_keys, size_t num_job_keys);
/* Accepts NULL. The client must have failed, unless the restorer has finished. */
void sim_restorer_free(sim_restorer *restorer);
/* Goes on until it must wait. Returns whether it has finished, or the store has failed. */
bool sim_restorer_run(sim_restorer *restorer);
