/* The job and its nodes: what every other part of the scheduler's core builds on. */
#pragma once

#include "common/base/map.h"
#include "common/base/text.h"
#include "common/wire/channel.h"
#include "scheduler/job/notice.h"

typedef enum pskv_node_state {
    PSKV_NODE_MISSING,
    PSKV_NODE_ACTIVE,
    PSKV_NODE_DISMISSED, /* it was sent END */
    PSKV_NODE_GONE,
    PSKV_NODE_DEAD /* the job goes on, and another process may take its place */
} pskv_node_state;

typedef struct pskv_node {
    pskv_role role;
    uint32_t rank, incarnation;
    pskv_node_state state;
    bool is_expected;   /* dead, and due to be restarted */
    bool routed, ready; /* a worker or observer was sent the routes; it has reached the servers */
    bool is_recovered;  /* it has not connected since this scheduler replayed the journal */
    pskv_join join;
    char reached_at[PSKV_ADDRESS_BYTES]; /* the scheduler's own address on this node's link */
    pskv_channel channel;
    uint64_t last_peer, heard_us, down_us;
    pskv_pulse report;      /* from its latest heartbeat */
    pskv_stats stats;       /* the latest */
    uint64_t suggested_for; /* the last call in which it was told of a misspelt key */
    /* Of an observer: a bit for each class of names that it has been told to ask for again, and not
     * been denied since. It is not journaled, as zeroes only cost a needless message. */
    uint64_t told_of_names;

    /* Workers only. */
    uint32_t first_generation; /* PSKV_NO_GENERATION from its death until a barrier admits it */
    uint64_t known_in_roster;  /* the first roster that has its incarnation */
    bool entered;              /* it is in a collective */
    bool has_master_port;      /* its launcher was told */

    /* `incarnation` and `channel.sent` as of the journal's last entry. */
    uint32_t journaled_incarnation;
    uint64_t journaled_sent;
} pskv_node;

typedef struct pskv_job {
    uint64_t id;
    char name[PSKV_JOB_NAME_BYTES], host[PSKV_HOST_BYTES];
    uint32_t num_workers, num_servers, num_nodes, replicas, max_restarts, min_workers;
    uint16_t master_port; /* of torch.distributed, for the tasks' launchers; or 0 */
    pskv_patience patience;
    pskv_log log;
    pskv_witness witness;

    bool serves; /* checkpoints, to observers */
    bool has_journal;
    bool unjournaled; /* the job has changed since the journal's last entry */
    bool is_writing;  /* that entry is not durable yet */
    uint64_t write_began_us;

    pskv_job_state state;
    pskv_error outcome;
    const pskv_node *culprit; /* of a failure, or NULL */
    uint64_t now_us, created_us, deadline_us;
    /* When the workers' join timeout started: in a supervised job, PSKV_NEVER until one joins. */
    uint64_t workers_due_us;
    uint64_t end_by_us; /* of an ending job, even if some nodes have not left */
    uint64_t slow_rate; /* bytes a second, if rank 0 found the links slow before the start; or 0 */
    bool has_unequal_shares;        /* of the dense keys, among the servers */
    pskv_messages outbox, sendable; /* the first may have to wait for the journal */

    pskv_node *workers, *servers; /* one array of `num_nodes`, workers first */
    pskv_node **observers;        /* `num_observers` places, which may be free */
    size_t observers_capacity;
    uint32_t num_observers, num_joined, num_ready;
    uint32_t num_present;                       /* nodes that are active or dismissed */
    uint32_t num_members, num_closed, num_dead; /* workers */
    uint32_t num_deaths;                        /* of all roles, so far */

    uint32_t generation;
    pskv_roster roster;
    bool roster_changed;    /* in this generation */
    pskv_node *coordinator; /* the worker that is saving or restoring a checkpoint, or NULL */
    pskv_node *saver;       /* the worker whose save goes on beside training, or NULL */
    uint32_t saved_in;      /* the generation that ended with that save's instant */
} pskv_job;

/* The number of indexes for pskv_job_node: workers, servers and observers, in that order. */
static inline uint32_t pskv_job_places(const pskv_job *job)
{
    return job->num_nodes + job->num_observers;
}

static inline pskv_node *pskv_job_node(const pskv_job *job, uint32_t index)
{
    return index < job->num_nodes ? &job->workers[index] : job->observers[index - job->num_nodes];
}

static inline bool pskv_job_has_too_few_workers(const pskv_job *job)
{
    return job->num_workers - job->num_dead < job->min_workers;
}

/* How long the journal's last entry has waited for the disk, or 0 once it is durable. */
static inline uint64_t pskv_job_disk_wait_us(const pskv_job *job)
{
    return job->is_writing ? job->now_us - job->write_began_us : 0;
}

/* Whether a node is due from the start even in a supervised job. A worker is, while its task has
 * yet to ask task 0 for the master port. */
static inline bool pskv_job_awaits_at_once(const pskv_job *job, const pskv_node *node)
{
    return node->role == PSKV_SERVER ||
           (job->master_port && node->rank > 0 && !node->has_master_port);
}

/* Members are the workers that take part in collectives. */
static inline bool pskv_node_is_member(const pskv_node *worker)
{
    return worker->state == PSKV_NODE_ACTIVE && worker->first_generation != PSKV_NO_GENERATION;
}

/* Such as "worker 1 on gpu-b". */
pskv_phrase pskv_node_name(const pskv_node *node);
/* These two do nothing unless the node is active. */
void pskv_node_send(pskv_node *node, pskv_control *control);
void pskv_node_dismiss(pskv_node *node, const pskv_error *outcome);

void pskv_job_init(pskv_job *job, const pskv_settings *settings, uint64_t id, pskv_witness witness,
                   uint64_t now_us);
void pskv_job_clear(pskv_job *job);
pskv_node *pskv_job_add_observer(pskv_job *job);
void pskv_job_notice(pskv_job *job, pskv_notice_type type, const pskv_node *node,
                     const char *message);
/* Since when nodes have been awaited for the start; the present, if none is due yet. */
uint64_t pskv_job_awaited_since_us(const pskv_job *job);
/* Brings the scheduler's deadline forward to `when_us`, if that is sooner. */
void pskv_job_wake_at(pskv_job *job, uint64_t when_us);
/* Sends the outcome to every node. */
void pskv_job_end(pskv_job *job);
/* Ends the job, unless it is ending already. `culprit` may be NULL. */
void pskv_job_fail(pskv_job *job, const pskv_node *culprit, pskv_status status, const char *format,
                   ...) __attribute__((format(printf, 4, 5)));

/* roster.c. Starts a new roster, as the workers' standings or the first generation have changed. */
void pskv_roster_change(pskv_job *job);
/* Sends the roster to `count` servers. */
void pskv_roster_send(const pskv_job *job, pskv_node *first, uint32_t count);
