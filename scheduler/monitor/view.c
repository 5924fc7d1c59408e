#include "scheduler/monitor/view.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "scheduler/monitor/diagnosis.h"
#include "scheduler/state.h"

/* Heartbeats that must be overdue before a node counts as silent. A timeout is at least eight. */
#define LATE_BEATS 4

/* What took most of the time between a worker's last two reports. An instant would flicker. */
static pskv_activity main_activity(const pskv_split *split)
{
    if (split->compute >= PSKV_MAX(split->others, split->transfer))
        return PSKV_ACTIVITY_COMPUTING;
    return split->others >= split->transfer ? PSKV_ACTIVITY_WAITING : PSKV_ACTIVITY_TRANSFERRING;
}

static pskv_activity activity_of(const pskv_scheduler *scheduler, const pskv_node *node)
{
    if (node->state == PSKV_NODE_MISSING)
        return PSKV_ACTIVITY_MISSING;
    if (node == scheduler->culprit || node->state == PSKV_NODE_DEAD)
        return PSKV_ACTIVITY_FAILED;
    if (node->state != PSKV_NODE_ACTIVE)
        return node->arrived && node->collective == PSKV_CLOSE ? PSKV_ACTIVITY_CLOSED
                                                               : PSKV_ACTIVITY_ENDED;
    if (scheduler->now_us - node->heard_us >= LATE_BEATS * scheduler->patience.beat_us)
        return PSKV_ACTIVITY_SILENT;
    if (scheduler->state < PSKV_JOB_RUNNING)
        return PSKV_ACTIVITY_JOINED;
    return node->role == PSKV_SERVER ? PSKV_ACTIVITY_SERVING : main_activity(&node->record.latest);
}

static pskv_node_view view_node(const pskv_scheduler *scheduler, const pskv_node *node)
{
    return (pskv_node_view){
        .role = node->role,
        .rank = node->rank,
        .host = node->join.host,
        .activity = activity_of(scheduler, node),
        .silent_us = node->state == PSKV_NODE_MISSING ? 0 : scheduler->now_us - node->heard_us,
        .recent = pskv_history_recent(scheduler, node),
        .total = pskv_history_total(node),
        .stats = &node->stats,
        .stands_by = node->role == PSKV_SERVER,
    };
}

static void view_nodes(const pskv_scheduler *scheduler, pskv_view *view)
{
    view->workers = pskv_memory_new(pskv_job_places(scheduler), sizeof *view->workers);
    view->servers = view->workers + view->num_workers;
    view->observers = view->servers + view->num_servers;
    for (uint32_t i = 0; i < scheduler->num_nodes; i++) {
        view->workers[i] = view_node(scheduler, &scheduler->workers[i]);
        if (scheduler->culprit == &scheduler->workers[i])
            view->first_cause = &view->workers[i];
    }
    for (uint32_t i = 0; i < scheduler->num_observers; i++)
        if (scheduler->observers[i]->state == PSKV_NODE_ACTIVE)
            view->observers[view->num_observers++] = view_node(scheduler, scheduler->observers[i]);
}

static void view_partitions(const pskv_scheduler *scheduler, pskv_view *view)
{
    view->partitions = pskv_memory_new(view->num_servers, sizeof *view->partitions);
    for (uint32_t i = 0; i < view->num_servers; i++) {
        const pskv_holding *holding = &scheduler->holdings[i];
        view->partitions[i] =
            (pskv_partition_view){holding->primary, holding->backup, holding->is_whole};
        view->servers[holding->primary].stands_by = false;
        view->num_unbacked += view->replicas > 1 && !holding->is_whole;
    }
}

pskv_view *pskv_view_new(const pskv_scheduler *scheduler)
{
    pskv_view *view = pskv_memory_new(1, sizeof *view);
    view->state = scheduler->state;
    view->outcome = &scheduler->outcome;
    view->job_id = scheduler->job_id;
    view->uptime_us = scheduler->now_us - scheduler->created_us;
    view->job = scheduler->job;
    view->host = scheduler->host;
    view->generation = scheduler->generation;
    view->step_us = pskv_history_step_us(scheduler);
    view->num_keys = scheduler->num_keys;
    view->num_workers = scheduler->num_workers;
    view->num_servers = scheduler->num_servers;
    view->replicas = scheduler->replicas;
    view_nodes(scheduler, view);
    view_partitions(scheduler, view);
    view->num_numbers = pskv_history_numbers(scheduler, view->numbers);
    pskv_waits_list(scheduler, view);
    view->diagnosis = pskv_diagnose(view);
    return view;
}

void pskv_view_free(pskv_view *view)
{
    if (!view)
        return;
    free(view->workers);
    free(view->partitions);
    free(view);
}

bool pskv_view_key(const pskv_scheduler *scheduler, size_t id, pskv_key_view *key)
{
    if (id >= scheduler->num_keys)
        return false;
    const pskv_key_spec *spec = &scheduler->keys[id]->spec;
    const pskv_history *history = &scheduler->history;
    pskv_key_stats news =
        id < history->keys_capacity ? history->keys[id].news : (pskv_key_stats){0};
    *key = (pskv_key_view){
        .spec = spec,
        .stored = scheduler->keys[id]->state == PSKV_KEY_READY,
        .version = news.version,
        .rule = news.version ? news.rule : spec->optimizer.rule,
        .lr = news.version ? news.lr : spec->optimizer.lr,
        .rows = news.rows,
        .evictions = news.evictions,
    };
    return true;
}

const pskv_point *pskv_view_points(const pskv_scheduler *scheduler, size_t *count)
{
    *count = scheduler->history.num_points;
    return scheduler->history.points;
}

const char *pskv_view_state_name(const pskv_view *view)
{
    static const char *const names[] = {"joining", "connecting", "running"};
    if (view->state <= PSKV_JOB_RUNNING)
        return names[view->state];
    return view->outcome->status == PSKV_OK ? "finished" : "failed";
}

const char *pskv_activity_name(pskv_activity activity)
{
    static const char *const names[PSKV_NUM_ACTIVITIES] = {
        "missing", "joined", "computing", "waiting", "transferring",
        "serving", "silent", "closed",    "failed",  "ended",
    };
    return names[activity];
}

const char *pskv_finding_name(pskv_finding finding)
{
    static const char *const names[PSKV_NUM_FINDINGS] = {
        "starting",    "missing",  "silent", "stalled", "slow_worker", "slow_link",
        "busy_server", "transfer", "uneven", "healthy", "finished",    "failed",
    };
    return names[finding];
}

const char *pskv_group_wait_name(const pskv_group_wait *wait)
{
    static const char *const names[] = {"join",      "connect", "init",     "round",
                                        "staleness", NULL,      "transfer", "checkpoint"};
    return names[wait->kind] ? names[wait->kind] : pskv_collective_name(wait->collective);
}

pskv_split pskv_usage_split(const pskv_usage *usage)
{
    double all = (double)usage->compute_us + (double)usage->others_us + (double)usage->transfer_us;
    if (all == 0)
        return (pskv_split){0};
    return (pskv_split){(double)usage->compute_us / all, (double)usage->others_us / all,
                        (double)usage->transfer_us / all};
}

double pskv_usage_rate(const pskv_usage *usage, uint64_t amount)
{
    return usage->span_us ? (double)amount / pskv_seconds(usage->span_us) : 0;
}

double pskv_usage_busy(const pskv_usage *usage)
{
    return usage->span_us ? PSKV_MIN((double)usage->busy_us / (double)usage->span_us, 1.0) : 0;
}
