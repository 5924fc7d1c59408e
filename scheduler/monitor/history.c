/* Keeps the nodes' statistics: their totals, marks to subtract from those, and points for plots. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "scheduler/monitor/monitor.h"

#define MARK_GAP_US PSKV_SECOND
#define LONGEST_MARK_GAP_US (60 * PSKV_SECOND)

void pskv_monitor_init(pskv_monitor *self, const pskv_job_collectives *collectives,
                       const pskv_job_serving *serving, double stall_s)
{
    *self = (pskv_monitor){collectives->job,
                           collectives->partitions,
                           collectives->registry,
                           collectives,
                           serving,
                           .stall_us = (uint64_t)(stall_s * 1e6)};
    self->history.nodes = pskv_memory_new(self->job->num_nodes, sizeof *self->history.nodes);
}

void pskv_monitor_clear(pskv_monitor *self)
{
    for (size_t id = 0; id < self->history.keys_capacity; id++)
        free(self->history.keys[id].table);
    free(self->history.tables);
    free(self->history.keys);
    free(self->history.nodes);
    free(self->history.points);
}

static pskv_node_history *history_of(const pskv_monitor *self, const pskv_node *node)
{
    return &self->history.nodes[node - self->job->workers];
}

static uint64_t less(uint64_t total, uint64_t earlier)
{
    return total > earlier ? total - earlier : 0;
}

static pskv_usage usage_since(const pskv_usage *now, const pskv_usage *then)
{
    return (pskv_usage){
        .span_us = less(now->span_us, then->span_us),
        .compute_us = less(now->compute_us, then->compute_us),
        .others_us = less(now->others_us, then->others_us),
        .transfer_us = less(now->transfer_us, then->transfer_us),
        .busy_us = less(now->busy_us, then->busy_us),
        .link_us = less(now->link_us, then->link_us),
        .sent_bytes = less(now->sent_bytes, then->sent_bytes),
        .received_bytes = less(now->received_bytes, then->received_bytes),
        .shared_bytes = less(now->shared_bytes, then->shared_bytes),
        .pushed_bytes = less(now->pushed_bytes, then->pushed_bytes),
        .pulled_bytes = less(now->pulled_bytes, then->pulled_bytes),
        .requests = less(now->requests, then->requests),
        .updates = less(now->updates, then->updates),
    };
}

static void take_totals(pskv_node_history *own, const pskv_stats *stats, uint64_t now_us)
{
    pskv_usage before = own->now;
    own->now = (pskv_usage){
        .span_us = now_us,
        .compute_us = stats->compute_us,
        .others_us = stats->others_us,
        .transfer_us = stats->transfer_us,
        .busy_us = stats->busy_us,
        .link_us = own->link_us,
        .sent_bytes = stats->net.sent_bytes,
        .received_bytes = stats->net.received_bytes,
        .shared_bytes = stats->net.shared_bytes,
        .pushed_bytes = stats->pushed_bytes,
        .pulled_bytes = stats->pulled_bytes,
        .requests = stats->pushes + stats->pulls,
        .updates = stats->updates,
    };
    pskv_usage change = usage_since(&own->now, &before);
    if (change.compute_us || change.others_us || change.transfer_us)
        own->latest = pskv_usage_split(&change);
}

static void take_links(pskv_monitor *self, pskv_node *worker, const pskv_stats *stats)
{
    const pskv_stats *before = &worker->stats;
    uint64_t slowest_us = 0;
    for (size_t i = 0; i < PSKV_MIN(stats->num_links, self->job->num_servers); i++) {
        uint64_t more_us =
            less(stats->link_busy_us[i], i < before->num_links ? before->link_busy_us[i] : 0);
        history_of(self, &self->job->servers[i])->link_us += more_us;
        slowest_us = PSKV_MAX(slowest_us, more_us);
    }
    history_of(self, worker)->link_us += slowest_us;
}

static uint8_t place_number(pskv_history *history, const char *name)
{
    size_t index = 0;
    while (index < history->num_numbers && strcmp(history->number_names[index], name) != 0)
        index++;
    if (index == PSKV_MAX_NUMBERS || !pskv_text_is_utf8(name))
        return 0;
    if (index == history->num_numbers)
        pskv_text_copy(history->number_names[history->num_numbers++],
                       sizeof history->number_names[0], name);
    return (uint8_t)(index + 1);
}

/* A backup that takes over has its primary's counts, or is about to reach them, so a server is
 * credited only with what goes beyond all earlier reports of the chunk. */
static void credit_dropped(pskv_node_history *server, pskv_table_share *share,
                           pskv_dropped_rows in_job)
{
    pskv_dropped_rows more = {less(in_job.expired, share->credited.expired),
                              less(in_job.evicted, share->credited.evicted),
                              less(in_job.deleted, share->credited.deleted)};
    pskv_dropped_rows_add(&share->credited, more);
    pskv_dropped_rows_add(&server->dropped, more);
}

static void take_table_share(pskv_monitor *self, const pskv_node *server,
                             const pskv_key_stats *report)
{
    pskv_history *history = &self->history;
    pskv_table_history *table = history->keys[report->key].table;
    if (!table) {
        size_t bytes = sizeof *table + self->partitions->num_partitions * sizeof *table->shares;
        table = history->keys[report->key].table = pskv_memory_new(1, bytes);
        history->tables = pskv_memory_grow(history->tables, &history->tables_capacity,
                                           history->num_tables + 1, sizeof *history->tables);
        history->tables[history->num_tables++] = report->key;
    }
    pskv_table_share *share = &table->shares[report->partition];
    table->now.rows += report->rows - share->rows;
    table->now.candidates += report->candidates - share->candidates;
    pskv_dropped_rows_add(&table->now.dropped,
                          pskv_dropped_rows_minus(report->dropped, share->dropped));
    table->now.stored_bytes += report->stored_bytes - share->stored_bytes;
    table->now.pushed_rows += report->pushed_rows;
    table->now.pulled_rows += report->pulled_rows;
    *share = (pskv_table_share){report->rows, report->candidates, report->stored_bytes,
                                report->dropped, share->credited};
    credit_dropped(history_of(self, server), share, report->dropped_in_job);
}

static void take_key_stats(pskv_monitor *self, pskv_node *server, const pskv_stats *stats)
{
    pskv_history *history = &self->history;
    uint64_t steps = 0;
    for (size_t i = 0; i < stats->num_key_stats; i++) {
        const pskv_key_stats *report = &stats->key_stats[i];
        if (report->key >= self->registry->num_keys ||
            report->partition >= self->partitions->num_partitions)
            continue;
        history->keys = pskv_memory_grow(history->keys, &history->keys_capacity, report->key + 1,
                                         sizeof *history->keys);
        pskv_key_history *key = &history->keys[report->key];
        const pskv_key_spec *spec = &self->registry->keys[report->key]->spec;
        /* The first chunk has the key's version, which a restore can take back. */
        if (report->partition == spec->first_partition) {
            steps = PSKV_MAX(steps, less(report->version, key->version));
            key->version = report->version;
            key->rule = report->rule;
            key->lr = report->lr;
        }
        if (spec->table)
            take_table_share(self, server, report);
    }
    history_of(self, server)->steps += steps;
    history->steps = PSKV_MAX(history->steps, history_of(self, server)->steps);
}

void pskv_history_take(pskv_monitor *self, pskv_node *node, pskv_stats *stats)
{
    if (node->role == PSKV_SERVER)
        take_key_stats(self, node, stats);
    else
        take_links(self, node, stats);
    take_totals(history_of(self, node), stats, self->job->now_us);
    /* A worker's names keep their order, so only new ones need looking up. */
    for (size_t i = node->stats.num_numbers; i < stats->num_numbers; i++)
        history_of(self, node)->number_places[i] =
            place_number(&self->history, stats->numbers[i].name);
    pskv_stats_clear(&node->stats);
    node->stats = *stats;
    *stats = (pskv_stats){0};
}

size_t pskv_history_numbers(const pskv_monitor *self, pskv_number_view *numbers)
{
    const pskv_history *history = &self->history;
    for (size_t i = 0; i < history->num_numbers; i++)
        numbers[i] = (pskv_number_view){.name = history->number_names[i], .min = NAN, .max = NAN};
    for (uint32_t rank = 0; rank < self->job->num_workers; rank++) {
        const pskv_node *worker = &self->job->workers[rank];
        for (size_t i = 0; i < worker->stats.num_numbers; i++) {
            if (!history_of(self, worker)->number_places[i])
                continue;
            pskv_number_view *number = &numbers[history_of(self, worker)->number_places[i] - 1];
            double value = worker->stats.numbers[i].value;
            number->num_workers++;
            number->mean += value;
            number->min = fmin(number->min, value);
            number->max = fmax(number->max, value);
        }
    }
    for (size_t i = 0; i < history->num_numbers; i++)
        numbers[i].mean = numbers[i].num_workers ? numbers[i].mean / numbers[i].num_workers : NAN;
    return history->num_numbers;
}

static void add_split(pskv_split *sum, pskv_split split, double weight)
{
    sum->compute += weight * split.compute;
    sum->others += weight * split.others;
    sum->transfer += weight * split.transfer;
}

/* Rates are computed for each node, since its reports do not come at the times of the points. */
static pskv_point make_point(pskv_monitor *self)
{
    pskv_job *job = self->job;
    pskv_point point = {.at_us = job->now_us - job->created_us};
    pskv_usage workers = {0};
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        pskv_node_history *own = &self->history.nodes[i];
        pskv_usage usage = usage_since(&own->now, &own->at_point);
        own->at_point = own->now;
        point.update_rate += pskv_usage_rate(&usage, usage.updates);
        if (i >= job->num_workers)
            continue;
        point.pushed_rate += pskv_usage_rate(&usage, usage.pushed_bytes);
        point.pulled_rate += pskv_usage_rate(&usage, usage.pulled_bytes);
        workers.compute_us += usage.compute_us;
        workers.others_us += usage.others_us;
        workers.transfer_us += usage.transfer_us;
    }
    point.split = pskv_usage_split(&workers);
    pskv_number_view numbers[PSKV_MAX_NUMBERS];
    size_t num_numbers = pskv_history_numbers(self, numbers);
    for (size_t i = 0; i < PSKV_MAX_NUMBERS; i++)
        point.numbers[i] = i < num_numbers ? numbers[i].mean : NAN;
    return point;
}

static void merge_pairs(pskv_history *history)
{
    for (size_t i = 0; i < history->num_points / 2; i++) {
        pskv_point first = history->points[2 * i], second = history->points[2 * i + 1];
        pskv_point *merged = &history->points[i];
        *merged = (pskv_point){
            .at_us = second.at_us,
            .pushed_rate = (first.pushed_rate + second.pushed_rate) / 2,
            .pulled_rate = (first.pulled_rate + second.pulled_rate) / 2,
            .update_rate = (first.update_rate + second.update_rate) / 2,
        };
        add_split(&merged->split, first.split, 0.5);
        add_split(&merged->split, second.split, 0.5);
        memcpy(merged->numbers, second.numbers, sizeof merged->numbers);
    }
    history->num_points /= 2;
    history->point_gap_us *= 2;
}

static void add_point(pskv_monitor *self)
{
    pskv_history *history = &self->history;
    history->points = pskv_memory_grow(history->points, &history->points_capacity,
                                       history->num_points + 1, sizeof *history->points);
    history->points[history->num_points++] = make_point(self);
    if (history->num_points == PSKV_MAX_POINTS)
        merge_pairs(history);
    history->next_point_us = self->job->now_us + history->point_gap_us;
}

static void add_mark(pskv_monitor *self)
{
    pskv_history *history = &self->history;
    size_t slot = history->num_marks++ % PSKV_NUM_MARKS;
    history->marks[slot] = (pskv_mark){self->job->now_us, history->steps};
    for (uint32_t i = 0; i < self->job->num_nodes; i++)
        history->nodes[i].at_mark[slot] = history->nodes[i].now;
    for (size_t i = 0; i < history->num_tables; i++) {
        pskv_table_history *table = history->keys[history->tables[i]].table;
        table->at_mark[slot] = table->now;
    }
}

static size_t oldest_slot(const pskv_history *history)
{
    return history->num_marks < PSKV_NUM_MARKS ? 0 : history->num_marks % PSKV_NUM_MARKS;
}

static const pskv_mark *newest_mark(const pskv_history *history)
{
    return &history->marks[(history->num_marks + PSKV_NUM_MARKS - 1) % PSKV_NUM_MARKS];
}

void pskv_history_start(pskv_monitor *self)
{
    pskv_job *job = self->job;
    if (job->state != PSKV_JOB_RUNNING || self->history.num_marks > 0)
        return;
    for (uint32_t i = 0; i < job->num_nodes; i++) {
        pskv_node_history *own = &self->history.nodes[i];
        own->now.span_us = job->now_us;
        own->at_start = own->at_point = own->now;
    }
    self->history.point_gap_us = PSKV_SECOND;
    self->history.next_point_us = job->now_us + PSKV_SECOND;
    add_mark(self);
}

void pskv_history_tick(pskv_monitor *self)
{
    pskv_history *history = &self->history;
    pskv_history_start(self); /* for a job that was recovered */
    const pskv_mark *newest = newest_mark(history);
    bool stepped = history->steps == 0 || history->steps > newest->steps;
    if (self->job->now_us >= newest->at_us + (stepped ? MARK_GAP_US : LONGEST_MARK_GAP_US))
        add_mark(self);
    if (self->job->now_us >= history->next_point_us)
        add_point(self);
    pskv_job_wake_at(self->job, history->next_point_us);
}

pskv_split pskv_history_usage(const pskv_monitor *self, const pskv_node *node, pskv_node_view *view)
{
    if (node->role == PSKV_OBSERVER)
        return (pskv_split){0};
    const pskv_node_history *own = history_of(self, node);
    view->recent = usage_since(&own->now, &own->at_mark[oldest_slot(&self->history)]);
    view->total = usage_since(&own->now, &own->at_start);
    view->contents.dropped = own->dropped;
    return own->latest;
}

void pskv_history_table(const pskv_monitor *self, const pskv_table_history *table,
                        pskv_key_view *view)
{
    const pskv_history *history = &self->history;
    const pskv_mark *from = &history->marks[oldest_slot(history)], *newest = newest_mark(history);
    /* Marks wait for steps, so once those have stopped, the earlier ones are not recent. */
    if (less(self->job->now_us, newest->at_us) >
        PSKV_MAX(newest->at_us - from->at_us, PSKV_NUM_MARKS * MARK_GAP_US))
        from = newest;
    pskv_usage recent = {.span_us = less(self->job->now_us, from->at_us)};
    const pskv_table_totals *then = &table->at_mark[from - history->marks];
    view->table = table->now;
    view->pushed_rate = pskv_usage_rate(&recent, table->now.pushed_rows - then->pushed_rows);
    view->pulled_rate = pskv_usage_rate(&recent, table->now.pulled_rows - then->pulled_rows);
}

uint64_t pskv_history_step_us(const pskv_monitor *self)
{
    const pskv_history *history = &self->history;
    const pskv_mark *oldest = &history->marks[oldest_slot(history)], *newest = newest_mark(history);
    if (newest->steps <= oldest->steps)
        return 0;
    return (newest->at_us - oldest->at_us) / (newest->steps - oldest->steps);
}
