/* Holds what a read of the table has shown against the states that it can have met. */
#pragma once

#include "common/wire/command.h"
#include "tests/sim/life.h"

#define SIM_ONLOOKER SIM_WORKERS /* the rank of a reader that owns no rows */

/* A read began no earlier than `first` and ended no later than `last`, by its reader's progress. */
typedef struct sim_window {
    const char *reader;
    uint32_t rank, first, last;
    bool is_at_rest; /* every worker was exactly at `first` */
} sim_window;

typedef enum sim_shown {
    SIM_UNASKED,
    SIM_VALUE, /* by a pull, which gives one for an absent row too */
    SIM_PRESENT,
    SIM_ABSENT
} sim_shown;

typedef struct sim_sighting {
    sim_shown shown[SIM_IDS];
    float values[SIM_IDS][SIM_DIM];
} sim_sighting;

/* Notes a row of the table's dtype that a scan or a save has listed, which it may do once. Returns
 * its number. */
uint32_t sim_sighting_add(sim_sighting *sighting, const sim_life *life, uint64_t id,
                          const uint8_t *value);
/* Notes that all others are absent. */
void sim_sighting_end(sim_sighting *sighting);
void sim_sighting_check(const sim_sighting *sighting, const sim_life *life, sim_window window);
/* `sum` is that over the chunks. */
void sim_counts_check(const pskv_count_cursor *sum, const sim_life *life, sim_window window);
/* Whether the model has the row's states. */
bool sim_row_is_known(const sim_life *life, uint32_t row);
