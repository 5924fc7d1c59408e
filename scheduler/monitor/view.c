#include "scheduler/monitor/view.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "scheduler/monitor/diagnosis.h"
#include "scheduler/monitor/monitor.h"

/* Heartbeats that must be overdue before a node counts as silent. A timeout is at least eight. */
#define LATE_BEATS 4

/* What took most of the time between a worker's last two reports, which flickers less than a state
 * sampled at one instant. */
static pskv_activity main_activity(const pskv_split *split)
{
    if (split->compute >= PSKV_MAX(split->others, split->transfer))
        return PSKV_ACTIVITY_COMPUTING;
    return split->others >= split->transfer ? PSKV_ACTIVITY_WAITING : PSKV_ACTIVITY_TRANSFERRING;
}

static pskv_activity activity_of(const pskv_monitor *monitor, const pskv_node *node,
                                 pskv_split latest)
{
    const pskv_job *job = monitor->job;
    if (node->state == PSKV_NODE_MISSING)
        return PSKV_ACTIVITY_MISSING;
    if (node == job->culprit || node->state == PSKV_NODE_DEAD)
        return PSKV_ACTIVITY_FAILED;
    if (node->state != PSKV_NODE_ACTIVE)
        return pskv_collective_has_closed(monitor->collectives, node) ? PSKV_ACTIVITY_CLOSED
                                                                      : PSKV_ACTIVITY_ENDED;
    if (job->now_us - node->heard_us >= LATE_BEATS * job->patience.beat_us)
        return PSKV_ACTIVITY_SILENT;
    if (job->state < PSKV_JOB_RUNNING)
        return PSKV_ACTIVITY_JOINED;
    return node->role == PSKV_SERVER || job->serves ? PSKV_ACTIVITY_SERVING
                                                    : main_activity(&latest);
}

static pskv_node_view view_node(const pskv_monitor *monitor, const pskv_node *node)
{
    pskv_node_view view = {
        .role = node->role,
        .rank = node->rank,
        .host = node->join.host,
        .silent_us = node->state == PSKV_NODE_MISSING ? 0 : monitor->job->now_us - node->heard_us,
        .stats = &node->stats,
        .stands_by = node->role == PSKV_SERVER,
    };
    view.activity = activity_of(monitor, node, pskv_history_usage(monitor, node, &view));
    return view;
}

static void view_nodes(const pskv_monitor *monitor, pskv_view *view)
{
    const pskv_job *job = monitor->job;
    view->workers = pskv_memory_new(pskv_job_places(job), sizeof *view->workers);
    view->servers = view->workers + view->num_workers;
    view->observers = view->servers + view->num_servers;
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        view->workers[i] = view_node(monitor, &job->workers[i]);
        if (job->culprit == &job->workers[i])
            view->first_cause = &view->workers[i];
    }
    for (uint32_t i = 0; i < job->num_observers; i++)
        if (job->observers[i]->state == PSKV_NODE_ACTIVE)
            view->observers[view->num_observers++] = view_node(monitor, job->observers[i]);
}

static void view_partitions(const pskv_monitor *monitor, pskv_view *view)
{
    view->partitions = pskv_memory_new(view->num_partitions, sizeof *view->partitions);
    for (uint32_t i = 0; i < view->num_partitions; i++) {
        const pskv_holding *holding = &monitor->partitions->holdings[i];
        view->partitions[i] =
            (pskv_partition_view){holding->primary, holding->backup, holding->is_whole};
        view->servers[holding->primary].stands_by = false;
        view->num_unbacked += view->replicas > 1 && !holding->is_whole;
    }
}

/* A dead server's last report counts only until others have taken over what it held. */
static void view_contents(pskv_view *view)
{
    pskv_server_contents *all = &view->contents;
    for (pskv_node_view *server = view->servers; server < view->observers; server++) {
        const pskv_stats *stats = server->stats;
        pskv_server_contents *own = &server->contents;
        if (!server->stands_by)
            *own = (pskv_server_contents){stats->stored_bytes, stats->held_bytes, stats->rows,
                                          stats->candidates, own->dropped};
        all->stored_bytes += own->stored_bytes;
        all->held_bytes += own->held_bytes;
        all->rows += own->rows;
        all->candidates += own->candidates;
        pskv_dropped_rows_add(&all->dropped, own->dropped);
    }
}

pskv_view *pskv_view_new(const pskv_monitor *monitor)
{
    const pskv_job *job = monitor->job;
    pskv_view *view = pskv_memory_new(1, sizeof *view);
    view->state = job->state;
    view->outcome = &job->outcome;
    view->job_id = job->id;
    view->uptime_us = job->now_us - job->created_us;
    view->job = job->name;
    view->host = job->host;
    view->generation = job->generation;
    view->step_us = pskv_history_step_us(monitor);
    view->disk_wait_us = pskv_job_disk_wait_us(job);
    view->num_keys = monitor->registry->num_keys;
    if (job->serves) {
        view->served = &monitor->serving->served;
        view->served_age_us = view->served->age_us + job->now_us - monitor->serving->served_at_us;
    }
    view->num_workers = job->num_workers;
    view->num_servers = job->num_servers;
    view->num_partitions = monitor->partitions->num_partitions;
    view->replicas = job->replicas;
    view_nodes(monitor, view);
    view_partitions(monitor, view);
    view_contents(view);
    view->num_numbers = pskv_history_numbers(monitor, view->numbers);
    pskv_waits_list(monitor, view);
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

bool pskv_view_key(const pskv_monitor *monitor, size_t id, pskv_key_view *key)
{
    if (id >= monitor->registry->num_keys)
        return false;
    const pskv_key_spec *spec = &monitor->registry->keys[id]->spec;
    const pskv_history *history = &monitor->history;
    pskv_key_history stats =
        id < history->keys_capacity ? history->keys[id] : (pskv_key_history){0};
    *key = (pskv_key_view){
        .spec = spec,
        .stored = monitor->registry->keys[id]->state == PSKV_KEY_READY,
        .version = stats.version,
        .rule = stats.version ? stats.rule : spec->optimizer.rule,
        .lr = stats.version ? stats.lr : spec->optimizer.lr,
    };
    if (stats.table)
        pskv_history_table(monitor, stats.table, key);
    return true;
}

const uint32_t *pskv_view_tables(const pskv_monitor *monitor, size_t *count)
{
    *count = monitor->history.num_tables;
    return monitor->history.tables;
}

const pskv_point *pskv_view_points(const pskv_monitor *monitor, size_t *count)
{
    *count = monitor->history.num_points;
    return monitor->history.points;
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
        "starting",  "missing",     "silent",   "stalled",       "slow_worker",
        "slow_link", "busy_server", "transfer", "uneven",        "healthy",
        "finished",  "failed",      "serving",  "no_checkpoint", "behind",
    };
    return names[finding];
}

const char *pskv_group_wait_name(const pskv_group_wait *wait)
{
    static const char *const names[] = {"join",      "connect", "init",     "round",
                                        "staleness", NULL,      "transfer", "checkpoint"};
    return names[wait->kind] ? names[wait->kind] : pskv_collective_name(wait->collective);
}
