/* Logs a wait that lasts, again whenever it has lasted twice as long, and then its end. */
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/state.h"

void pskv_stall_tick(pskv_scheduler *scheduler)
{
    if (scheduler->now_us < scheduler->next_stall_check_us)
        return;
    scheduler->next_stall_check_us = scheduler->now_us + PSKV_SECOND;
    pskv_view *view = pskv_view_new(scheduler);
    uint64_t lasted_us = view->diagnosis.stalled_us;
    if (lasted_us >= PSKV_MAX(scheduler->stall_us, 2 * scheduler->stall_told_us)) {
        pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "stall: %s", view->diagnosis.sentence);
        scheduler->stall_told_us = lasted_us;
    } else if (lasted_us == 0 && scheduler->stall_told_us > 0) {
        pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "the stall is over");
        scheduler->stall_told_us = 0;
    }
    pskv_view_free(view);
}
