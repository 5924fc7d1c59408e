/* Collectives over the live workers of a job, of which some may die and be replaced. The chief is
 * the live worker of the lowest rank. Each result during start-up is appended to the start-up log.
 * A restarted worker gets that log from the others, and runs the same start-up with every
 * collective answered from it. */
#pragma once

#include <stdbool.h>

#include "pskv.h"
#include "worker/cli/common/score.h"
#include "worker/data/io/byte_vector.h"

/* Where training stands between two epochs. */
typedef struct pskv_train_position {
    uint64_t epoch, steps;
    double schedule_offset;
} pskv_train_position;

/* The group borrows the store. */
typedef struct pskv_worker_group {
    pskv_store *store;
    uint32_t present;   /* live workers, at the last collective */
    uint32_t position;  /* how many of them have a lower rank */
    bool startup_ended; /* see pskv_worker_group_end_startup */
    bool waits;         /* restarted, and not yet admitted */
    bool has_peers_log; /* restarted, and given another's log */
    pskv_byte_vector startup_log;
    size_t replayed;                    /* bytes of `startup_log` */
    pskv_train_position train_position; /* what readmitted workers are told */
} pskv_worker_group;

/* A restarted worker waits here until the others readmit it, and gets PSKV_ERR_CLOSED if they have
 * finished and gone. If no worker ever ended its start-up, the restarted ones begin anew. Free the
 * group whether or not this succeeds. */
pskv_status pskv_worker_group_start(pskv_store *store, pskv_worker_group *group, pskv_error *error);
void pskv_worker_group_free(pskv_worker_group *group);
/* Ends the start-up. Every worker calls it before pskv_worker_group_conclude. */
pskv_status pskv_worker_group_end_startup(pskv_worker_group *group, pskv_error *error);
/* Whether this is the live worker of the lowest rank. */
bool pskv_worker_group_is_chief(const pskv_worker_group *group);
/* Whether this worker prints the start-up's messages: the chief does, unless it is replaying a
 * start-up that has printed them already. */
bool pskv_worker_group_prints(const pskv_worker_group *group);
/* Whether this is a restarted worker in its start-up, which must call no collective but the
 * group's. */
bool pskv_worker_group_is_catching_up(const pskv_worker_group *group);

/* A barrier that replaces each of `values` by its sum, or its maximum, over the workers. */
pskv_status pskv_worker_group_sum(pskv_worker_group *group, double *values, size_t count,
                                  pskv_error *error);
pskv_status pskv_worker_group_max(pskv_worker_group *group, double *values, size_t count,
                                  pskv_error *error);
pskv_status pskv_worker_group_sum_score(pskv_worker_group *group, pskv_score *score,
                                        pskv_error *error);
/* A barrier that replaces `bytes` by the chief's. */
pskv_status pskv_worker_group_broadcast(pskv_worker_group *group, void *bytes, size_t size,
                                        pskv_error *error);
/* A broadcast of a vector whose size may differ between workers, and must not be 0. */
pskv_status pskv_worker_group_broadcast_vector(pskv_worker_group *group, pskv_byte_vector *vector,
                                               pskv_error *error);

/* A barrier that only counts the workers. It admits nobody, and stays out of the start-up log. */
pskv_status pskv_worker_group_count(pskv_worker_group *group, pskv_error *error);
/* If the last collective missed a worker: a barrier that admits those that were restarted. */
pskv_status pskv_worker_group_readmit(pskv_worker_group *group, pskv_error *error);
/* Runs `work`, the job's last, and repeats it for as long as a worker dies during it. Then marks
 * the job as finished on the servers, for workers that are restarted later. */
pskv_status pskv_worker_group_conclude(pskv_worker_group *group,
                                       pskv_status (*work)(void *, pskv_error *), void *context,
                                       pskv_error *error);
