/* What the scheduler remembers of the nodes' statistics. Part of its state: see state.h. */
#pragma once

#include "scheduler/monitor/view.h"

/* "Recent" is the time since the oldest mark. Marks are a second and a step apart, so that it
 * covers several whole steps however long they take. */
#define PSKV_NUM_MARKS 6

/* One node's. Each usage is a running total, whose span is the time of the report. */
typedef struct pskv_node_record {
    pskv_usage now, at_start, at_point, at_mark[PSKV_NUM_MARKS];
    pskv_split latest; /* between its last two reports */
    uint64_t link_us;  /* as the workers have told it so far */
    uint64_t steps;    /* a server's: it rises as fast as the version of its busiest key */
    uint8_t number_places[PSKV_MAX_NUMBERS]; /* 1 + each one's index among the job's, or 0 */
} pskv_node_record;

typedef struct pskv_table_share {
    uint64_t rows, evictions;
} pskv_table_share;

typedef struct pskv_key_record {
    pskv_key_stats news;      /* with rows and evictions summed over partitions */
    pskv_table_share *shares; /* by partition; NULL until there is a row */
} pskv_key_record;

typedef struct pskv_mark {
    uint64_t at_us, steps;
} pskv_mark;

typedef struct pskv_history {
    uint64_t steps;     /* the most of any server */
    uint64_t num_marks; /* ever made; the arrays are rings */
    pskv_mark marks[PSKV_NUM_MARKS];

    pskv_point *points;
    size_t num_points, points_capacity;
    uint64_t next_point_us, point_gap_us;

    char number_names[PSKV_MAX_NUMBERS][PSKV_MAX_NUMBER_NAME_BYTES + 1];
    size_t num_numbers;

    pskv_key_record *keys; /* by id */
    size_t keys_capacity;
} pskv_history;
