/* The core of a partition: its share of every key, with the open rounds. It has no socket,
 * clock or thread. Messages, finished tasks and the time go in; messages, tasks and a deadline
 * come out. Outgoing messages name their worker's rank as the peer. */
#pragma once

#include "common/base/log.h"
#include "common/base/message.h"
#include "common/wire/stats.h"
#include "server/partition/task.h"

typedef struct pskv_partition pskv_partition;

typedef struct pskv_partition_config {
    uint64_t job_id;
    uint32_t index, num_partitions, num_workers;
    uint64_t memory_bytes; /* past this, tables get no new rows */
    uint64_t hold_bytes;   /* past this, pushes are summed as they come */
    const pskv_kernels *kernels;
    pskv_log log;
    bool hold_follows_memory; /* `hold_bytes` is a quarter of `memory_bytes` */
    /* What the host can spare at present, which limits new rows too; or NULL. */
    uint64_t (*spare_bytes)(void);
} pskv_partition_config;

static inline void pskv_partition_config_set_memory(pskv_partition_config *config, uint64_t bytes)
{
    config->memory_bytes = bytes;
    if (config->hold_follows_memory)
        config->hold_bytes = bytes / 4;
}

pskv_partition *pskv_partition_new(const pskv_partition_config *config);
/* No task may be running. Accepts NULL. */
void pskv_partition_free(pskv_partition *partition);

/* Borrows `message`. False if it is malformed, or is not from an observer or a living worker of
 * this job. */
bool pskv_partition_receive(pskv_partition *partition, const pskv_message *message,
                            uint64_t now_us);
/* The next task to run, or NULL. Give each back, in any order, with pskv_partition_finish. */
pskv_task *pskv_partition_next_task(pskv_partition *partition);
void pskv_partition_finish(pskv_partition *partition, pskv_task *task, uint64_t now_us);
/* Call it after every event. Returns whether there may be new tasks. */
bool pskv_partition_tick(pskv_partition *partition, uint64_t now_us);
uint64_t pskv_partition_deadline(const pskv_partition *partition);
/* Appends all that there is to send. */
void pskv_partition_flush(pskv_partition *partition, pskv_messages *messages);

/* Why it cannot go on, reading on from the server's name; or NULL. */
const pskv_error *pskv_partition_failure(const pskv_partition *partition);
/* Adds to `stats`, which the caller then clears. News of a key is given once. */
void pskv_partition_survey(pskv_partition *partition, uint64_t now_us, pskv_stats *stats);
