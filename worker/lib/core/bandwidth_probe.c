#include "worker/lib/core/bandwidth_probe.h"

#include "common/base/clock.h"
#include "common/base/memory.h"

/* A host that is busy starting the job delays some, and TCP starts slowly. */
#define FEWEST_TRIES 3
#define MOST_TRIES 8
#define PATIENCE_US (150 * PSKV_MS)
#define PATIENCE_TRIPS 20
/* The padding takes this long at 1.7 Gbit/s, or on a faster link with a slow processor. */
#define SLOW_US (5 * PSKV_MS)

uint64_t pskv_bandwidth_probe_slow_rate(const pskv_bandwidth_probe *bandwidth, uint64_t trip_us)
{
    /* Within a few round trips, it may have been TCP that held the bytes back. */
    if (bandwidth->best_us < trip_us + PSKV_MAX(SLOW_US, 2 * trip_us))
        return 0;
    return PSKV_MAX(1, PSKV_BANDWIDTH_PROBE_BYTES * PSKV_SECOND / (bandwidth->best_us - trip_us));
}

bool pskv_bandwidth_probe_try(pskv_bandwidth_probe *bandwidth, uint64_t trip_us, uint64_t now_us)
{
    if (bandwidth->tries == 0)
        bandwidth->first_us = now_us;
    bool tired = now_us - bandwidth->first_us > PATIENCE_US + PATIENCE_TRIPS * trip_us;
    bool fast = bandwidth->best_us && !pskv_bandwidth_probe_slow_rate(bandwidth, trip_us);
    if (bandwidth->tries == MOST_TRIES || fast || (tired && bandwidth->tries >= FEWEST_TRIES))
        return false;
    bandwidth->tries++;
    bandwidth->sent_us = now_us;
    return true;
}

void pskv_bandwidth_probe_note(pskv_bandwidth_probe *bandwidth, uint64_t now_us)
{
    uint64_t took_us = PSKV_MAX(now_us - bandwidth->sent_us, 1);
    bandwidth->best_us = bandwidth->best_us ? PSKV_MIN(bandwidth->best_us, took_us) : took_us;
}
