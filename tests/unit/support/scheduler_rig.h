/* The scheduler's core among made-up nodes, which say only what a test has them say. Nodes are
 * numbered with the workers first, then the servers, then observers. */
#pragma once

#include "common/base/clock.h"
#include "scheduler/scheduler.h"

#define RIG_NODES 8
#define RIG_BEAT_US (500 * PSKV_MS)
#define RIG_MEMORY_BYTES (1 << 20) /* of a server, for each replica */

typedef struct rig_node {
    pskv_join join;
    uint64_t peer; /* 0 while there is no process */
    uint64_t sent, heard;
    pskv_error outcome;                     /* of the last denial, refusal or end */
    uint64_t num_keys_placed, num_reserved; /* a worker's answers that were no refusals */
    /* A server answers each allotment with its `table_bytes`, unless it is slow. */
    uint64_t table_bytes, unanswered;
    bool is_slow;
    uint64_t primary_bytes; /* of its last allotment */
    bool led_without_room;  /* it was made a primary while those were 0 */
    pskv_pulse report;      /* what its heartbeats say */
    bool must_wait_longer;  /* for a failover, as the last heartbeat said */
    uint16_t master_port;   /* from its last WELCOME */
} rig_node;

typedef struct scheduler_rig {
    pskv_settings settings;
    pskv_scheduler *scheduler; /* the caller frees it */
    uint64_t now_us, last_peer;
    rig_node nodes[RIG_NODES];
    bool (*write_entry)(void); /* if it is NULL or returns false, the journal's entry is dropped */
} scheduler_rig;

/* With nobody joined. `settings` needs only the counts. */
void rig_open(scheduler_rig *rig, pskv_settings settings);
/* Has all workers and servers join, and starts the job. */
void rig_start(scheduler_rig *rig);
/* A new process joins. */
void rig_spawn(scheduler_rig *rig, size_t node);
/* The same process joins again. */
void rig_connect(scheduler_rig *rig, size_t node);
void rig_kill(scheduler_rig *rig, size_t node);
void rig_say(scheduler_rig *rig, size_t node, pskv_control control);
/* Each primary says that it serves, with the latest roster, and that its backup is whole. */
void rig_serve(scheduler_rig *rig);
/* Enters a collective, and arrives. */
void rig_meet(scheduler_rig *rig, size_t worker, pskv_collective kind);
/* Asks for a key of floats. Unless the worker is denied, it is then to store it. */
void rig_init(scheduler_rig *rig, size_t worker, const char *name, uint64_t bytes);
void rig_init_table(scheduler_rig *rig, size_t worker, const char *name, uint64_t rows, size_t dim);
/* Lets the time pass, with heartbeats. */
void rig_wait(scheduler_rig *rig, uint64_t span_us);
