#include "server/preemption.h"

#include <dirent.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/clock.h"
#include "common/base/host.h"

/* The cores count as busy if none was idle for a tick while the server did this much work. */
#define JUDGED_WORK_US (200 * PSKV_MS)

static void set_policy(pskv_preemption *self, int policy)
{
    DIR *threads = policy == self->policy ? NULL : opendir("/proc/self/task");
    if (!threads)
        return;
    for (const struct dirent *each; (each = readdir(threads));)
        if (each->d_name[0] != '.')
            sched_setscheduler((pid_t)strtol(each->d_name, NULL, 10), policy,
                               &(struct sched_param){0});
    closedir(threads);
    self->policy = policy;
}

pskv_preemption pskv_preemption_start(void)
{
    pskv_preemption self = {sched_getscheduler(0) == SCHED_OTHER, SCHED_OTHER,
                            .idle_ticks = pskv_host_idle_ticks()};
    if (self.is_ours)
        set_policy(&self, SCHED_BATCH);
    return self;
}

void pskv_preemption_review(pskv_preemption *self)
{
    uint64_t worked_us = (uint64_t)clock() / (CLOCKS_PER_SEC / PSKV_SECOND);
    if (!self->is_ours || worked_us < self->worked_us + JUDGED_WORK_US)
        return;
    uint64_t idle_ticks = pskv_host_idle_ticks();
    set_policy(self, idle_ticks == self->idle_ticks ? SCHED_OTHER : SCHED_BATCH);
    self->worked_us = worked_us;
    self->idle_ticks = idle_ticks;
}
