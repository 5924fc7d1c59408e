/* Who takes part in a partition's rounds. A worker that enters a collective sits out every key but
 * those on which it still has requests, and each of those once they are answered. So whether it is
 * in a round depends only on what it pushed, never on when. */
#pragma once

#include "common/base/memory.h"
#include "common/wire/control.h"
#include "server/partition/keys.h"

typedef struct pskv_worker_state {
    pskv_standing standing;
    uint64_t last_sit_out;       /* the number of the last such piece that took effect */
    uint64_t last_checkpoint_op; /* the same */
    uint32_t sat_out;            /* 1 + the latest generation that it sits out, or 0 */
    bool is_closing;
} pskv_worker_state;

typedef struct pskv_attendance {
    pskv_roster roster; /* requests before its first generation are repeats, and are dropped */
    pskv_worker_state *workers;
} pskv_attendance;

static inline bool pskv_roster_is_absent(const pskv_attendance *attendance,
                                         const pskv_stored_key *key, uint32_t rank,
                                         uint32_t generation)
{
    const pskv_worker_state *worker = &attendance->workers[rank];
    if (generation <
        PSKV_MAX(worker->standing.first_generation, attendance->roster.first_generation))
        return true;
    if (worker->sat_out == generation + 1)
        return !key->busy_in || key->busy_in[rank] != worker->sat_out;
    return worker->sat_out > generation || worker->is_closing;
}
