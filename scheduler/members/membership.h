/* Nodes join, fall silent, die and leave; this tells the other parts of the core what follows. */
#pragma once

#include "scheduler/sync/collective.h"
#include "scheduler/sync/deadlock.h"

typedef struct pskv_membership {
    pskv_job *job; /* borrowed, as are the next four */
    pskv_partition_map *partitions;
    pskv_registry *registry;
    pskv_job_collectives *collectives;
    pskv_deadlock *deadlock;
    pskv_map nodes_by_peer;
    pskv_error last_refusal;
    uint64_t beat_at_us, next_reminder_us;
} pskv_membership;

/* These handle JOIN, READY and the end of a node's session. */
void pskv_membership_join(pskv_membership *self, uint64_t peer, const pskv_control *control,
                          const char *reached_at);
void pskv_membership_ready(pskv_job *job, pskv_node *worker);
void pskv_membership_disconnect(pskv_membership *self, pskv_node *node);
void pskv_membership_refuse(pskv_membership *self, uint64_t peer, const char *who,
                            const pskv_error *why);
/* Stops waiting for a dismissed node to leave. */
void pskv_membership_forget(pskv_job *job, pskv_node *node);
/* Marks an active node dead: its process is refused from now on, and its place is free. */
void pskv_membership_shut_out(pskv_membership *self, pskv_node *node);

/* deaths.c. Goes on without an active node, or fails the job. The cause follows the node's name. */
void pskv_deaths_declare(pskv_membership *self, pskv_node *node, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Whether the job could go on without the node. If not, `reason` may say why. */
bool pskv_deaths_would_survive(const pskv_membership *self, const pskv_node *node,
                               pskv_phrase *reason);
/* Whether the settings let the job go on after a worker's death. */
bool pskv_deaths_spare_workers(const pskv_job *job);

/* liveness.c. Sends heartbeats, and acts on the nodes' deadlines. */
void pskv_liveness_tick(pskv_membership *self);
