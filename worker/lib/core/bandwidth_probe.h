/* Finds out whether a link is slow, by timing a few padded pings on it. Keys are then cut finer: a
 * step cannot return before its first chunks have gone, and that is time lost on a slow link.
 * Start from zeroes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Well over the burst that a traffic shaper lets through. */
#define PSKV_BANDWIDTH_PROBE_BYTES ((size_t)1 << 20)

typedef struct pskv_bandwidth_probe {
    uint32_t tries;
    uint64_t first_us, sent_us; /* when the first ping left, and the latest */
    uint64_t best_us;           /* the shortest that one took; 0 before any */
} pskv_bandwidth_probe;

/* Whether to send a padded ping now, on a link whose bare round trip is `trip_us`. */
bool pskv_bandwidth_probe_try(pskv_bandwidth_probe *bandwidth, uint64_t trip_us, uint64_t now_us);
/* The latest ping was answered. */
void pskv_bandwidth_probe_note(pskv_bandwidth_probe *bandwidth, uint64_t now_us);
/* The link's bytes a second; 0 if it is fast, or if that is not known. */
uint64_t pskv_bandwidth_probe_slow_rate(const pskv_bandwidth_probe *bandwidth, uint64_t trip_us);
