/* One call of an actor or the observer on the table of life.h, with its buffers. */
#pragma once

#include "tests/sim/survey.h"

typedef enum sim_table_verb {
    SIM_INIT_TABLE,
    SIM_PUSH_EARLY, /* it returns before its round */
    SIM_PUSH,
    SIM_PUSH_AND_PULL,
    SIM_PULL,
    SIM_SET,
    SIM_DELETE,
    /* The observer has these too. */
    SIM_PEEK, /* at all rows */
    SIM_COUNT,
    SIM_SCAN_STEP,
    SIM_SCAN_TO_END
} sim_table_verb;

typedef struct sim_table_call sim_table_call;

/* For a worker's call at this time of its own, or for an onlooker's, which is now. It borrows its
 * caller's `scan`. The result is for sim_table_call_free, which accepts NULL. */
sim_table_call *sim_table_call_new(const sim_life *life, sim_table_verb verb, uint32_t rank,
                                   uint32_t time, sim_scan *scan);
/* The call must show exactly the state of its time, as one on a served checkpoint does. */
void sim_table_call_set_at_rest(sim_table_call *self);
void sim_table_call_free(sim_table_call *self);

/* The call is the caller's to release. */
pskv_call *sim_table_call_start(sim_table_call *self, pskv_client *client);
/* Checks a call that has succeeded. Returns whether to start it again, for the rest of its work. */
bool sim_table_call_check(sim_table_call *self, const pskv_client *client, const pskv_call *call);
