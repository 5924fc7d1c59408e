#include <stdarg.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "scheduler/state.h"

/* How long nodes get to acknowledge a failure. One of them may be the cause. */
#define FAREWELL_US PSKV_SECOND

pskv_scheduler *pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                   pskv_witness witness, uint64_t now_us)
{
    pskv_scheduler *scheduler = pskv_memory_new(1, sizeof *scheduler);
    scheduler->num_workers = (uint32_t)settings->num_workers;
    scheduler->num_servers = (uint32_t)settings->num_servers;
    scheduler->num_nodes = scheduler->num_workers + scheduler->num_servers;
    scheduler->job_id = job_id;
    scheduler->chunk_bytes = (uint64_t)PSKV_MAX(settings->chunk_bytes, 0);
    if (settings->even_placement)
        scheduler->shares = PSKV_EQUAL_SHARES;
    pskv_text_copy(scheduler->job, sizeof scheduler->job, settings->job ? settings->job : "");
    pskv_text_copy(scheduler->host, sizeof scheduler->host, settings->host);
    scheduler->patience = settings->patience;
    scheduler->replicas = (uint32_t)settings->replicas;
    scheduler->max_restarts = (uint32_t)settings->max_restarts;
    scheduler->min_workers =
        (uint32_t)(settings->min_workers > 0 ? settings->min_workers : settings->num_workers);
    scheduler->keeps_record = settings->state_file;
    scheduler->num_members = scheduler->num_workers;
    scheduler->deadlock_warns = settings->deadlock_warns;
    scheduler->stall_us = (uint64_t)(settings->stall_s * 1e6);
    scheduler->log = settings->log;
    scheduler->witness = witness;
    scheduler->now_us = scheduler->created_us = scheduler->deadline_us = now_us;
    scheduler->next_reminder_us = now_us + settings->patience.silence_us;
    STAILQ_INIT(&scheduler->outbox);
    TAILQ_INIT(&scheduler->awaited_keys);

    scheduler->workers = pskv_memory_new(scheduler->num_nodes, sizeof(pskv_node));
    scheduler->servers = scheduler->workers + scheduler->num_workers;
    for (uint32_t i = 0; i < scheduler->num_nodes; i++) {
        pskv_node *node = &scheduler->workers[i];
        node->role = i < scheduler->num_workers ? PSKV_WORKER : PSKV_SERVER;
        node->rank = i < scheduler->num_workers ? i : i - scheduler->num_workers;
        pskv_channel_init(&node->channel, &scheduler->outbox);
    }
    scheduler->holdings = pskv_memory_new(scheduler->num_servers, sizeof *scheduler->holdings);
    for (uint32_t partition = 0; partition < scheduler->num_servers; partition++)
        scheduler->holdings[partition] =
            (pskv_holding){.primary = partition, .backup = PSKV_NO_RANK};
    return scheduler;
}

void pskv_scheduler_free(pskv_scheduler *scheduler)
{
    if (!scheduler)
        return;
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++) {
        pskv_node *node = pskv_job_node(scheduler, i);
        pskv_channel_clear(&node->channel);
        pskv_buffer_unref(node->gathered);
        pskv_stats_clear(&node->stats);
        if (i >= scheduler->num_nodes)
            free(node);
    }
    pskv_history_clear(&scheduler->history);
    pskv_registry_clear(scheduler);
    pskv_map_clear(&scheduler->nodes_by_peer);
    pskv_messages_clear(&scheduler->outbox);
    free(scheduler->holdings);
    free(scheduler->observers);
    free(scheduler->workers);
    free(scheduler);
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

void pskv_job_notice(pskv_scheduler *scheduler, pskv_notice_type type, const pskv_node *node,
                     const char *message)
{
    pskv_notice notice = {
        .type = type,
        .role = node ? node->role : PSKV_SCHEDULER,
        .rank = node ? node->rank : PSKV_NO_RANK,
        .host = node ? node->join.host : scheduler->host,
        .message = message,
    };
    if (scheduler->witness.notice)
        scheduler->witness.notice(scheduler->witness.context, &notice);
}

void pskv_job_wake_at(pskv_scheduler *scheduler, uint64_t when_us)
{
    scheduler->deadline_us = PSKV_MIN(scheduler->deadline_us, when_us);
}

void pskv_job_end(pskv_scheduler *scheduler)
{
    bool failed = scheduler->outcome.status != PSKV_OK;
    scheduler->state = PSKV_JOB_ENDING;
    scheduler->end_by_us = failed ? scheduler->now_us + FAREWELL_US : PSKV_NEVER;
    for (uint32_t i = 0; i < pskv_job_places(scheduler); i++)
        pskv_membership_dismiss(pskv_job_node(scheduler, i), &scheduler->outcome);
    pskv_job_wake_at(scheduler, scheduler->now_us);
}

void pskv_job_fail(pskv_scheduler *scheduler, const pskv_node *culprit, pskv_status status,
                   const char *format, ...)
{
    if (scheduler->state >= PSKV_JOB_ENDING)
        return;
    char cause[2 * sizeof scheduler->outcome.message];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    pskv_fail(&scheduler->outcome, status, "%s", cause);
    scheduler->culprit = culprit;
    pskv_job_notice(scheduler, PSKV_NOTICE_FAILED, culprit, scheduler->outcome.message);
    pskv_job_end(scheduler);
}

static void take_from_worker(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control)
{
    if (control->type == PSKV_BEAT) {
        pskv_deadlock_report(scheduler, worker, &control->report);
        return;
    }
    if (control->type == PSKV_PROBED) {
        pskv_deadlock_probed(scheduler, worker, control);
        return;
    }
    pskv_deadlock_progress(scheduler, worker);
    switch (control->type) {
    case PSKV_READY:
        if (worker->rank == 0 && worker->incarnation == 1 && !worker->ready)
            pskv_placement_note_rate(scheduler, control->slow_rate);
        pskv_membership_ready(scheduler, worker);
        if (scheduler->state == PSKV_JOB_RUNNING && scheduler->history.num_marks == 0)
            pskv_history_start(scheduler);
        break;
    case PSKV_KEY_INIT:
        pskv_registry_init(scheduler, worker, control);
        break;
    case PSKV_KEY_RESTORE:
        pskv_registry_restore(scheduler, worker, control);
        break;
    case PSKV_KEY_RULE:
        pskv_registry_take_rule(scheduler, control);
        break;
    case PSKV_PERFORMED:
        pskv_collective_performed(scheduler, worker, &control->outcome);
        break;
    case PSKV_RESIDUAL_READ:
    case PSKV_RESIDUAL_ADD:
    case PSKV_RESIDUAL_DONE:
        pskv_relay_residual(scheduler, worker, control);
        break;
    case PSKV_KEY_FIND:
        pskv_registry_find(scheduler, worker, control);
        break;
    case PSKV_KEY_STORED:
        pskv_registry_stored(scheduler, worker, control->spec.name);
        break;
    case PSKV_ENTER:
        worker->rounds = control->rounds;
        pskv_collective_enter(scheduler, worker, control->collective);
        break;
    case PSKV_GATHER:
        pskv_collective_gather(scheduler, worker, control);
        break;
    case PSKV_ARRIVE:
        worker->arrived_us = scheduler->now_us;
        pskv_collective_arrive(scheduler, worker);
        break;
    default:
        break;
    }
}

static void take_from_observer(pskv_scheduler *scheduler, pskv_node *observer,
                               pskv_control *control)
{
    if (control->type == PSKV_READY)
        pskv_membership_ready(scheduler, observer);
    else if (control->type == PSKV_KEY_FIND)
        pskv_registry_find(scheduler, observer, control);
    else if (control->type == PSKV_ARRIVE)
        pskv_membership_dismiss(observer, &(pskv_error){PSKV_OK, ""});
}

static void take_from_node(pskv_scheduler *scheduler, pskv_node *node, pskv_control *control)
{
    node->heard_us = scheduler->now_us;
    if (!pskv_channel_accept(&node->channel, control))
        return;
    if (control->type == PSKV_GOODBYE && node->state == PSKV_NODE_DISMISSED)
        pskv_membership_forget(scheduler, node);
    if (node->state != PSKV_NODE_ACTIVE)
        return;
    scheduler->unrecorded |= control->number > 0 && control->type != PSKV_STATS;
    if (control->type == PSKV_FAIL)
        pskv_deaths_declare(scheduler, node, "%s", control->outcome.message);
    else if (node->role == PSKV_OBSERVER)
        take_from_observer(scheduler, node, control);
    else if (control->type == PSKV_SERVING && node->role == PSKV_SERVER)
        pskv_partitions_serving(scheduler, node, &control->serving);
    else if (control->type == PSKV_STATS)
        pskv_history_take(scheduler, node, &control->stats);
    else if (node->role == PSKV_WORKER)
        take_from_worker(scheduler, node, control);
    else if (control->type == PSKV_BEAT)
        node->report = control->report;
}

void pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer, const pskv_message *message,
                            const char *reached_at, uint64_t now_us)
{
    scheduler->now_us = now_us;
    pskv_control control;
    pskv_node *node = pskv_map_get(&scheduler->nodes_by_peer, &peer, sizeof peer);
    if (!pskv_control_decode(message, &control)) {
        if (node && node->role != PSKV_OBSERVER)
            pskv_job_fail(scheduler, node, PSKV_ERR_REFUSED, "%s " PSKV_OTHER_BUILD,
                          pskv_node_name(node).text);
        else
            pskv_membership_refuse(scheduler, peer, "a node",
                                   &(pskv_error){PSKV_ERR_REFUSED, "it " PSKV_OTHER_BUILD});
        return;
    }
    if (node)
        take_from_node(scheduler, node, &control);
    else if (control.type == PSKV_JOIN)
        pskv_membership_join(scheduler, peer, &control, reached_at);
    pskv_control_clear(&control);
}

void pskv_scheduler_down(pskv_scheduler *scheduler, uint64_t peer, uint64_t now_us)
{
    scheduler->now_us = now_us;
    pskv_node *node = pskv_map_get(&scheduler->nodes_by_peer, &peer, sizeof peer);
    if (node)
        pskv_membership_disconnect(scheduler, node);
}

void pskv_scheduler_note_refusal(pskv_scheduler *scheduler, const pskv_error *why)
{
    scheduler->last_refusal = *why;
}

void pskv_scheduler_abort(pskv_scheduler *scheduler, const pskv_error *cause, uint64_t now_us)
{
    scheduler->now_us = now_us;
    pskv_job_fail(scheduler, NULL, cause->status, "the scheduler on %s %s", scheduler->host,
                  cause->message);
}

void pskv_scheduler_tick(pskv_scheduler *scheduler, uint64_t now_us)
{
    scheduler->now_us = now_us;
    if (now_us < scheduler->deadline_us)
        return;
    scheduler->deadline_us = now_us + scheduler->patience.beat_us;
    pskv_liveness_tick(scheduler);
    if (scheduler->state == PSKV_JOB_RUNNING) {
        pskv_partitions_assign(scheduler);
        pskv_deadlock_tick(scheduler);
        pskv_history_tick(scheduler);
        pskv_stall_tick(scheduler);
    }
    if (scheduler->state != PSKV_JOB_ENDING)
        return;
    pskv_job_wake_at(scheduler, scheduler->end_by_us);
    if (scheduler->num_present == 0 || now_us >= scheduler->end_by_us) {
        scheduler->state = PSKV_JOB_ENDED;
        scheduler->deadline_us = PSKV_NEVER;
    }
}

uint64_t pskv_scheduler_deadline(const pskv_scheduler *scheduler)
{
    return scheduler->deadline_us;
}

void pskv_scheduler_flush(pskv_scheduler *scheduler, pskv_messages *messages)
{
    STAILQ_CONCAT(messages, &scheduler->outbox);
}

const pskv_error *pskv_scheduler_outcome(const pskv_scheduler *scheduler)
{
    return scheduler->state == PSKV_JOB_ENDED ? &scheduler->outcome : NULL;
}

bool pskv_scheduler_has_started(const pskv_scheduler *scheduler)
{
    return scheduler->state != PSKV_JOB_JOINING;
}
