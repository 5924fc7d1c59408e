/* The scheduler's state, shared by the files of its core and by nothing else. */
#pragma once

#include "common/base/map.h"
#include "common/base/text.h"
#include "common/wire/channel.h"
#include "scheduler/monitor/history.h"

typedef enum pskv_node_state {
    PSKV_NODE_MISSING,
    PSKV_NODE_ACTIVE,
    PSKV_NODE_DISMISSED, /* it was sent END */
    PSKV_NODE_GONE,
    PSKV_NODE_DEAD /* the job goes on, and another process may take its place */
} pskv_node_state;

typedef struct pskv_node {
    pskv_role role;
    uint32_t rank;
    pskv_node_state state;
    uint32_t incarnation;
    bool is_expected;   /* dead, and due to be restarted */
    bool routed, ready; /* workers and observers */
    bool is_recovered;  /* it has not connected since this scheduler read the record */
    pskv_join join;
    char reached_at[PSKV_ADDRESS_BYTES]; /* the scheduler's own address on this node's link */
    pskv_channel channel;
    uint64_t last_peer;
    uint64_t heard_us, down_us;
    pskv_pulse report;
    pskv_stats stats; /* the latest */
    pskv_node_record record;

    /* Workers. */
    uint32_t first_generation; /* PSKV_NO_GENERATION from its death until a barrier admits it */
    uint32_t skipped_restores; /* since then */
    uint64_t known_in_roster;  /* the first that has its incarnation */
    bool entered, arrived;
    pskv_collective collective; /* once it has entered */
    uint64_t rounds;            /* as it said when it entered, in this generation */
    uint64_t arrived_us;
    pskv_buffer *gathered;
    uint64_t gathered_bytes;
    uint64_t relayed[PSKV_OPEN_RESIDUAL_BLOCKS]; /* the performer's last queries to it, or 0 */
    uint64_t steady_since_us;                    /* when its report last changed */
    bool probed;
    uint64_t suggested_for; /* the last call in which it was told of a misspelling */

    bool beside_worker; /* a server, on its host */

    /* What the record has of it. */
    uint32_t recorded_incarnation;
    uint64_t recorded_sent, recorded_gathered_bytes;
} pskv_node;

/* Where a partition is. */
typedef struct pskv_holding {
    uint32_t epoch;
    uint32_t primary, backup; /* ranks; the second may be PSKV_NO_RANK */
    bool serves, is_whole; /* as the primary said: that it serves, and that the backup is whole */
    uint64_t roster;
    uint32_t shunned; /* a backup that did not answer, and until when */
    uint64_t shunned_us;
    uint64_t placed_bytes;
    uint64_t allotted_bytes; /* as its primary was last told; or 0 */
} pskv_holding;

typedef enum pskv_key_state {
    PSKV_KEY_AWAITED, /* workers wait for the rank that is to give its value */
    PSKV_KEY_STORING,
    PSKV_KEY_READY
} pskv_key_state;

/* A worker's init or look-up that has no answer yet. A look-up's spec has no name. */
typedef struct pskv_key_waiter {
    uint32_t rank;
    uint64_t query;
    pskv_key_spec spec;
} pskv_key_waiter;

typedef struct pskv_registered_key {
    char *name;
    pskv_key_state state;
    pskv_key_spec spec; /* once it is no longer awaited */
    uint32_t creator;
    pskv_optimizer optimizer; /* as a checkpoint or a worker last gave it; at first, the spec's */
    bool rule_was_set;        /* by a worker, since the key was created or restored */
    bool restored;            /* its optimizer is a checkpoint's, which an init need not repeat */
    bool restoring;           /* workers are yet to be told */
    bool unrecorded;
    pskv_key_waiter *waiters;
    size_t num_waiters, waiters_capacity;
    TAILQ_ENTRY(pskv_registered_key) link; /* while it is awaited */
} pskv_registered_key;

/* How much of a key a server gets, by whether its host has a worker. The greater is 1. */
typedef struct pskv_shares {
    double beside, apart;
} pskv_shares;
#define PSKV_EQUAL_SHARES ((pskv_shares){1, 1})

struct pskv_scheduler {
    uint32_t num_workers, num_servers, num_nodes;
    uint64_t job_id;
    uint64_t chunk_bytes; /* as set; or 0, to follow the links */
    uint64_t slow_rate;   /* of the links, as rank 0 found it before the start */
    pskv_shares shares;   /* zeroes until they are worked out */
    char job[PSKV_JOB_NAME_BYTES], host[PSKV_HOST_BYTES];
    pskv_patience patience;
    uint32_t replicas, max_restarts, min_workers;
    bool deadlock_warns, keeps_record;
    pskv_log log;
    pskv_witness witness;

    pskv_job_state state;
    pskv_error outcome, last_refusal;
    const pskv_node *culprit; /* of a failure, or NULL */
    uint64_t now_us, created_us, deadline_us, beat_at_us, end_by_us, next_reminder_us;
    pskv_messages outbox;

    pskv_node *workers, *servers; /* one array of `num_nodes`, workers first */
    pskv_map nodes_by_peer;
    pskv_node **observers;
    size_t observers_capacity;
    uint32_t num_observers; /* places for them */
    uint32_t num_joined, num_ready;
    uint32_t num_present; /* active or dismissed */
    /* Of the workers, members are the active ones that take part in collectives. */
    uint32_t num_members, num_closed, num_dead;
    uint32_t num_deaths; /* of all roles, so far */

    pskv_holding *holdings; /* by partition */
    pskv_roster roster;
    bool roster_changed; /* in this generation */

    pskv_map keys_by_name;
    pskv_registered_key **keys; /* by id */
    size_t num_keys, keys_capacity;
    TAILQ_HEAD(, pskv_registered_key) awaited_keys;

    size_t num_storing;

    uint32_t generation, num_arrived; /* members */
    uint32_t num_restores;            /* that have succeeded */
    uint32_t num_idle_restores; /* beside those: that found nothing, with no collective since */
    pskv_node *performer;       /* of the save or restore that is under way */

    uint64_t probe;      /* the number of the last one */
    uint32_t num_probed; /* workers that have confirmed it */
    bool probing, deadlock_told;

    /* What has changed since the last record. */
    bool unrecorded;
    pskv_registered_key **unrecorded_keys;
    size_t num_unrecorded_keys, unrecorded_keys_capacity;

    pskv_history history;
    uint64_t stall_us, next_stall_check_us;
    uint64_t stall_told_us; /* how long the stall had lasted when it was last logged, or 0 */
};

/* Workers, servers and observers, in that order. */
static inline uint32_t pskv_job_places(const pskv_scheduler *scheduler)
{
    return scheduler->num_nodes + scheduler->num_observers;
}

static inline pskv_node *pskv_job_node(const pskv_scheduler *scheduler, uint32_t index)
{
    return index < scheduler->num_nodes ? &scheduler->workers[index]
                                        : scheduler->observers[index - scheduler->num_nodes];
}

static inline pskv_node *pskv_job_primary(const pskv_scheduler *scheduler, uint32_t partition)
{
    return &scheduler->servers[scheduler->holdings[partition].primary];
}

static inline bool pskv_node_is_member(const pskv_node *worker)
{
    return worker->state == PSKV_NODE_ACTIVE && worker->first_generation != PSKV_NO_GENERATION;
}

static inline bool pskv_node_sits_out(const pskv_node *worker)
{
    return worker->entered || worker->first_generation == PSKV_NO_GENERATION;
}

/* scheduler.c */
/* Such as "worker 1 on gpu-b". */
pskv_phrase pskv_node_name(const pskv_node *node);
void pskv_node_send(pskv_node *node, pskv_control *control);
void pskv_job_notice(pskv_scheduler *scheduler, pskv_notice_type type, const pskv_node *node,
                     const char *message);
/* Ends the job, unless it is ending already. `culprit` may be NULL. */
void pskv_job_fail(pskv_scheduler *scheduler, const pskv_node *culprit, pskv_status status,
                   const char *format, ...) __attribute__((format(printf, 4, 5)));
void pskv_job_end(pskv_scheduler *scheduler);
/* Makes sure of a tick by then. */
void pskv_job_wake_at(pskv_scheduler *scheduler, uint64_t when_us);

/* membership.c: joining and leaving. */
void pskv_membership_join(pskv_scheduler *scheduler, uint64_t peer, const pskv_control *control,
                          const char *reached_at);
void pskv_membership_refuse(pskv_scheduler *scheduler, uint64_t peer, const char *who,
                            const pskv_error *why);
void pskv_membership_ready(pskv_scheduler *scheduler, pskv_node *worker);
void pskv_membership_disconnect(pskv_scheduler *scheduler, pskv_node *node);
void pskv_membership_dismiss(pskv_node *node, const pskv_error *outcome);
void pskv_membership_forget(pskv_scheduler *scheduler, pskv_node *node);
/* Shuts an active node out, and leaves its place free. */
void pskv_membership_bury(pskv_scheduler *scheduler, pskv_node *node);
pskv_node *pskv_membership_add_observer(pskv_scheduler *scheduler);

/* memory.c */
/* Tells the primaries whose share of memory has changed. Call it when partitions have moved. */
void pskv_memory_allot(pskv_scheduler *scheduler);
/* What a partition's keys may take. */
uint64_t pskv_memory_of_partition(const pskv_scheduler *scheduler, uint32_t partition);

/* partitions.c */
/* Gives each partition the primary or the backup that it lacks and can have. */
void pskv_partitions_assign(pskv_scheduler *scheduler);
/* Tells the workers and observers that are new where the partitions are, once they would be heard.
 */
void pskv_partitions_route(pskv_scheduler *scheduler);
void pskv_partitions_serving(pskv_scheduler *scheduler, const pskv_node *server,
                             const pskv_serving *news);
/* The last roster that has settled everywhere. */
uint64_t pskv_partitions_roster(const pskv_scheduler *scheduler);
/* A partition that would be lost with the server, or PSKV_NO_RANK. */
uint32_t pskv_partitions_only_on(const pskv_scheduler *scheduler, const pskv_node *server);
void pskv_partitions_replace(pskv_scheduler *scheduler, const pskv_node *dead);

/* deaths.c */
/* The cause reads on from the name of the node, which is active. */
void pskv_deaths_declare(pskv_scheduler *scheduler, pskv_node *node, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* If not, `reason` is what to add to the cause; it may be empty. */
bool pskv_deaths_would_survive(const pskv_scheduler *scheduler, const pskv_node *node,
                               pskv_phrase *reason);
/* Whether the job is set up to go on without some. */
bool pskv_deaths_spare_workers(const pskv_scheduler *scheduler);
bool pskv_deaths_leave_too_few(const pskv_scheduler *scheduler);

/* roster.c */
/* Tells the servers that the workers' standings, or the first generation, have changed. */
void pskv_roster_change(pskv_scheduler *scheduler);
void pskv_roster_send(const pskv_scheduler *scheduler, pskv_node *first, uint32_t count);

/* liveness.c: heartbeats and timeouts. */
void pskv_liveness_tick(pskv_scheduler *scheduler);

/* registry.c: the keys. */
void pskv_registry_init(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control);
void pskv_registry_find(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control);
void pskv_registry_stored(pskv_scheduler *scheduler, pskv_node *worker, const char *name);
/* The lowest rank that is not sitting out, or the number of workers. */
uint32_t pskv_registry_leader(const pskv_scheduler *scheduler);
/* A worker began to sit out, so another may now be the one to give a key its value. */
void pskv_registry_reconsider(pskv_scheduler *scheduler);
/* Each key's encoded spec, as by pskv_gather_pack. */
pskv_buffer *pskv_registry_pack(const pskv_scheduler *scheduler);
void pskv_registry_restore(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control);
void pskv_registry_announce_restored(pskv_scheduler *scheduler);
void pskv_registry_take_rule(pskv_scheduler *scheduler, pskv_control *control);
/* Gives a restarted worker the optimizers that the others have set. */
void pskv_registry_announce_rules(pskv_scheduler *scheduler, uint32_t rank);
/* The name of a key that the worker is storing, or NULL. */
const char *pskv_registry_stored_by(const pskv_scheduler *scheduler, uint32_t rank);
/* Forgets the questions of a worker that has died. */
void pskv_registry_withdraw(pskv_scheduler *scheduler, uint32_t rank);
/* A key that is awaited. */
pskv_registered_key *pskv_registry_add(pskv_scheduler *scheduler, const char *name);
void pskv_registry_drop_waiters(pskv_registered_key *key);
void pskv_registry_clear(pskv_scheduler *scheduler);

/* relay.c */
void pskv_relay_residual(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control);
/* Answers for a worker that has died. */
void pskv_relay_withdraw(pskv_scheduler *scheduler, pskv_node *dead);
/* Before a worker begins to perform. */
void pskv_relay_forget(pskv_scheduler *scheduler);

/* balance.c */
/* Once all nodes have joined. */
pskv_shares pskv_balance_shares(pskv_scheduler *scheduler);

/* placement.c: where a key's chunks go. */
/* Fills in the placement, but for the id. Fails if the servers have no room. */
pskv_status pskv_placement_plan(pskv_scheduler *scheduler, pskv_key_spec *spec, pskv_error *error);
void pskv_placement_reserve(pskv_scheduler *scheduler, const pskv_key_spec *spec);
/* Takes what rank 0 has measured: the bytes a second of a slow link, or 0. */
void pskv_placement_note_rate(pskv_scheduler *scheduler, uint64_t slow_rate);

/* collective.c */
void pskv_collective_enter(pskv_scheduler *scheduler, pskv_node *worker, pskv_collective kind);
void pskv_collective_gather(pskv_scheduler *scheduler, pskv_node *worker,
                            const pskv_control *control);
/* The worker has died. */
void pskv_collective_withdraw(pskv_scheduler *scheduler, pskv_node *worker);
/* Goes on with the collective, or ends the job, if all have arrived or closed. */
void pskv_collective_proceed(pskv_scheduler *scheduler);
void pskv_collective_performed(pskv_scheduler *scheduler, pskv_node *worker, pskv_error *outcome);
void pskv_collective_arrive(pskv_scheduler *scheduler, pskv_node *worker);

/* deadlock.c */
void pskv_deadlock_report(pskv_scheduler *scheduler, pskv_node *worker, const pskv_pulse *report);
void pskv_deadlock_probed(pskv_scheduler *scheduler, pskv_node *worker,
                          const pskv_control *control);
/* The worker did something, so it is not stuck. */
void pskv_deadlock_progress(pskv_scheduler *scheduler, pskv_node *worker);
void pskv_deadlock_tick(pskv_scheduler *scheduler);

/* history.c */
/* Takes over the arrays of `stats`. */
void pskv_history_take(pskv_scheduler *scheduler, pskv_node *node, pskv_stats *stats);
void pskv_history_start(pskv_scheduler *scheduler);
void pskv_history_tick(pskv_scheduler *scheduler);
void pskv_history_clear(pskv_history *history);
pskv_usage pskv_history_recent(const pskv_scheduler *scheduler, const pskv_node *node);
pskv_usage pskv_history_total(const pskv_node *node);
uint64_t pskv_history_step_us(const pskv_scheduler *scheduler);
/* Fills up to PSKV_MAX_NUMBERS, and returns how many. */
size_t pskv_history_numbers(const pskv_scheduler *scheduler, pskv_number_view *numbers);

/* waits.c */
/* Fills the waits of a view that has its nodes. */
void pskv_waits_list(const pskv_scheduler *scheduler, pskv_view *view);

/* stall.c */
void pskv_stall_tick(pskv_scheduler *scheduler);
