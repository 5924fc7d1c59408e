/* The monitor: it remembers the nodes' statistics, and reads the rest of the core to make views. */
#pragma once

#include "scheduler/monitor/view.h"
#include "scheduler/sync/collective.h"
#include "scheduler/sync/serving.h"

/* A mark is a copy of the running totals, and "recent" is the time since the oldest mark. Marks are
 * at least a second and a step apart, so that "recent" covers several whole steps. */
#define PSKV_NUM_MARKS 6

/* A node's running totals at several times. The `span_us` of each is the time of its report. */
typedef struct pskv_node_history {
    pskv_usage now, at_start, at_point, at_mark[PSKV_NUM_MARKS];
    pskv_split latest;         /* between its last two reports */
    uint64_t link_us;          /* the running total, from the workers' reports */
    uint64_t steps;            /* a server's: it rises as fast as the version of its busiest key */
    pskv_dropped_rows dropped; /* a server's: the rows that it was the first to report */
    uint8_t number_places[PSKV_MAX_NUMBERS]; /* 1 + each number's index in the job's, or 0 */
} pskv_node_history;

/* What was last reported of a table's chunk. */
typedef struct pskv_table_share {
    uint64_t rows, candidates, stored_bytes;
    pskv_dropped_rows dropped;
    pskv_dropped_rows credited; /* the most `dropped_in_job`: servers' histories have these */
} pskv_table_share;

typedef struct pskv_table_history {
    pskv_table_totals now, at_mark[PSKV_NUM_MARKS];
    pskv_table_share shares[]; /* by partition */
} pskv_table_history;

typedef struct pskv_key_history {
    uint64_t version;
    pskv_rule rule;
    double lr;
    pskv_table_history *table; /* or NULL */
} pskv_key_history;

typedef struct pskv_mark {
    uint64_t at_us, steps;
} pskv_mark;

typedef struct pskv_history {
    uint64_t steps;     /* the most `steps` of any server */
    uint64_t num_marks; /* ever made; the arrays are rings */
    pskv_mark marks[PSKV_NUM_MARKS];

    pskv_point *points;
    size_t num_points, points_capacity;
    uint64_t next_point_us, point_gap_us;

    char number_names[PSKV_MAX_NUMBERS][PSKV_MAX_NUMBER_NAME_BYTES + 1];
    size_t num_numbers;

    pskv_node_history *nodes; /* workers, then servers */
    pskv_key_history *keys;   /* by id */
    size_t keys_capacity;
    uint32_t *tables; /* the ids of those that have a table's history */
    size_t num_tables, tables_capacity;
} pskv_history;

struct pskv_monitor {
    pskv_job *job; /* borrowed, as are the next four */
    const pskv_partition_map *partitions;
    const pskv_registry *registry;
    const pskv_job_collectives *collectives;
    const pskv_job_serving *serving;
    pskv_history history;
    uint64_t stall_us, next_stall_check_us;
    uint64_t stall_told_us; /* how long the stall had lasted when it was last logged, or 0 */
};

void pskv_monitor_init(pskv_monitor *self, const pskv_job_collectives *collectives,
                       const pskv_job_serving *serving, double stall_s);
void pskv_monitor_clear(pskv_monitor *self);

/* Takes over the arrays of a worker's or a server's `stats`. */
void pskv_history_take(pskv_monitor *self, pskv_node *node, pskv_stats *stats);
/* Starts the history if the job runs and has none yet. */
void pskv_history_start(pskv_monitor *self);
void pskv_history_tick(pskv_monitor *self);
/* Fills in a node's usage and dropped rows, and returns how it last spent its time. */
pskv_split pskv_history_usage(const pskv_monitor *self, const pskv_node *node,
                              pskv_node_view *view);
/* Fills in a table's totals and rates. */
void pskv_history_table(const pskv_monitor *self, const pskv_table_history *table,
                        pskv_key_view *view);
uint64_t pskv_history_step_us(const pskv_monitor *self);
/* Fills up to PSKV_MAX_NUMBERS, and returns how many. */
size_t pskv_history_numbers(const pskv_monitor *self, pskv_number_view *numbers);

/* Fills the waits of a view that has its nodes. */
void pskv_waits_list(const pskv_monitor *self, pskv_view *view);
void pskv_stall_tick(pskv_monitor *self);
