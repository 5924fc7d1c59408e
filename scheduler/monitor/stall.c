/* Logs a wait that lasts, again whenever it has lasted twice as long, and then its end. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/monitor.h"

void pskv_stall_tick(pskv_monitor *self)
{
    pskv_job *job = self->job;
    if (job->now_us < self->next_stall_check_us)
        return;
    self->next_stall_check_us = job->now_us + PSKV_SECOND;
    pskv_view *view = pskv_view_new(self);
    uint64_t lasted_us = view->diagnosis.stalled_us;
    if (lasted_us >= PSKV_MAX(self->stall_us, 2 * self->stall_told_us)) {
        pskv_log_write(&job->log, PSKV_LOG_WARNING, "stall: %s", view->diagnosis.sentence);
        self->stall_told_us = lasted_us;
    } else if (lasted_us == 0 && self->stall_told_us > 0) {
        pskv_log_write(&job->log, PSKV_LOG_WARNING, "the stall is over");
        self->stall_told_us = 0;
    }
    pskv_view_free(view);
}
