/* What the parts of a save hold of the table of life.h, which must be exactly what lives. */
#pragma once

#include <jansson.h>

#include "tests/sim/sighting.h"

/* Start from zeroes. */
typedef struct sim_saved_table {
    sim_sighting sighting;
    sim_row rows[SIM_IDS]; /* without their values */
    pskv_dropped_rows dropped;
} sim_saved_table;

/* `data` is what follows the part's header. */
void sim_saved_table_add(sim_saved_table *saved, const sim_life *life, const json_t *header,
                         const uint8_t *data);
/* After all parts of the save that ends `generation`. */
void sim_saved_table_check(sim_saved_table *saved, const sim_life *life, uint32_t generation);
