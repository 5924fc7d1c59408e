/* A worker's program: it plays its part of the script on a client core, in an order of its own, and
 * checks every result against the script's model. */
#pragma once

#include "tests/sim/script.h"
#include "worker/lib/core/client.h"

typedef struct sim_actor sim_actor;

/* With `stubborn`, it makes the mistake of waiting on a key that no other worker pushes. */
sim_actor *sim_actor_new(const sim_script *script, uint32_t rank, pskv_client *client,
                         bool stubborn);
/* The client must have closed or failed. */
void sim_actor_free(sim_actor *actor);

/* Goes on until it must wait. Returns whether it did anything. */
bool sim_actor_run(sim_actor *actor, uint64_t now_us);
/* When it ends a spell of computing, or PSKV_NEVER. */
uint64_t sim_actor_deadline(const sim_actor *actor);
bool sim_actor_is_waiting(const sim_actor *actor);
bool sim_actor_is_in_barrier(const sim_actor *actor);
bool sim_actor_is_saving(const sim_actor *actor);
bool sim_actor_is_restoring(const sim_actor *actor);
/* NULL until it has closed or its store has failed. */
const pskv_error *sim_actor_outcome(const sim_actor *actor);

/* A store that is only closing has not: it still finishes its save. */
bool sim_has_failed(const pskv_client *client);
/* Ends the whole program, naming the seed. */
_Noreturn void sim_fail(uint64_t seed, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
