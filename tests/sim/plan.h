/* The moves that a worker makes for its part of the script, in an order of its own. Private to the
 * actor. */
#pragma once

#include "tests/sim/request.h"
#include "tests/sim/table_call.h"

#define MAX_MOVES                                                                                  \
    (SIM_GENERATIONS * (SIM_STEPS * (4 * SIM_KEYS + 12) + 4 * SIM_KEYS + 8) + SIM_KEYS + 9)

typedef enum move_type {
    OPEN,
    INIT,
    FIND,
    RESERVE,
    REQUEST,
    TABLE_CALL,
    WAIT_ALL,
    COMPUTE,
    PLAN, /* the rest, from the generation that a barrier has admitted it to */
    COLLECTIVE,
    LATE_RESTORE,   /* of a restarted worker, which may begin with a read */
    REST_OF_RESTORE /* after such a read, unless that was skipped */
} move_type;

typedef struct move {
    move_type type;
    bool blocks;
    pskv_collective collective;
    sim_request *request; /* every move has one, if only for its call */
    sim_table_call *table_call;
} move;

/* Set the first three fields, and leave the rest zero. */
typedef struct sim_plan {
    const sim_script *script;
    uint32_t rank;
    uint64_t random;
    move moves[MAX_MOVES];
    size_t num_moves;
    sim_scan scan;
    bool untold_skip[SIM_KEYS], known[SIM_KEYS];
} sim_plan;

uint32_t sim_plan_roll(sim_plan *plan, uint32_t bound);
/* Each adds moves. `stubborn` is as in sim_actor_new. */
void sim_plan_start(sim_plan *plan, bool stubborn);
void sim_plan_from(sim_plan *plan, uint32_t generation);
/* A restarted worker makes sure of the keys, may restore, and waits to be admitted. */
void sim_plan_return(sim_plan *plan);
