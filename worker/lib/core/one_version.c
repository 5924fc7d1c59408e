#include "worker/lib/core/one_version.h"

#include "common/base/clock.h"
#include "common/base/memory.h"

#define SHORTEST_WAIT_US (10 * PSKV_MS)
/* Chunks can differ for good, if a worker has died in a push while the others sat out. Versions
 * that stand for this many timeouts are taken as such. One would be too few: a round that a frozen
 * worker has left half done goes on after one. */
#define TIMEOUTS_TO_SETTLE 2

void pskv_reading_begin(pskv_reading *reading, pskv_aim aim, uint64_t now_us)
{
    reading->aim = aim;
    reading->started_us = now_us;
    reading->found = (pskv_versions){.lowest = UINT64_MAX, .first_restore = UINT32_MAX};
}

void pskv_reading_note(pskv_reading *reading, const pskv_piece *answer)
{
    pskv_versions *found = &reading->found;
    found->lowest = PSKV_MIN(found->lowest, answer->version);
    found->highest = PSKV_MAX(found->highest, answer->version);
    found->sum += answer->version;
    found->first_restore = PSKV_MIN(found->first_restore, answer->generation);
    found->last_restore = PSKV_MAX(found->last_restore, answer->generation);
}

/* When the versions that were found will have stood for long enough; PSKV_NEVER if they are new. */
static uint64_t settled_at_us(const pskv_reading *reading, uint64_t timeout_us)
{
    const pskv_versions *found = &reading->found, *before = &reading->uneven;
    bool are_same = found->lowest < found->highest && found->sum == before->sum &&
                    found->last_restore == before->first_restore;
    return are_same ? reading->uneven_since_us + TIMEOUTS_TO_SETTLE * timeout_us : PSKV_NEVER;
}

pskv_aim pskv_reading_aim(const pskv_reading *reading, uint64_t now_us, uint64_t timeout_us)
{
    uint64_t left_us = PSKV_MAX(settled_at_us(reading, timeout_us), now_us) - now_us;
    return (pskv_aim){reading->found.highest + reading->lead, PSKV_MIN(reading->wait_us, left_us),
                      reading->found.last_restore};
}

/* While pulls meet their aim, training is going on, and a plain pull would probably be wasted. */
static void narrow(pskv_reading *reading, uint64_t now_us)
{
    bool has_met_aim = reading->aim.wait_us > 0 && reading->found.lowest >= reading->aim.version;
    reading->lead = has_met_aim ? reading->lead - reading->lead / 8 : 0;
    reading->wait_us = 2 * (PSKV_MAX(now_us, reading->started_us) - reading->started_us);
    reading->wait_us = PSKV_MAX(reading->wait_us, SHORTEST_WAIT_US);
}

/* A chunk above the aim was asked too late, and one below it did not wait for long enough. */
static void widen(pskv_reading *reading)
{
    if (reading->lead == 0) {
        reading->lead = 1;
        reading->wait_us = SHORTEST_WAIT_US;
        return;
    }
    if (reading->found.highest > reading->aim.version)
        reading->lead *= 2;
    if (reading->found.lowest < reading->aim.version)
        reading->wait_us = PSKV_MIN(4 * reading->wait_us, PSKV_LONGEST_PARKED_US);
}

bool pskv_reading_judge(pskv_reading *reading, uint64_t now_us, uint64_t timeout_us)
{
    const pskv_versions *found = &reading->found;
    /* The call is made again anyway, if its answers name different restores. */
    if (found->first_restore < found->last_restore)
        return true;
    bool all_waited =
        found->highest < reading->aim.version && found->last_restore == reading->aim.restore;
    uint64_t read_after_us = reading->started_us + (all_waited ? reading->aim.wait_us : 0);
    uint64_t settled_us = settled_at_us(reading, timeout_us);
    if (found->lowest == found->highest || read_after_us >= settled_us) {
        narrow(reading, now_us);
        return true;
    }
    if (settled_us == PSKV_NEVER) {
        reading->uneven = *found;
        reading->uneven_since_us = now_us;
    }
    widen(reading);
    return false;
}
