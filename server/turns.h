/* The copies of partitions that a server has, and whose turn it is. Events queue up for each copy,
 * and a turn runs all that have. One thread calls these functions; any may run the tasks. */
#pragma once

#include "common/base/thread_pool.h"
#include "server/replica/replica.h"

/* A partition's turn, or a step of its work on a checkpoint's files. Until it is given back, the
 * partition gets no other of the same kind. */
typedef struct pskv_task {
    pskv_work work;
    uint64_t bytes;  /* about how many it will go through */
    uint32_t thread; /* the same for all of a partition's, and counting up over the partitions */
    bool waits_for_disk;
    struct pskv_copy *copy;
} pskv_task;

typedef struct pskv_copy {
    TAILQ_ENTRY(pskv_copy) link;
    uint32_t partition;
    bool is_primary;       /* once its queued events have run */
    bool is_dropped;       /* it is freed when its tasks are back */
    uint64_t primary_peer; /* of a backup: its primary's latest session */
    pskv_events queued;
    uint64_t queued_bytes;
    bool is_running, uses_disk;
    pskv_op_work *for_disk;        /* until its task is back */
    bool had_events, has_deadline; /* in its latest turn, and after it */
    bool owes_stats, must_report;
    bool has_told_all; /* as a primary, it has listed every key for this scheduler */
    pskv_task turn, disk;
    pskv_serving serving; /* after its latest turn */

    /* Only the turn touches these while it is running. */
    pskv_replica replica;
    pskv_events running;
    uint64_t now_us, active_us;
} pskv_copy;

typedef struct pskv_turns {
    TAILQ_HEAD(pskv_copies, pskv_copy) copies, dropped;
    uint32_t num_made[2]; /* backups and primaries */
    uint64_t active_us;   /* when a message last came, or a turn with events ended */
} pskv_turns;

void pskv_turns_init(pskv_turns *turns);
/* No task may be running. */
void pskv_turns_clear(pskv_turns *turns);

/* The arguments are those of pskv_replica_init. */
pskv_copy *pskv_turns_add(pskv_turns *turns, pskv_partition_config *config, uint32_t partition,
                          uint32_t backup_epoch, uint64_t patience_us);
void pskv_turns_drop(pskv_turns *turns, pskv_copy *copy);
/* Takes over the references of the event's data. */
void pskv_turns_queue(pskv_copy *copy, pskv_event event);

/* Whether it has nothing to do, and so may be looked at. */
static inline bool pskv_turns_is_idle(const pskv_copy *copy)
{
    return !copy->is_running && STAILQ_EMPTY(&copy->queued) &&
           STAILQ_EMPTY(&copy->replica.for_workers);
}

/* The next task, or NULL. */
pskv_task *pskv_turns_next(pskv_turns *turns, uint64_t now_us);
/* Returns the copy if the task was its turn, and it has not been dropped. */
pskv_copy *pskv_turns_finish(pskv_turns *turns, pskv_task *task, uint64_t now_us);
uint64_t pskv_turns_deadline(const pskv_turns *turns);
