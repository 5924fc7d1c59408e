/* The scheduler's state, shared by the files of its core and by nothing else. */
#pragma once

#include "common/map.h"
#include "common/text.h"
#include "common/wire/channel.h"
#include "scheduler/history.h"

typedef enum pskv_node_state {
    PSKV_NODE_MISSING,
    PSKV_NODE_ACTIVE,
    PSKV_NODE_DISMISSED, /* it was sent END */
    PSKV_NODE_GONE
} pskv_node_state;

typedef struct pskv_node {
    pskv_role role;
    uint32_t rank;
    pskv_node_state state;
    pskv_join join;
    char reached_at[PSKV_ADDRESS_BYTES]; /* the scheduler's own address on this node's link */
    pskv_channel channel;
    uint64_t last_peer;
    uint64_t heard_us, down_us;
    pskv_pulse report;
    pskv_stats stats; /* the latest */
    pskv_node_record record;

    /* Workers. */
    bool ready, entered, arrived;
    pskv_collective collective; /* once it has entered */
    uint64_t arrived_us;
    pskv_buffer *gathered;
    uint64_t steady_since_us; /* when its report last changed */
    bool probed;
    uint64_t suggested_for; /* the last call in which it was told of a misspelling */

    /* Servers. */
    uint64_t placed_bytes;
    bool beside_worker; /* on its host */
} pskv_node;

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
    bool restored;  /* its optimizer is a checkpoint's, which an init need not repeat */
    bool restoring; /* workers are yet to be told */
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
    uint64_t job_id, chunk_bytes;
    pskv_shares shares; /* zeroes until they are worked out */
    char job[PSKV_JOB_NAME_BYTES], host[PSKV_HOST_BYTES];
    pskv_patience patience;
    bool deadlock_warns;
    pskv_log log;
    pskv_observer observer;

    pskv_job_state state;
    pskv_error outcome, last_refusal;
    const pskv_node *culprit; /* of a failure, or NULL */
    uint64_t now_us, created_us, deadline_us, beat_at_us, end_by_us, next_reminder_us;
    pskv_messages outbox;

    pskv_node *workers, *servers; /* one array of `num_nodes`, workers first */
    pskv_map nodes_by_peer;
    uint32_t num_joined, num_ready, num_closed, num_gone;

    pskv_map keys_by_name;
    pskv_registered_key **keys; /* by id */
    size_t num_keys, keys_capacity;
    TAILQ_HEAD(, pskv_registered_key) awaited_keys;

    size_t num_storing;

    uint32_t generation, num_arrived;
    pskv_node *performer; /* of the save or restore that is under way */

    uint64_t probe;      /* the number of the last one */
    uint32_t num_probed; /* workers that have confirmed it */
    bool probing, deadlock_told;

    pskv_history history;
    uint64_t stall_us, next_stall_check_us;
    uint64_t stall_told_us; /* how long the stall had lasted when it was last logged, or 0 */
};

/* scheduler.c */
/* Such as "worker 1 on gpu-b". */
pskv_phrase pskv_node_name(const pskv_node *node);
void pskv_node_send(pskv_node *node, pskv_control *control);
void pskv_job_notice(pskv_scheduler *scheduler, pskv_notice_type type, const pskv_node *node);
/* Ends the job, unless it is ending already. `culprit` may be NULL. */
void pskv_job_fail(pskv_scheduler *scheduler, const pskv_node *culprit, pskv_status status,
                   const char *format, ...) __attribute__((format(printf, 4, 5)));
void pskv_job_end(pskv_scheduler *scheduler);
/* Makes sure of a tick by then. */
void pskv_job_wake_at(pskv_scheduler *scheduler, uint64_t when_us);

/* membership.c: joining and leaving. */
void pskv_membership_join(pskv_scheduler *scheduler, uint64_t peer, const pskv_join *join,
                          const char *reached_at);
void pskv_membership_refuse(pskv_scheduler *scheduler, uint64_t peer, const char *who,
                            const pskv_error *why);
void pskv_membership_ready(pskv_scheduler *scheduler, pskv_node *worker);
void pskv_membership_disconnect(pskv_scheduler *scheduler, pskv_node *node);
void pskv_membership_dismiss(pskv_node *node, const pskv_error *outcome);
void pskv_membership_forget(pskv_scheduler *scheduler, pskv_node *node);

/* liveness.c: heartbeats and timeouts. */
void pskv_liveness_tick(pskv_scheduler *scheduler);

/* registry.c: the keys. */
void pskv_registry_init(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control);
void pskv_registry_find(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control);
void pskv_registry_stored(pskv_scheduler *scheduler, pskv_node *worker, const char *name);
/* A worker began to sit out, so another may now be the one to give a key its value. */
void pskv_registry_reconsider(pskv_scheduler *scheduler);
/* Each key's encoded spec, as by pskv_gather_pack. */
pskv_buffer *pskv_registry_pack(const pskv_scheduler *scheduler);
void pskv_registry_restore(pskv_scheduler *scheduler, pskv_node *worker, pskv_control *control);
void pskv_registry_announce_restored(pskv_scheduler *scheduler);
void pskv_registry_clear(pskv_scheduler *scheduler);

/* relay.c */
void pskv_relay_residual(pskv_scheduler *scheduler, pskv_node *worker, const pskv_control *control);

/* balance.c */
/* Once all nodes have joined. */
pskv_shares pskv_balance_shares(pskv_scheduler *scheduler);

/* placement.c: where a key's chunks go. */
/* Fills in the placement, but for the id. Fails if the servers have no room. */
pskv_status pskv_placement_plan(pskv_scheduler *scheduler, pskv_key_spec *spec, pskv_error *error);
void pskv_placement_reserve(pskv_scheduler *scheduler, const pskv_key_spec *spec);

/* collective.c */
void pskv_collective_enter(pskv_scheduler *scheduler, pskv_node *worker, pskv_collective kind);
void pskv_collective_gather(pskv_scheduler *scheduler, pskv_node *worker,
                            const pskv_control *control);
/* Goes on with the collective, if all have arrived. */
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
