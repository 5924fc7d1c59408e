/* A worker's or the observer's reads of the whole table: a scan, whose steps may lie far apart, and
 * a count. The caller waits for each call, and releases it. */
#pragma once

#include "tests/sim/sighting.h"
#include "worker/lib/core/client.h"

/* Start from zeroes. */
typedef struct sim_scan {
    uint32_t chunk, began; /* the second is a time */
    uint32_t restored_in;  /* plus 1; 0 before the first answer */
    pskv_scan_cursor cursor;
    sim_sighting sighting;
} sim_scan;

pskv_call *sim_scan_ask(sim_scan *scan, pskv_client *client, uint32_t most_rows);
/* `window` is that of this step. Returns whether the scan has ended; the next step begins another.
 */
bool sim_scan_take(sim_scan *scan, const sim_life *life, const pskv_client *client,
                   const pskv_call *call, sim_window window);

pskv_call *sim_count_ask(pskv_client *client);
void sim_count_take(const sim_life *life, const pskv_client *client, const pskv_call *call,
                    sim_window window);
