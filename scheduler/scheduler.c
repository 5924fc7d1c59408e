#include "scheduler/scheduler.h"

#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "scheduler/journal/journal.h"
#include "scheduler/members/membership.h"
#include "scheduler/monitor/monitor.h"
#include "scheduler/sync/serving.h"

/* How long nodes get to acknowledge a failure. One of them may be the cause. */
#define FAREWELL_US PSKV_SECOND

/* Each part may use those before it. */
struct pskv_scheduler {
    pskv_job job;
    pskv_partition_map partitions;
    pskv_registry registry;
    pskv_job_collectives collectives;
    pskv_job_serving serving;
    pskv_deadlock deadlock;
    pskv_membership membership;
    pskv_journal journal;
    pskv_monitor monitor;
};

pskv_scheduler *pskv_scheduler_new(const pskv_settings *settings, uint64_t job_id,
                                   pskv_witness witness, uint64_t now_us)
{
    pskv_scheduler *made = pskv_memory_new(1, sizeof *made);
    pskv_job_init(&made->job, settings, job_id, witness, now_us);
    pskv_partitions_init(&made->partitions, &made->job, settings);
    pskv_registry_init(&made->registry, &made->partitions, settings);
    pskv_collective_init(&made->collectives, &made->registry);
    made->serving.job = &made->job;
    pskv_deadlock_init(&made->deadlock, &made->partitions, settings->deadlock_warns);
    made->membership = (pskv_membership){&made->job, &made->partitions, &made->registry,
                                         &made->collectives, .deadlock = &made->deadlock};
    made->journal = (pskv_journal){&made->job,      &made->partitions,
                                   &made->registry, &made->collectives,
                                   &made->deadlock, STAILQ_HEAD_INITIALIZER(made->journal.held),
                                   &made->serving};
    pskv_monitor_init(&made->monitor, &made->collectives, &made->serving, settings->stall_s);
    return made;
}

void pskv_scheduler_free(pskv_scheduler *scheduler)
{
    if (!scheduler)
        return;
    pskv_monitor_clear(&scheduler->monitor);
    pskv_messages_clear(&scheduler->journal.held);
    pskv_map_clear(&scheduler->membership.nodes_by_peer);
    pskv_deadlock_clear(&scheduler->deadlock);
    pskv_serving_clear(&scheduler->serving);
    pskv_collective_clear(&scheduler->collectives);
    pskv_registry_clear(&scheduler->registry);
    pskv_partitions_clear(&scheduler->partitions);
    pskv_job_clear(&scheduler->job);
    free(scheduler);
}

const pskv_monitor *pskv_scheduler_monitor(const pskv_scheduler *scheduler)
{
    return &scheduler->monitor;
}

pskv_journal *pskv_scheduler_journal(pskv_scheduler *scheduler)
{
    return &scheduler->journal;
}

static void take_from_worker(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control)
{
    if (control->type == PSKV_BEAT) {
        pskv_deadlock_report(&scheduler->deadlock, worker, &control->report);
        return;
    }
    if (control->type == PSKV_PROBED) {
        pskv_deadlock_probed(&scheduler->deadlock, worker, control);
        return;
    }
    pskv_deadlock_progress(&scheduler->deadlock, worker);
    switch (control->type) {
    case PSKV_READY:
        if (worker->rank == 0 && worker->incarnation == 1 && !worker->ready)
            pskv_placement_note_rate(&scheduler->registry, control->slow_rate);
        pskv_membership_ready(&scheduler->job, worker);
        pskv_history_start(&scheduler->monitor);
        break;
    case PSKV_KEY_INIT:
        pskv_registry_declare(&scheduler->registry, worker, control);
        break;
    case PSKV_KEY_RESTORE:
        pskv_registry_restore(&scheduler->registry, worker, control);
        break;
    case PSKV_KEY_RESERVE:
        pskv_registry_reserve(&scheduler->registry, worker, control);
        break;
    case PSKV_KEY_RULE:
        pskv_registry_take_rule(&scheduler->registry, control);
        break;
    case PSKV_PERFORMED:
        pskv_collective_end_checkpoint(&scheduler->collectives, worker, control);
        break;
    case PSKV_SAVED:
        pskv_collective_end_save(&scheduler->collectives, worker, &control->outcome);
        break;
    case PSKV_SERVED:
        pskv_serving_publish(&scheduler->serving, &control->served);
        break;
    case PSKV_RESIDUAL_READ:
    case PSKV_RESIDUAL_ADD:
    case PSKV_RESIDUAL_DONE:
        pskv_relay_residual(&scheduler->collectives, worker, control);
        break;
    case PSKV_KEY_FIND:
        pskv_registry_find(&scheduler->registry, worker, control);
        break;
    case PSKV_KEY_STORED:
        if (pskv_registry_stored(&scheduler->registry, worker, control->spec.name))
            pskv_collective_proceed(&scheduler->collectives);
        break;
    case PSKV_ENTER:
        pskv_collective_enter(&scheduler->collectives, worker, control);
        break;
    case PSKV_GATHER:
        pskv_collective_gather(&scheduler->collectives, worker, control);
        break;
    case PSKV_ARRIVE:
        pskv_collective_arrive(&scheduler->collectives, worker);
        break;
    default:
        break;
    }
}

/* Goes on with what has waited for the servers to keep room. */
static void resume_keys(pskv_scheduler *scheduler)
{
    if (pskv_memory_is_unsettled(&scheduler->partitions))
        return;
    pskv_messages questions = STAILQ_HEAD_INITIALIZER(questions);
    STAILQ_CONCAT(&questions, &scheduler->registry.postponed);
    for (pskv_message *question; (question = pskv_messages_pop(&questions));) {
        pskv_control control;
        if (pskv_control_decode(question, &control)) {
            take_from_worker(scheduler, &scheduler->job.workers[question->peer], &control);
            pskv_control_clear(&control);
        }
        pskv_message_free(question);
    }
    pskv_registry_reconsider(&scheduler->registry);
    pskv_memory_release(&scheduler->partitions);
}

static void take_from_server(pskv_scheduler *scheduler, pskv_node *server, pskv_control *control)
{
    if (control->type == PSKV_BEAT) {
        server->report = control->report;
    } else if (control->type == PSKV_ALLOTTED) {
        pskv_memory_take_answer(&scheduler->partitions, server, &control->allotted);
        resume_keys(scheduler);
    } else if (control->type == PSKV_SERVING &&
               pskv_partitions_serving(&scheduler->partitions, server, &control->serving)) {
        resume_keys(scheduler);
        pskv_collective_proceed(&scheduler->collectives);
    }
}

static void take_from_observer(pskv_scheduler *scheduler, pskv_node *observer,
                               pskv_control *control)
{
    if (control->type == PSKV_READY)
        pskv_serving_admit(&scheduler->serving, observer);
    if (control->type == PSKV_READY)
        pskv_membership_ready(&scheduler->job, observer);
    else if (control->type == PSKV_READING && scheduler->job.serves)
        pskv_serving_take_reads(&scheduler->serving, observer, control);
    else if (control->type == PSKV_KEY_FIND)
        pskv_registry_find(&scheduler->registry, observer, control);
    else if (control->type == PSKV_ARRIVE)
        pskv_node_dismiss(observer, &(pskv_error){PSKV_OK, ""});
}

static void take_from_node(pskv_scheduler *scheduler, pskv_node *node, pskv_control *control)
{
    node->heard_us = scheduler->job.now_us;
    if (!pskv_channel_accept(&node->channel, control))
        return;
    if (control->type == PSKV_GOODBYE && node->state == PSKV_NODE_DISMISSED)
        pskv_membership_forget(&scheduler->job, node);
    if (node->state != PSKV_NODE_ACTIVE)
        return;
    scheduler->job.unjournaled |= control->number > 0 && control->type != PSKV_STATS;
    if (control->type == PSKV_FAIL)
        pskv_deaths_declare(&scheduler->membership, node, "%s", control->outcome.message);
    else if (node->role == PSKV_OBSERVER)
        take_from_observer(scheduler, node, control);
    else if (control->type == PSKV_STATS)
        pskv_history_take(&scheduler->monitor, node, &control->stats);
    else if (node->role == PSKV_WORKER)
        take_from_worker(scheduler, node, control);
    else
        take_from_server(scheduler, node, control);
}

void pskv_scheduler_receive(pskv_scheduler *scheduler, uint64_t peer, const pskv_message *message,
                            const char *reached_at, uint64_t now_us)
{
    scheduler->job.now_us = now_us;
    pskv_control control;
    pskv_node *node = pskv_map_get(&scheduler->membership.nodes_by_peer, &peer, sizeof peer);
    if (!pskv_control_decode(message, &control)) {
        if (node && node->role != PSKV_OBSERVER)
            pskv_job_fail(&scheduler->job, node, PSKV_ERR_REFUSED, "%s " PSKV_OTHER_BUILD,
                          pskv_node_name(node).text);
        else
            pskv_membership_refuse(&scheduler->membership, peer, "a node",
                                   &(pskv_error){PSKV_ERR_REFUSED, "it " PSKV_OTHER_BUILD});
        return;
    }
    if (node)
        take_from_node(scheduler, node, &control);
    else if (control.type == PSKV_JOIN)
        pskv_membership_join(&scheduler->membership, peer, &control, reached_at);
    pskv_control_clear(&control);
}

void pskv_scheduler_down(pskv_scheduler *scheduler, uint64_t peer, uint64_t now_us)
{
    scheduler->job.now_us = now_us;
    pskv_node *node = pskv_map_get(&scheduler->membership.nodes_by_peer, &peer, sizeof peer);
    if (node)
        pskv_membership_disconnect(&scheduler->membership, node);
}

void pskv_scheduler_note_refusal(pskv_scheduler *scheduler, const pskv_error *why)
{
    scheduler->membership.last_refusal = *why;
}

void pskv_scheduler_abort(pskv_scheduler *scheduler, const pskv_error *cause, uint64_t now_us)
{
    scheduler->job.now_us = now_us;
    pskv_job_fail(&scheduler->job, NULL, cause->status, "the scheduler on %s %s",
                  scheduler->job.host, cause->message);
}

void pskv_scheduler_tick(pskv_scheduler *scheduler, uint64_t now_us)
{
    pskv_job *job = &scheduler->job;
    job->now_us = now_us;
    if (now_us < job->deadline_us)
        return;
    job->deadline_us = now_us + job->patience.beat_us;
    pskv_liveness_tick(&scheduler->membership);
    if (job->state == PSKV_JOB_RUNNING) {
        pskv_partitions_assign(&scheduler->partitions);
        pskv_deadlock_tick(&scheduler->deadlock);
        pskv_history_tick(&scheduler->monitor);
    }
    if (job->state == PSKV_JOB_RUNNING || job->is_writing)
        pskv_stall_tick(&scheduler->monitor);
    if (job->state != PSKV_JOB_ENDING || pskv_journal_holds_messages(&scheduler->journal))
        return;
    if (job->outcome.status != PSKV_OK)
        job->end_by_us = PSKV_MIN(job->end_by_us, now_us + FAREWELL_US);
    pskv_job_wake_at(job, job->end_by_us);
    if (job->num_present == 0 || now_us >= job->end_by_us) {
        job->state = PSKV_JOB_ENDED;
        job->deadline_us = PSKV_NEVER;
    }
}

uint64_t pskv_scheduler_deadline(const pskv_scheduler *scheduler)
{
    return scheduler->job.deadline_us;
}

void pskv_scheduler_flush(pskv_scheduler *scheduler, pskv_messages *messages)
{
    STAILQ_CONCAT(messages, &scheduler->job.sendable);
    if (!pskv_journal_holds_messages(&scheduler->journal))
        STAILQ_CONCAT(messages, &scheduler->job.outbox);
}

const pskv_error *pskv_scheduler_outcome(const pskv_scheduler *scheduler)
{
    return scheduler->job.state == PSKV_JOB_ENDED ? &scheduler->job.outcome : NULL;
}

bool pskv_scheduler_has_started(const pskv_scheduler *scheduler)
{
    return scheduler->job.state != PSKV_JOB_JOINING;
}
