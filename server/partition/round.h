/* The requests that are open on a chunk, one for each rank at most, and applying their pushes. A
 * sync round waits for every worker that does not sit out, and is summed in rank order; a push to
 * any other key is a round by itself. docs/architecture.md has a diagram of a request's states. */
#pragma once

#include "server/partition/partition.h"

/* Summing fewer pushes than this ahead of their round's end costs more than it frees. */
#define PSKV_SUM_AHEAD_AT 4

typedef enum pskv_request_state {
    PSKV_REQUEST_NONE,
    PSKV_REQUEST_READING,  /* only the answer is left */
    PSKV_REQUEST_STAGING,  /* a push whose next part is to come */
    PSKV_REQUEST_DEFERRED, /* a push, or its next part, whose bytes are with the worker */
    PSKV_REQUEST_HELD,     /* a push whose bytes wait here */
    PSKV_REQUEST_SUMMED    /* they are in the partial sum, or there were none */
} pskv_request_state;

typedef struct pskv_request {
    pskv_request_state state;
    uint16_t flags;
    bool is_repeat;
    /* A backup need not agree on these, nor on `reply`, `room` and `arrived_us`. */
    bool has_answer : 1; /* `bytes` is a reply buffer, which an update has filled */
    bool awaits_receipt : 1;
    bool is_kept : 1; /* the worker may have had a receipt, so it cannot be deferred */
    bool is_invited : 1;
    bool is_room_lent : 1; /* `room` is the worker's memory, and not the server's */
    uint32_t serial;
    uint32_t deferred_bytes;
    uint64_t pushes; /* the worker's own in this generation, this request's included */
    double weight;
    pskv_slice bytes;     /* of its latest piece */
    pskv_slice staged;    /* the earlier parts of a push */
    pskv_slice optimizer; /* a pskv_optimizer, or empty */
    uint8_t *reply;
    uint64_t arrived_us;
    pskv_slice query; /* of a pull from a table */
    pskv_slice room;  /* as in pskv_query */
} pskv_request;

static inline bool pskv_request_has_pushed(const pskv_request *request)
{
    return request->state >= PSKV_REQUEST_HELD;
}

static inline bool pskv_request_is_coming(const pskv_request *request)
{
    return request->state == PSKV_REQUEST_STAGING || request->state == PSKV_REQUEST_DEFERRED;
}

/* It exists only while it has requests. */
typedef struct pskv_round {
    pskv_stored_key *key;
    pskv_chunk *chunk;
    uint32_t count[PSKV_REQUEST_SUMMED + 1]; /* of the requests in each state */
    /* Every rank below `next_rank` has pushed or sits out. `num_ordered` of them are held, and none
     * of those is below `first_held`. */
    uint32_t next_rank, num_ordered, first_held;
    pskv_slice partial;

    TAILQ_ENTRY(pskv_round) link, linger_link, queue_link;
    pskv_rounds *queue; /* the partition's `to_review` or `uninvited`, if it is in either */
    bool is_lingering;
    bool is_prompt; /* some request is to have its receipt without lingering */
    uint64_t lingering_since_us;
    uint64_t unblocked_us;  /* when a worker last did what another may have waited for */
    uint64_t invited_bytes; /* that it counts in the budget */
    pskv_request requests[];
} pskv_round;

#define PSKV_ROUND_PREFETCH_BYTES (sizeof(pskv_round) + 2 * sizeof(pskv_request) + PSKV_CACHE_LINE)

static inline uint32_t pskv_round_count_coming(const pskv_round *round)
{
    return round->count[PSKV_REQUEST_STAGING] + round->count[PSKV_REQUEST_DEFERRED];
}

static inline uint32_t pskv_round_count_pushed(const pskv_round *round)
{
    return round->count[PSKV_REQUEST_HELD] + round->count[PSKV_REQUEST_SUMMED];
}

static inline void pskv_round_set_state(pskv_round *round, pskv_request *request,
                                        pskv_request_state state)
{
    round->count[request->state]--;
    round->count[state]++;
    request->state = state;
}

/* Puts `bytes`, whose reference it takes over, in place of a slice that counts as held. */
static inline void pskv_round_hold(pskv_partition *partition, pskv_slice *held, pskv_slice bytes)
{
    partition->account.held_bytes += bytes.size - held->size;
    pskv_buffer_unref(held->owner);
    *held = bytes;
}

static inline void pskv_round_drop_query(pskv_partition *partition, pskv_request *request)
{
    if (request->query.size == 0)
        return;
    pskv_round_hold(partition, &request->query, (pskv_slice){0});
    pskv_slice_drop(&request->room);
}

/* The chunk's round, made if need be. */
pskv_round *pskv_round_open(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk);
/* Does all that can be done now. The round may be gone afterwards. */
void pskv_round_advance(pskv_partition *partition, pskv_round *round);
/* Moves the pushes that are in order so far into the partial sum. */
void pskv_round_sum_ordered(pskv_partition *partition, pskv_round *round);
void pskv_round_drop_request(pskv_partition *partition, pskv_round *round, pskv_request *request);
/* Sends the rank an answer to its request, which gets the key, the chunk and the serial. */
void pskv_round_send(pskv_partition *partition, const pskv_round *round, uint32_t rank,
                     pskv_piece answer, pskv_slice bytes);
/* Starts the wait after which the round's receipts are sent, or if it has begun, only `anew`. */
void pskv_round_linger(pskv_partition *partition, pskv_round *round, bool anew);
/* Moves the round to one of the partition's queues, or with NULL to neither. */
void pskv_round_enqueue(pskv_round *round, pskv_rounds *queue);
void pskv_round_free_all(pskv_partition *partition);

/* Ends the partition, for want of memory. */
void pskv_partition_out_of_memory(pskv_partition *partition, const pskv_stored_key *key);
