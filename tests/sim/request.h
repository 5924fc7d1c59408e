/* One call of an actor on one key, with its buffers and what it must give. */
#pragma once

#include "tests/sim/actor.h"

/* A key's elements: of one that is modelled, of a dense one that counts, or of such a table. */
typedef union sim_values {
    float floats[SIM_ELEMENTS];
    int64_t counts[SIM_ELEMENTS];
    double wide[SIM_ELEMENTS];
} sim_values;

/* The pushes of a worker that an element of a counting key shows. */
uint32_t sim_values_count(const sim_values *values, const sim_key *key, uint32_t element,
                          uint32_t rank);

typedef struct sim_request {
    const sim_script *script;
    uint32_t rank, key, generation;
    uint32_t pushes; /* of this worker to the key in this generation, this one's included */
    uint16_t verbs;  /* none asks for the version */
    bool returns_early;
    bool tells_skip;      /* it must report a skipped round */
    bool is_exchange;     /* of a table's gradient or lookup */
    uint32_t pulled_rows; /* of a table: the last so many, backwards */
    pskv_call *call;
    uint32_t known_pushes; /* of the mortal worker, which were acknowledged when it began */

    sim_push push;
    sim_values value, out;
    uint64_t ids[SIM_ROWS], version;
    pskv_lookup *lookup;
    pskv_buffer *room; /* which the lookup has had, and nobody may write to any more */
} sim_request;

/* Fills in the rest of a request that has the fields above `call`, and starts its call. */
void sim_request_start(sim_request *request, pskv_client *client, int32_t priority);
/* Starts the key's init. For a table, call it again, if the first call says to give rows. */
void sim_request_init(sim_request *request, pskv_client *client, bool first_rows);
/* Asks for room for a heavier rule, if the key could have one. */
void sim_request_reserve(sim_request *request, pskv_client *client);
/* Checks the results of a call that has completed. */
void sim_request_check(sim_request *request, pskv_status status);
/* Checks its room, too. */
void sim_request_free(sim_request *request);
