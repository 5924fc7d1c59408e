/* One partition, which puts the requests to its chunks in order: it tells repeats from new pushes,
 * gathers rounds, and knows who takes part in them. What a chunk holds is its store's business.
 *
 * Each call runs to completion, arithmetic included, and leaves its answers in the outbox. A backup
 * is given what its primary was, and so comes to the same state. Only what depends on the server's
 * memory is the primary's to decide: the account's grants, and the decisions below. */
#pragma once

#include "server/partition/outbox.h"
#include "server/partition/roster.h"
#include "server/store/copying.h"

typedef enum pskv_decision_kind {
    PSKV_DECIDED_TO_DEFER, /* the push of `rank` */
    PSKV_DECIDED_TO_SUM    /* the pushes that are in order so far */
} pskv_decision_kind;

typedef struct pskv_decision {
    pskv_decision_kind kind;
    uint32_t key, chunk, rank;
} pskv_decision;

typedef TAILQ_HEAD(pskv_rounds, pskv_round) pskv_rounds;

typedef struct pskv_partition {
    pskv_partition_config *config;
    uint64_t now_us;
    pskv_keys keys;
    pskv_account account;
    pskv_attendance attendance;
    pskv_outbox outbox;

    pskv_rounds open;
    pskv_spare_rounds *spare;
    pskv_rounds lingering; /* that owe receipts, oldest first */
    pskv_rounds to_review; /* by holding.c, after the current events */
    pskv_rounds uninvited; /* that lack only room for their deferred pushes */
    pskv_term *terms;      /* room for one from each rank */

    LIST_HEAD(, pskv_pinned_keys) served; /* see served.h */
    uint32_t served_as;                   /* the id of the latest load that has succeeded, or 0 */

    LIST_HEAD(, pskv_parked) parked; /* observers' requests, on all chunks */
    uint64_t parked_due_us;          /* no request's time is up before this */
    uint32_t parked_restored_in;     /* `restored_in` when they were last reviewed */

    pskv_decision *decisions; /* of a primary with a backup, that are not logged yet */
    size_t num_decisions, decisions_capacity;
    pskv_copying copying;  /* of the chunk that a primary is giving to its new backup */
    uint32_t resync_epoch; /* a backup ignores chunks that were not copied in this epoch; or 0 */
    uint32_t restored_in;  /* 1 + the generation of the latest restore that has begun, or 0 */

    uint64_t pushed_bytes, pulled_bytes, updates, skipped, repeats, deferrals; /* see pskv_stats */
    uint64_t placed_pieces; /* answers that were written into a room */
    pskv_error failure;     /* why it cannot go on, reading on from the server's name */
} pskv_partition;

/* Borrows the config until it is freed. */
pskv_partition *pskv_partition_new(pskv_partition_config *config, uint32_t index);
void pskv_partition_free(pskv_partition *partition);

/* Whether this is a living worker's latest process. */
static inline bool pskv_partition_hears(const pskv_partition *partition, const pskv_sender *sender)
{
    return sender->rank < partition->config->num_workers && sender->incarnation > 0 &&
           sender->incarnation == partition->attendance.workers[sender->rank].standing.incarnation;
}

/* Whether it is a backup that has yet to get the chunk, which may be NULL. */
static inline bool pskv_partition_lacks(const pskv_partition *partition, const pskv_chunk *chunk)
{
    return partition->resync_epoch && (!chunk || chunk->copied_in != partition->resync_epoch);
}

/* Borrows a batch from a worker that it hears. With `may_reply`, answers may overwrite the reply
 * buffer of its payload. */
void pskv_partition_take_batch(pskv_partition *partition, const pskv_data *batch, bool may_reply);
/* Takes a PSKV_PIECE_SIT_OUT, whose bytes are `keys`, and does not answer it. */
void pskv_partition_sit_out(pskv_partition *partition, uint32_t rank, const pskv_piece *piece,
                            pskv_slice keys);
/* Whether the batch, to judge by its first piece, would only wait for others, which costs little.
 */
bool pskv_partition_would_only_hold(const pskv_partition *partition, const pskv_data *batch);
/* Does nothing with a roster that it has seen. There is a standing for every rank. */
void pskv_partition_take_roster(pskv_partition *partition, pskv_roster roster,
                                pskv_slice standings);
/* Whether nothing is left to do of the generations that everybody sits out. */
bool pskv_partition_has_caught_up(const pskv_partition *partition);

/* observer.c: answers or parks a batch of an observer's, which changes no key. */
void pskv_partition_observe(pskv_partition *partition, const pskv_data *batch);

/* stats.c */
void pskv_partition_add_stats(pskv_partition *partition, pskv_stats *stats);
/* The worker's requests on which nothing can happen until another worker acts. */
uint64_t pskv_partition_count_parked(const pskv_partition *partition, uint32_t rank);
