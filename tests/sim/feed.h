/* The checkpoints that a serving job is given: some of the states that the model of a training job
 * goes through, in order. Each has the table of life.h, and the modelled dense keys that exist. */
#pragma once

#include "tests/sim/loads.h"

#define SIM_CHECKPOINTS 8
#define SIM_MOST_LOADS 64

/* The follower and the readers share it. */
typedef struct sim_feed {
    sim_script trained;
    uint32_t times[SIM_CHECKPOINTS], num_checkpoints; /* as life.h numbers the states */
    uint32_t num_served;
    /* By the number under which a load is served: its time. */
    uint32_t loaded_times[SIM_MOST_LOADS], last_number;
    uint32_t last_whole_number; /* of a load that was not to be given up */
} sim_feed;

/* Copies a script that has no table of life.h, and no mortal. */
sim_feed *sim_feed_new(const sim_script *trained);
/* Accepts NULL. */
void sim_feed_free(sim_feed *feed);

/* NULL if the checkpoint of that time lacks the script's key. */
const float *sim_feed_values(const sim_feed *feed, uint32_t key, uint32_t time);
/* What the checkpoint says of its keys, the table first. Returns how many. They borrow the names.
 */
size_t sim_feed_keys(const sim_feed *feed, uint32_t time, pskv_saved_key keys[SIM_KEYS + 1]);
/* Adds the loads for those keys, which are placed by now. With `held`, which may be NULL, they
 * bring only what has changed since that earlier time, with no restore between. */
void sim_feed_plan(const sim_feed *feed, uint32_t time, const uint32_t *held,
                   const pskv_saved_key *keys, size_t num_keys, sim_loads *loads);
