/* A whole job in one process: every role's real core, driven over the simulated network. */
#pragma once

#include "tests/sim/script.h"

typedef struct sim_totals {
    uint64_t finished, deaths, deadlocks; /* jobs */
    uint64_t messages, lost, repeated;    /* by the network */
    uint64_t late_copies;
    uint64_t repeated_pushes, deferrals;                      /* as the servers counted */
    uint64_t reads, reads_in_restores;                        /* of observers */
    uint64_t late_restores, skipped_restores;                 /* of restarted workers */
    uint64_t ports_told;                                      /* to launchers */
    uint64_t scans, long_scans, compared_copies, half_copies; /* as in sim_facts */
    sim_save_counts saves;
    sim_serving_counts serving;
    /* By role: strikes that a job was set up to survive, and what was going on at the time. */
    uint64_t recoveries[3], in_barrier[3], in_save[3], in_restore[3], in_recovery[3];
} sim_totals;

typedef enum sim_mix {
    SIM_ALL_KINDS,
    SIM_MOSTLY_LIFE,
    SIM_MOSTLY_SAVES,
    SIM_ONLY_SERVING
} sim_mix;

/* Runs the job of this seed and adds to `totals`, or ends the program if anything is wrong. */
void sim_world_run(uint64_t seed, sim_mix mix, bool verbose, sim_totals *totals);
