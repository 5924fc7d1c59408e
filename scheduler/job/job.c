#include "scheduler/job/job.h"

#include <stdarg.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"

void pskv_job_init(pskv_job *job, const pskv_settings *settings, uint64_t id, pskv_witness witness,
                   uint64_t now_us)
{
    *job = (pskv_job){.id = id, .witness = witness};
    job->num_workers = (uint32_t)settings->num_workers;
    job->num_servers = (uint32_t)settings->num_servers;
    job->num_nodes = job->num_workers + job->num_servers;
    pskv_text_copy(job->name, sizeof job->name, settings->job ? settings->job : "");
    pskv_text_copy(job->host, sizeof job->host, settings->host);
    job->master_port = (uint16_t)PSKV_MAX(settings->master_port, 0);
    job->patience = settings->patience;
    job->replicas = (uint32_t)settings->replicas;
    job->max_restarts = (uint32_t)settings->max_restarts;
    job->min_workers =
        (uint32_t)(settings->min_workers > 0 ? settings->min_workers : settings->num_workers);
    job->serves = settings->serves;
    job->has_journal = settings->state_file;
    job->num_members = job->num_workers;
    job->log = settings->log;
    job->now_us = job->created_us = job->deadline_us = now_us;
    job->workers_due_us = settings->supervised ? PSKV_NEVER : now_us;
    STAILQ_INIT(&job->outbox);
    STAILQ_INIT(&job->sendable);

    job->workers = pskv_memory_new(job->num_nodes, sizeof(pskv_node));
    job->servers = job->workers + job->num_workers;
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        pskv_node *node = &job->workers[i];
        node->role = i < job->num_workers ? PSKV_WORKER : PSKV_SERVER;
        node->rank = i < job->num_workers ? i : i - job->num_workers;
        pskv_channel_init(&node->channel, &job->outbox);
    }
}

void pskv_job_clear(pskv_job *job)
{
    for (uint32_t i = 0; i < pskv_job_places(job); i++) {
        pskv_node *node = pskv_job_node(job, i);
        pskv_channel_clear(&node->channel);
        pskv_stats_clear(&node->stats);
        if (i >= job->num_nodes)
            free(node);
    }
    pskv_messages_clear(&job->outbox);
    pskv_messages_clear(&job->sendable);
    free(job->observers);
    free(job->workers);
}

pskv_node *pskv_job_add_observer(pskv_job *job)
{
    pskv_node *observer = pskv_memory_new(1, sizeof *observer);
    observer->role = PSKV_OBSERVER;
    observer->rank = job->num_observers++;
    pskv_channel_init(&observer->channel, &job->outbox);
    job->observers = pskv_memory_grow(job->observers, &job->observers_capacity, job->num_observers,
                                      sizeof(pskv_node *));
    return job->observers[observer->rank] = observer;
}

pskv_phrase pskv_node_name(const pskv_node *node)
{
    pskv_phrase name;
    snprintf(name.text, sizeof name.text, "%s %u on %s", pskv_role_name(node->role), node->rank,
             node->join.host);
    return name;
}

void pskv_node_send(pskv_node *node, pskv_control *control)
{
    if (node->state == PSKV_NODE_ACTIVE)
        pskv_channel_send(&node->channel, control);
}

void pskv_node_dismiss(pskv_node *node, const pskv_error *outcome)
{
    if (node->state != PSKV_NODE_ACTIVE)
        return;
    pskv_node_send(node, &(pskv_control){.type = PSKV_END, .outcome = *outcome});
    node->state = PSKV_NODE_DISMISSED;
}

void pskv_job_notice(pskv_job *job, pskv_notice_type type, const pskv_node *node,
                     const char *message)
{
    pskv_notice notice = {
        .type = type,
        .role = node ? node->role : PSKV_SCHEDULER,
        .rank = node ? node->rank : PSKV_NO_RANK,
        .host = node ? node->join.host : job->host,
        .message = message,
    };
    if (job->witness.notice)
        job->witness.notice(job->witness.context, &notice);
}

uint64_t pskv_job_awaited_since_us(const pskv_job *job)
{
    for (const pskv_node *node = job->workers; node < job->workers + job->num_nodes; node++)
        if (node->state == PSKV_NODE_MISSING && pskv_job_awaits_at_once(job, node))
            return job->created_us;
    return PSKV_MIN(job->workers_due_us, job->now_us);
}

void pskv_job_wake_at(pskv_job *job, uint64_t when_us)
{
    job->deadline_us = PSKV_MIN(job->deadline_us, when_us);
}

void pskv_job_end(pskv_job *job)
{
    job->state = PSKV_JOB_ENDING;
    job->end_by_us = PSKV_NEVER;
    for (uint32_t i = 0; i < pskv_job_places(job); i++)
        pskv_node_dismiss(pskv_job_node(job, i), &job->outcome);
    pskv_job_wake_at(job, job->now_us);
}

void pskv_job_fail(pskv_job *job, const pskv_node *culprit, pskv_status status, const char *format,
                   ...)
{
    if (job->state >= PSKV_JOB_ENDING)
        return;
    char cause[2 * sizeof job->outcome.message];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    pskv_fail(&job->outcome, status, "%s", cause);
    job->culprit = culprit;
    pskv_job_notice(job, PSKV_NOTICE_FAILED, culprit, job->outcome.message);
    pskv_job_end(job);
}
