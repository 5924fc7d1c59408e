/* The collectives. A worker enters when it makes the call, and arrives once all its requests are
 * answered. A worker that has closed counts as arrived from then on, and a worker in a barrier
 * counts for a save. The lowest member coordinates a save or a restore while the others wait, so
 * that all checkpoints are on one host even if hosts have disks of their own.
 * A save may go on after its collective, and the next save or restore then waits for its end.
 * A dead worker is not waited for, and its successor is admitted at a barrier. The successor skips
 * a restore that the job has done; if no member is left, a restore admits it too. */
#pragma once

#include "scheduler/keys/registry.h"

/* One worker's part in the current collective. */
typedef struct pskv_collective_call {
    pskv_collective kind; /* once the worker has entered */
    bool arrived;
    uint64_t arrived_us;
    uint64_t rounds; /* the most pushes that it made to any sync key in this generation */
    pskv_buffer *gathered;
    uint64_t gathered_bytes, journaled_bytes;    /* of `gathered`: received, and in the journal */
    uint64_t relayed[PSKV_OPEN_RESIDUAL_BLOCKS]; /* the coordinator's last queries to it, or 0 */
    uint32_t skipped_restores;                   /* since its predecessor died */
} pskv_collective_call;

typedef struct pskv_job_collectives {
    pskv_job *job; /* borrowed, as are the next two */
    pskv_partition_map *partitions;
    pskv_registry *registry;
    pskv_collective_call *calls; /* by rank */
    uint32_t num_arrived;        /* members */
    uint32_t num_restores;       /* that have succeeded */
    uint32_t num_idle_restores;  /* beside those: that found nothing, with no collective since */
} pskv_job_collectives;

void pskv_collective_init(pskv_job_collectives *self, pskv_registry *registry);
void pskv_collective_clear(pskv_job_collectives *self);
/* These handle ENTER, GATHER, ARRIVE and PERFORMED. */
void pskv_collective_enter(pskv_job_collectives *self, pskv_node *worker,
                           const pskv_control *control);
void pskv_collective_gather(pskv_job_collectives *self, pskv_node *worker,
                            const pskv_control *control);
void pskv_collective_arrive(pskv_job_collectives *self, pskv_node *worker);
void pskv_collective_end_checkpoint(pskv_job_collectives *self, pskv_node *worker,
                                    pskv_control *control);
/* Handles SAVED. */
void pskv_collective_end_save(pskv_job_collectives *self, const pskv_node *worker,
                              pskv_error *outcome);
/* Goes on with the collective, or ends the job, if all workers have arrived or closed. */
void pskv_collective_proceed(pskv_job_collectives *self);
/* Stops waiting for a worker that has died. */
void pskv_collective_withdraw(pskv_job_collectives *self, pskv_node *worker);
bool pskv_collective_has_closed(const pskv_job_collectives *self, const pskv_node *node);

/* relay.c. Passes a RESIDUAL message between the coordinator and another worker. */
void pskv_relay_residual(pskv_job_collectives *self, pskv_node *worker,
                         const pskv_control *control);
/* Answers the coordinator in place of a worker that has died. */
void pskv_relay_withdraw(pskv_job_collectives *self, pskv_node *dead);
/* Forgets the queries of the last coordinator. */
void pskv_relay_forget(pskv_job_collectives *self);
