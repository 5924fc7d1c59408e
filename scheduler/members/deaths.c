/* What follows a node's death: the job's end, or going on without it. */
#include <stdarg.h>

#include "common/base/error.h"
#include "scheduler/members/membership.h"

bool pskv_deaths_spare_workers(const pskv_job *job)
{
    return job->max_restarts > 0 || job->min_workers < job->num_workers;
}

static bool survives_worker(const pskv_membership *self, const pskv_node *worker,
                            pskv_phrase *reason)
{
    const pskv_job *job = self->job;
    uint32_t lost = job->num_deaths >= job->max_restarts;
    for (uint32_t rank = 0; rank < job->num_workers; rank++)
        lost += job->workers[rank].state == PSKV_NODE_DEAD && !job->workers[rank].is_expected;
    const char *storing = pskv_registry_stored_by(self->registry, worker->rank);
    if (!pskv_deaths_spare_workers(job))
        return false;
    if (job->num_workers - lost < job->min_workers)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; that leaves fewer than %u workers, and no restart", job->min_workers);
    else if (job->serves) /* observers read nothing that is half loaded */
        return true;
    else if (worker == job->coordinator &&
             self->collectives->calls[worker->rank].kind == PSKV_RESTORE)
        pskv_text_append(reason->text, sizeof reason->text, "; it was loading a checkpoint");
    else if (storing)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; it was giving key %s its first value", pskv_quote(storing).text);
    return !reason->text[0];
}

bool pskv_deaths_would_survive(const pskv_membership *self, const pskv_node *node,
                               pskv_phrase *reason)
{
    *reason = (pskv_phrase){""};
    if (self->job->state != PSKV_JOB_RUNNING)
        return false;
    if (node->role == PSKV_WORKER)
        return survives_worker(self, node, reason);
    uint32_t lost = pskv_partitions_only_on(self->partitions, node);
    if (lost != PSKV_NO_RANK && self->job->replicas > 1)
        pskv_text_append(reason->text, sizeof reason->text,
                         "; it had the only whole copy of partition %u", lost);
    return lost == PSKV_NO_RANK;
}

static void go_on_without_worker(pskv_membership *self, pskv_node *worker)
{
    self->job->num_dead++;
    pskv_relay_withdraw(self->collectives, worker);
    pskv_collective_withdraw(self->collectives, worker);
    pskv_registry_withdraw(self->registry, worker->rank);
    pskv_roster_change(self->job); /* their SERVING replies resume a collective */
    pskv_deadlock_progress(self->deadlock, worker);
    pskv_registry_reconsider(self->registry);
}

void pskv_deaths_declare(pskv_membership *self, pskv_node *node, const char *format, ...)
{
    pskv_job *job = self->job;
    pskv_error cause = {PSKV_ERR_JOB_FAILED, ""};
    char text[sizeof cause.message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    pskv_fail(&cause, cause.status, "%s %s", pskv_node_name(node).text, text);
    pskv_phrase reason;
    if (node->role == PSKV_OBSERVER) {
        pskv_log_write(&job->log, PSKV_LOG_INFO, "%s", cause.message);
        pskv_membership_shut_out(self, node);
        return;
    }
    if (!pskv_deaths_would_survive(self, node, &reason)) {
        pskv_job_fail(job, node, cause.status, "%s%s", cause.message, reason.text);
        return;
    }
    node->is_expected = ++job->num_deaths <= job->max_restarts;
    pskv_log_write(&job->log, PSKV_LOG_WARNING, "the job goes on, although %s", cause.message);
    pskv_job_notice(job, PSKV_NOTICE_DIED, node, cause.message);
    pskv_membership_shut_out(self, node);
    if (node->role == PSKV_WORKER)
        go_on_without_worker(self, node);
    else
        pskv_partitions_replace(self->partitions, node);
}
