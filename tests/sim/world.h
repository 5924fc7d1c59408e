/* A whole job in one process: every role's real core, driven over the simulated network. */
#pragma once

#include <stdint.h>

typedef struct sim_totals {
    uint64_t finished, deaths, deadlocks;     /* jobs */
    uint64_t messages, lost, repeated;        /* by the network */
    uint64_t repeated_pushes, unordered_sums; /* as the servers counted */
} sim_totals;

/* Runs the job of this seed and adds to `totals`, or ends the program if anything is wrong. */
void sim_world_run(uint64_t seed, sim_totals *totals);
