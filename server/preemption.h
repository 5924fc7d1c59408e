/* Whether the server's threads, as they wake, take a core from whatever runs there.
 *
 * They hand work to each other. One that pushes aside the thread that woke it can leave that
 * waiting behind a worker for milliseconds, with answers unsent and another core idle. So they wait
 * their turn (SCHED_BATCH), unless other programs keep all cores busy: then each wait is long. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct pskv_preemption {
    bool is_ours; /* whoever started the server chose no policy */
    int policy;
    uint64_t worked_us, idle_ticks; /* at the last review */
} pskv_preemption;

/* Call it before any thread is started. */
pskv_preemption pskv_preemption_start(void);
/* Call it now and then. */
void pskv_preemption_review(pskv_preemption *self);
