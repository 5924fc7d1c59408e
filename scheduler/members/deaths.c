/* What follows a node's death: the job's end, or going on without it. */
#include <stdarg.h>

#include "common/base/error.h"
#include "scheduler/state.h"

bool pskv_deaths_spare_workers(const pskv_scheduler *scheduler)
{
    return scheduler->max_restarts > 0 || scheduler->min_workers < scheduler->num_workers;
}

bool pskv_deaths_leave_too_few(const pskv_scheduler *scheduler)
{
    return scheduler->num_workers - scheduler->num_dead < scheduler->min_workers;
}

static bool survives_worker(const pskv_scheduler *scheduler, const pskv_node *worker,
                            pskv_phrase *reason)
{
    uint32_t lost = scheduler->num_deaths >= scheduler->max_restarts;
    for (uint32_t rank = 0; rank < scheduler->num_workers; rank++)
        lost += scheduler->workers[rank].state == PSKV_NODE_DEAD &&
                !scheduler->workers[rank].is_expected;
    const char *storing = pskv_registry_stored_by(scheduler, worker->rank);
    if (!pskv_deaths_spare_workers(scheduler))
        return false;
    if (scheduler->num_workers - lost < scheduler->min_workers)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; that leaves fewer than %u workers, and no restart",
                         scheduler->min_workers);
    else if (worker == scheduler->performer && worker->collective == PSKV_RESTORE)
        pskv_text_append(reason->text, sizeof reason->text, "; it was loading a checkpoint");
    else if (storing)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; it was giving key %s its first value", pskv_quote(storing).text);
    return !reason->text[0];
}

bool pskv_deaths_would_survive(const pskv_scheduler *scheduler, const pskv_node *node,
                               pskv_phrase *reason)
{
    *reason = (pskv_phrase){""};
    if (scheduler->state != PSKV_JOB_RUNNING)
        return false;
    if (node->role == PSKV_WORKER)
        return survives_worker(scheduler, node, reason);
    uint32_t lost = pskv_partitions_only_on(scheduler, node);
    if (lost != PSKV_NO_RANK && scheduler->replicas > 1)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; it had the only whole copy of partition %u", lost);
    return lost == PSKV_NO_RANK;
}

static void go_on_without_worker(pskv_scheduler *scheduler, pskv_node *worker)
{
    scheduler->num_dead++;
    pskv_relay_withdraw(scheduler, worker);
    pskv_collective_withdraw(scheduler, worker);
    pskv_registry_withdraw(scheduler, worker->rank);
    pskv_roster_change(scheduler); /* the servers' answers let a collective go on */
    pskv_deadlock_progress(scheduler, worker);
    pskv_registry_reconsider(scheduler);
}

void pskv_deaths_declare(pskv_scheduler *scheduler, pskv_node *node, const char *format, ...)
{
    pskv_error cause = {PSKV_ERR_JOB_FAILED, ""};
    char text[sizeof cause.message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    pskv_fail(&cause, cause.status, "%s %s", pskv_node_name(node).text, text);
    pskv_phrase reason;
    if (node->role == PSKV_OBSERVER) {
        pskv_log_write(&scheduler->log, PSKV_LOG_INFO, "%s", cause.message);
        pskv_membership_bury(scheduler, node);
        return;
    }
    if (!pskv_deaths_would_survive(scheduler, node, &reason)) {
        pskv_job_fail(scheduler, node, cause.status, "%s%s", cause.message, reason.text);
        return;
    }
    node->is_expected = ++scheduler->num_deaths <= scheduler->max_restarts;
    pskv_log_write(&scheduler->log, PSKV_LOG_WARNING, "the job goes on, although %s",
                   cause.message);
    pskv_job_notice(scheduler, PSKV_NOTICE_DIED, node, cause.message);
    pskv_membership_bury(scheduler, node);
    if (node->role == PSKV_WORKER)
        go_on_without_worker(scheduler, node);
    else
        pskv_partitions_replace(scheduler, node);
}
