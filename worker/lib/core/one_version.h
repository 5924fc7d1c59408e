/* How an observer gets one version of a sync key that has several chunks, while training goes on.
 *
 * It first pulls plainly. If the chunks' versions differ, it asks for the versions, and pulls again
 * with an aim a little above the highest. Each chunk then answers as it reaches that version, so it
 * does not matter how long the bytes take. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/wire/data.h"
#include "worker/lib/core/types.h"

/* What the answers to one pass over a key's chunks say together. Between two restores versions only
 * grow, so an equal sum means that no chunk has changed. */
typedef struct pskv_versions {
    uint64_t lowest, highest, sum;
    uint32_t first_restore, last_restore;
} pskv_versions;

/* One for each key. Start from zeroes. */
typedef struct pskv_reading {
    /* The current pass. */
    pskv_aim aim;
    uint64_t started_us;
    pskv_versions found;
    bool is_probing; /* a pull that asks only for the versions, so far */

    /* For the next aim. While `lead` is 0, pulls are plain. */
    uint64_t lead, wait_us;
    /* The latest pull whose versions differed, and when a pull first found those. */
    pskv_versions uneven;
    uint64_t uneven_since_us;
} pskv_reading;

void pskv_reading_begin(pskv_reading *reading, pskv_aim aim, uint64_t now_us);
void pskv_reading_note(pskv_reading *reading, const pskv_piece *answer);
/* After a pass that asked for the versions: the aim of the pull. */
pskv_aim pskv_reading_aim(const pskv_reading *reading, uint64_t now_us, uint64_t timeout_us);
/* After a pass that pulled: whether the caller may have it. If not, the next aim is wider. */
bool pskv_reading_judge(pskv_reading *reading, uint64_t now_us, uint64_t timeout_us);
