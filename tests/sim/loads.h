/* The operations that load a checkpoint into the partitions. They carry small pieces, and are sent
 * one at a time, so that failovers and reads can come between them. */
#pragma once

#include "common/wire/load.h"
#include "tests/sim/actor.h"
#include "tests/sim/life.h"

/* Set the script, and leave the rest zero. */
typedef struct sim_loads {
    const sim_script *script;
    struct sim_load_op *ops;
    size_t count, capacity, next;
    pskv_call *call;
} sim_loads;

/* The client must have failed, unless all were sent. Afterwards more can be added. */
void sim_loads_clear(sim_loads *loads, pskv_client *client);
/* Forgets the operations from this one on. */
void sim_loads_drop_from(sim_loads *loads, size_t first);

/* These copy what they are given. Each spec has its placement. */
void sim_loads_add_for_all(sim_loads *loads, pskv_checkpoint_op op, pskv_slice payload);
void sim_loads_add(sim_loads *loads, const pskv_key_spec *spec, pskv_load load);
/* All of a dense key, or of one of the script's tables. */
void sim_loads_add_values(sim_loads *loads, const pskv_key_spec *spec, const sim_key *key,
                          const float *values);
/* The rows, the candidates or, as removed, the ids of the rows among the SIM_IDS `rows`. */
void sim_loads_add_life(sim_loads *loads, const pskv_key_spec *spec, pskv_load_kind kind,
                        const sim_life *life, const sim_row *rows);

/* Goes on until it must wait. Returns whether all are done, or the store has failed. */
bool sim_loads_send(sim_loads *loads, pskv_client *client);
