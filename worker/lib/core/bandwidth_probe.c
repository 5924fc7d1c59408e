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

uint64_t pskv_gauge_slow_rate(const pskv_gauge *gauge, uint64_t trip_us)
{
    /* Within a few round trips, it may have been TCP that held the bytes back. */
    if (gauge->best_us < trip_us + PSKV_MAX(SLOW_US, 2 * trip_us))
        return 0;
    return PSKV_MAX(1, PSKV_GAUGE_BYTES * PSKV_SECOND / (gauge->best_us - trip_us));
}

bool pskv_gauge_try(pskv_gauge *gauge, uint64_t trip_us, uint64_t now_us)
{
    if (gauge->tries == 0)
        gauge->first_us = now_us;
    bool tired = now_us - gauge->first_us > PATIENCE_US + PATIENCE_TRIPS * trip_us;
    bool fast = gauge->best_us && !pskv_gauge_slow_rate(gauge, trip_us);
    if (gauge->tries == MOST_TRIES || fast || (tired && gauge->tries >= FEWEST_TRIES))
        return false;
    gauge->tries++;
    gauge->sent_us = now_us;
    return true;
}

void pskv_gauge_note(pskv_gauge *gauge, uint64_t now_us)
{
    uint64_t took_us = PSKV_MAX(now_us - gauge->sent_us, 1);
    gauge->best_us = gauge->best_us ? PSKV_MIN(gauge->best_us, took_us) : took_us;
}
