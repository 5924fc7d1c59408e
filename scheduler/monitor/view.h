/* What the scheduler's core shows of a job, for monitoring. Nothing here changes the job.
 * Strings and arrays that a view points to are the scheduler's, and last until its next event. */
#pragma once

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/control.h"
#include "scheduler/job/notice.h"

#define PSKV_MAX_WAITS 16
#define PSKV_MAX_POINTS 300

typedef struct pskv_monitor pskv_monitor;

typedef enum pskv_activity {
    PSKV_ACTIVITY_MISSING,
    PSKV_ACTIVITY_JOINED, /* the job has not started */
    PSKV_ACTIVITY_COMPUTING,
    PSKV_ACTIVITY_WAITING, /* for other workers */
    PSKV_ACTIVITY_TRANSFERRING,
    PSKV_ACTIVITY_SERVING,
    PSKV_ACTIVITY_SILENT, /* its heartbeats are late */
    PSKV_ACTIVITY_CLOSED,
    PSKV_ACTIVITY_FAILED, /* it is dead, or the first cause of the job's failure */
    PSKV_ACTIVITY_ENDED,
    PSKV_NUM_ACTIVITIES
} pskv_activity;

/* What a node did in some span of time. */
typedef struct pskv_usage {
    uint64_t span_us;
    uint64_t compute_us, others_us, transfer_us; /* a worker's */
    uint64_t busy_us;                            /* a server's */
    /* Time for which requests were open, whether or not anyone waited: for a worker, on its slowest
     * link; for a server, summed over the workers. */
    uint64_t link_us;
    uint64_t sent_bytes, received_bytes, shared_bytes;
    uint64_t pushed_bytes, pulled_bytes;
    uint64_t requests; /* a worker's pushes and pulls */
    uint64_t updates;  /* a server's */
} pskv_usage;

/* Shares of a worker's time. They add up to 1, or are all 0. */
typedef struct pskv_split {
    double compute, others, transfer;
} pskv_split;

/* What a server, or all of them, holds as a primary. */
typedef struct pskv_server_contents {
    uint64_t stored_bytes, held_bytes, rows, candidates;
    pskv_dropped_rows dropped; /* in this job, by any process of its rank; these never fall */
} pskv_server_contents;

typedef struct pskv_node_view {
    pskv_role role;
    uint32_t rank;
    const char *host; /* empty while it is missing */
    pskv_activity activity;
    uint64_t silent_us;
    pskv_usage recent, total;
    const pskv_stats *stats;
    pskv_server_contents contents;
    bool stands_by; /* a server that is the primary of no partition */
} pskv_node_view;

typedef struct pskv_partition_view {
    uint32_t primary, backup; /* ranks; the second may be PSKV_NO_RANK */
    bool is_whole;            /* the backup could take over */
} pskv_partition_view;

typedef enum pskv_hold_up {
    PSKV_HOLD_UP_JOIN,
    PSKV_HOLD_UP_CONNECT,
    PSKV_HOLD_UP_INIT,
    PSKV_HOLD_UP_ROUND,
    PSKV_HOLD_UP_STALENESS,
    PSKV_HOLD_UP_COLLECTIVE,
    PSKV_HOLD_UP_TRANSFER,
    PSKV_HOLD_UP_CHECKPOINT /* one worker saves or restores for all */
} pskv_hold_up;

/* Workers that wait for the same thing. */
typedef struct pskv_group_wait {
    pskv_hold_up kind;
    pskv_collective collective;
    const char *key; /* or NULL */
    uint64_t age_us;
    pskv_ranks waiting, missing, missing_servers;
} pskv_group_wait;

typedef enum pskv_finding {
    PSKV_FINDING_STARTING,
    PSKV_FINDING_MISSING,
    PSKV_FINDING_SILENT,
    PSKV_FINDING_STALLED,
    PSKV_FINDING_SLOW_WORKER,
    PSKV_FINDING_SLOW_LINK,
    PSKV_FINDING_BUSY_SERVER,
    PSKV_FINDING_TRANSFER, /* it takes most of the time, and no one node is to blame */
    PSKV_FINDING_UNEVEN,   /* the same, of waiting for other workers */
    PSKV_FINDING_HEALTHY,
    PSKV_FINDING_FINISHED,
    PSKV_FINDING_FAILED,
    PSKV_FINDING_SERVING,
    PSKV_FINDING_NO_CHECKPOINT,
    PSKV_FINDING_BEHIND, /* a serving job cannot follow its directory */
    PSKV_NUM_FINDINGS
} pskv_finding;

typedef struct pskv_diagnosis {
    pskv_finding finding;
    const pskv_node_view *culprit; /* in the same view, or NULL */
    uint64_t stalled_us;           /* of a stall or a silence; else 0 */
    char sentence[1536];
} pskv_diagnosis;

/* One name that workers report, over the latest values of all that do. */
typedef struct pskv_number_view {
    const char *name;
    uint32_t num_workers;
    double mean, min, max;
} pskv_number_view;

typedef struct pskv_view {
    pskv_job_state state;
    const pskv_error *outcome;
    uint64_t job_id, uptime_us;
    const char *job, *host;
    uint32_t generation;
    uint64_t step_us;      /* the recent time between updates of a key; 0 if unknown */
    uint64_t disk_wait_us; /* of the write to the state file that is under way, or 0 */
    size_t num_keys;
    const pskv_served *served; /* NULL in a job that trains */
    uint64_t served_age_us;    /* now, which is later than the age in `served` */

    uint32_t num_workers, num_servers, num_observers, num_partitions, replicas;
    /* One array, the view's own. It has only the observers that are attached. */
    pskv_node_view *workers, *servers, *observers;
    const pskv_node_view *first_cause; /* of the job's failure, or NULL */
    pskv_partition_view *partitions;   /* the view's own */
    uint32_t num_unbacked;             /* partitions that should have a whole backup, and lack it */
    pskv_server_contents contents;     /* of all servers */
    size_t num_waits;
    pskv_group_wait waits[PSKV_MAX_WAITS]; /* oldest first */
    size_t num_numbers;
    pskv_number_view numbers[PSKV_MAX_NUMBERS];
    pskv_diagnosis diagnosis;
} pskv_view;

/* Takes time in proportion to the number of nodes, whatever the number of keys. */
pskv_view *pskv_view_new(const pskv_monitor *monitor);
void pskv_view_free(pskv_view *view);

/* Such as "running". */
const char *pskv_view_state_name(const pskv_view *view);
const char *pskv_activity_name(pskv_activity activity);
const char *pskv_finding_name(pskv_finding finding);
const char *pskv_group_wait_name(const pskv_group_wait *wait);

static inline pskv_split pskv_usage_split(const pskv_usage *usage)
{
    double all = (double)usage->compute_us + (double)usage->others_us + (double)usage->transfer_us;
    if (all == 0)
        return (pskv_split){0};
    return (pskv_split){(double)usage->compute_us / all, (double)usage->others_us / all,
                        (double)usage->transfer_us / all};
}

/* `amount` for each second of the span; 0 for an empty one. */
static inline double pskv_usage_rate(const pskv_usage *usage, uint64_t amount)
{
    return usage->span_us ? (double)amount / pskv_seconds(usage->span_us) : 0;
}

/* The share of its time in which a server worked. */
static inline double pskv_usage_busy(const pskv_usage *usage)
{
    return usage->span_us ? PSKV_MIN((double)usage->busy_us / (double)usage->span_us, 1.0) : 0;
}

/* Over all servers. A row that several workers push or pull counts for each. */
typedef struct pskv_table_totals {
    uint64_t rows, candidates, stored_bytes, pushed_rows, pulled_rows;
    pskv_dropped_rows dropped; /* with those that a restored checkpoint had counted */
} pskv_table_totals;

typedef struct pskv_key_view {
    const pskv_key_spec *spec;
    bool stored;
    uint64_t version;
    pskv_rule rule; /* as in the last update, or else in init; so is `lr` */
    double lr;
    pskv_table_totals table;
    double pushed_rate, pulled_rate; /* a table's rows a second, recently */
} pskv_key_view;

/* Keys are numbered as they were created. False past the last. */
bool pskv_view_key(const pskv_monitor *monitor, size_t id, pskv_key_view *key);
/* The numbers of the tables that servers have told of, in that order. */
const uint32_t *pskv_view_tables(const pskv_monitor *monitor, size_t *count);

/* The whole job over a short span that ends at `at_us`. */
typedef struct pskv_point {
    uint64_t at_us;
    double pushed_rate, pulled_rate, update_rate; /* a second */
    pskv_split split;
    double numbers[PSKV_MAX_NUMBERS]; /* means, in the view's order; NaN where there is none */
} pskv_point;

/* Points from the job's start until now. They are spread thinner as it grows older. */
const pskv_point *pskv_view_points(const pskv_monitor *monitor, size_t *count);
