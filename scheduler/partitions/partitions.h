/* The partition map: which server is the primary of each partition and which its backup, and how
 * much memory and how much of each key the partition gets. */
#pragma once

#include "common/wire/codec.h"
#include "scheduler/job/job.h"

/* Where a partition is. */
typedef struct pskv_holding {
    uint32_t epoch;
    uint32_t primary, backup; /* ranks; the second may be PSKV_NO_RANK */
    bool serves, is_whole; /* as the primary said: that it serves, and that the backup is whole */
    uint64_t roster;       /* the last that the primary has applied */
    uint32_t shunned;      /* a backup that did not answer: not chosen again before `shunned_us` */
    uint64_t shunned_us;
    uint64_t placed_bytes;
    uint64_t dense_bytes; /* of those, the values and state of dense keys */
    uint32_t table_chunks;
} pskv_holding;

/* A server's memory, as the scheduler and the server have agreed it. */
typedef struct pskv_server_room {
    pskv_allotment told;
    uint64_t unanswered; /* the number of that message, until the server has answered it; then 0 */
    uint64_t kept_bytes; /* its rows leave room for its primaries' `placed_bytes` up to this */
} pskv_server_room;

typedef struct pskv_partition_map {
    pskv_job *job; /* borrowed */
    uint32_t num_partitions;
    pskv_holding *holdings; /* by partition */
    bool is_even;           /* the user wants equal shares, whatever the hosts are */
    /* Dense keys go round the first `num_balanced` partitions, in which each server has the share
     * that suits its link. So it has in any `period` of those that follow one another. */
    uint32_t num_balanced, period;
    uint32_t num_spare; /* the last partitions, which only servers with the lesser share have */
    pskv_server_room *rooms; /* by server */
    uint64_t *full_until_us; /* by server: it declined a backup, and gets no other before this */
} pskv_partition_map;

static inline pskv_node *pskv_partitions_primary(const pskv_partition_map *self, uint32_t partition)
{
    return &self->job->servers[self->holdings[partition].primary];
}

void pskv_partitions_init(pskv_partition_map *self, pskv_job *job, const pskv_settings *settings);
void pskv_partitions_clear(pskv_partition_map *self);
/* Gives each partition the primary or the backup that it lacks and can have. */
void pskv_partitions_assign(pskv_partition_map *self);
/* Sends the routes to new workers and observers, once every partition would accept them. */
void pskv_partitions_route(pskv_partition_map *self);
/* Takes a primary's report. Returns false if it is outdated. */
bool pskv_partitions_serving(pskv_partition_map *self, const pskv_node *server,
                             const pskv_serving *report);
/* The last roster that every partition has applied. */
uint64_t pskv_partitions_roster(const pskv_partition_map *self);
/* A partition that would be lost with the server, or PSKV_NO_RANK. */
uint32_t pskv_partitions_only_on(const pskv_partition_map *self, const pskv_node *server);
/* Moves a dead server's duties to other servers. */
void pskv_partitions_replace(pskv_partition_map *self, const pskv_node *dead);
/* Writes the map to a journal entry, or reads it. */
void pskv_partitions_code(pskv_partition_map *self, pskv_codec *codec);

/* memory.c. Tells the servers whose share of memory has changed, after partitions have moved. */
void pskv_memory_allot(pskv_partition_map *self);
/* Whether the servers keep `needed` bytes, by rank, free of rows. If not, they are asked to, and
 * their answers say how large their tables are. Check that the bytes fit, and call this again. */
bool pskv_memory_secure(pskv_partition_map *self, const uint64_t *needed);
void pskv_memory_take_answer(pskv_partition_map *self, pskv_node *server,
                             const pskv_allotted *answer);
/* Whether a server has yet to answer, or to take over a partition and its rows. */
bool pskv_memory_is_unsettled(const pskv_partition_map *self);
/* Lets rows have the room that was secured for keys that have not come. */
void pskv_memory_release(pskv_partition_map *self);

/* balance.c. Gives each partition its first primary, once all nodes have joined. */
void pskv_balance_partitions(pskv_partition_map *self);
