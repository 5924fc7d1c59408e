/* The gauge against a model of a link. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "tests/unit/support/unit.h"
#include "worker/lib/core/bandwidth_probe.h"

#define MB 1e6

typedef struct outcome {
    double rate;
    uint32_t tries;
} outcome;

/* The first `stalled` tries take `stall_us` longer. */
static outcome gauge_link(double rate, uint64_t trip_us, uint32_t stalled, uint64_t stall_us)
{
    pskv_bandwidth_probe bandwidth = {0};
    uint32_t tries = 0;
    for (uint64_t now_us = 7; tries < 100 && pskv_bandwidth_probe_try(&bandwidth, trip_us, now_us);
         tries++) {
        now_us += trip_us + (uint64_t)(PSKV_BANDWIDTH_PROBE_BYTES / rate * PSKV_SECOND);
        now_us += tries < stalled ? stall_us : 0;
        pskv_bandwidth_probe_note(&bandwidth, now_us);
    }
    return (outcome){(double)pskv_bandwidth_probe_slow_rate(&bandwidth, trip_us), tries};
}

static void a_slow_link_is_measured_in_few_tries(void)
{
    const double rates[] = {1 * MB, 12.5 * MB, 62.5 * MB, 125 * MB};
    for (size_t i = 0; i < PSKV_COUNT(rates); i++) {
        outcome result = gauge_link(rates[i], 200, 0, 0);
        CU_ASSERT_DOUBLE_EQUAL(result.rate, rates[i], rates[i] / 1000);
        CU_ASSERT(result.tries <= (rates[i] < 20 * MB ? 3 : 8));
    }
}

static void a_fast_link_takes_one_try(void)
{
    outcome result = gauge_link(1250 * MB, 200, 0, 0);
    CU_ASSERT(result.rate == 0 && result.tries == 1);
}

static void stalls_and_distance_are_not_taken_for_slowness(void)
{
    CU_ASSERT(gauge_link(1250 * MB, 200, 2, PSKV_SECOND).rate == 0);
    CU_ASSERT(gauge_link(1250 * MB, 200, 6, 20 * PSKV_MS).rate == 0);
    /* TCP takes seven trips to open its window, and then paces itself by the trip. */
    CU_ASSERT(gauge_link(50 * MB, 50 * PSKV_MS, 1, 350 * PSKV_MS).rate == 0);
}

static void pings_that_are_never_answered_end_the_tries(void)
{
    pskv_bandwidth_probe bandwidth = {0};
    uint32_t tries = 0;
    while (tries < 100 && pskv_bandwidth_probe_try(&bandwidth, 200, tries))
        tries++;
    CU_ASSERT(tries > 0 && tries < 10);
    CU_ASSERT_EQUAL(pskv_bandwidth_probe_slow_rate(&bandwidth, 200), 0);
}

UNIT_CASES(UNIT_CASE(a_slow_link_is_measured_in_few_tries), UNIT_CASE(a_fast_link_takes_one_try),
           UNIT_CASE(stalls_and_distance_are_not_taken_for_slowness),
           UNIT_CASE(pings_that_are_never_answered_end_the_tries))
