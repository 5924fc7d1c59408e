/* A call of the API, and its ops. A call is freed once it is both finished and released: a push
 * that returns early may be released first, and any other call is finished first. */
#pragma once

#include "common/wire/data.h"
#include "worker/lib/core/context.h"
#include "worker/lib/core/known_keys.h"
#include "worker/lib/rows/lookup.h"

typedef struct pskv_row_batch pskv_row_batch;
typedef struct pskv_init_list pskv_init_list;

typedef enum pskv_chunk_state {
    PSKV_CHUNK_QUEUED,
    PSKV_CHUNK_SENT,     /* it counts against the link's window */
    PSKV_CHUNK_PARKED,   /* the partition holds it */
    PSKV_CHUNK_DEFERRED, /* the partition knows of it, but has no room for its bytes yet */
    PSKV_CHUNK_INVITED,  /* it has now, and the chunk is queued again */
    PSKV_CHUNK_ANSWERED
} pskv_chunk_state;

/* What one call does to one key. */
typedef struct pskv_op {
    pskv_call *call;
    pskv_known_key *key; /* NULL while the scheduler is asked for `name` */
    const char *name;
    uint64_t query;
    STAILQ_ENTRY(pskv_op) link;

    const uint8_t *value;
    void *out;
    size_t bytes;           /* of `value` or `out` */
    pskv_buffer *optimizer; /* a pskv_optimizer, or NULL */
    pskv_buffer *codes;     /* for a push to a compressed key */
    uint64_t round;
    uint64_t started_us; /* when its first piece left; 0 before */
    uint32_t generation, serial;
    uint32_t num_chunks, unanswered, unreceived; /* all 0 until it starts */
    pskv_deferred_error deferred_error;
    pskv_row_batch *row_batch; /* for a table */
    uint16_t flags;            /* of its pieces */
    bool must_check_finite, has_version, done;
    bool is_whole; /* a push or pull whose one chunk travels as it is */
    uint8_t few_chunks[8];
    uint8_t *chunks; /* a pskv_chunk_state for each */
} pskv_op;

struct pskv_call {
    TAILQ_ENTRY(pskv_call) link, awaited_link;
    STAILQ_ENTRY(pskv_call) collective_link;
    LIST_ENTRY(pskv_call) room_link;
    bool finished, released;
    pskv_error *failure; /* the first; NULL if there is none */
    uint32_t num_waiters;
    uint64_t awaited_since_us;

    /* Every slice of the values holds a reference to this: a copy of them, or an empty buffer that
     * counts borrowers. */
    pskv_buffer *values;
    size_t charged_bytes;   /* against the budget for copies */
    uint64_t backlog_bytes; /* its part of the backlog, until it is finished */
    /* A push that returns early, and whose deferred chunks have waited too long, is copied late. */
    size_t num_deferred;
    uint64_t deferred_since_us; /* when a chunk was last deferred or invited */
    bool must_copy;
    pskv_buffer *borrowed; /* what `values` was before that */
    bool returns_early, copied, of_tables, is_exchange, gives_first_rows;
    int32_t priority;
    double weight;
    uint64_t bytes;        /* of all its ops */
    uint64_t load_bytes;   /* that pskv_call_load reads */
    uint64_t packed_bytes; /* of its rows and codes */
    const pskv_kernels *kernels;
    uint32_t num_workers;
    pskv_row_context rows;
    uint64_t first_order; /* of the pieces of its tables, in the links' queues */

    /* For an observer: the least and the most `restored_in` of the partitions' answers. */
    uint32_t first_restore, last_restore;
    /* For an observer's watch: what it waits for, and the version that it found. */
    pskv_aim aim;
    uint64_t version;
    bool awaits_keys;

    pskv_init_list *init_list;
    bool is_collective;
    pskv_collective collective;
    pskv_buffer *gathered; /* as by pskv_gather_pack */
    const pskv_span *spans;
    size_t num_spans;
    pskv_buffer *spans_owner; /* or NULL */
    pskv_call *background;    /* of a save: the call that ends with it, if it goes on */
    uint32_t served;          /* the checkpoint that it reads, in a serving job */
    bool must_coordinate, was_skipped;
    bool has_result; /* the collective did its work, whatever else it has to report */
    bool is_relayed; /* to another worker, which answers whatever its program does */
    pskv_checkpoint_op checkpoint_result;
    pskv_slice checkpoint_bytes;

    size_t num_ops, open_ops, unreceived_ops;
    pskv_op ops[];
};

/* Whether its caller waits only because chunks of its push are deferred. */
static inline bool pskv_call_may_be_copied_late(const pskv_call *call)
{
    return call->returns_early && !call->copied && call->num_deferred > 0;
}

typedef struct pskv_calls {
    pskv_context *context;
    TAILQ_HEAD(, pskv_call) unfinished;
    TAILQ_HEAD(, pskv_call) awaited; /* without a time limit */
    size_t copied_bytes;
    uint64_t backlog_bytes;
    LIST_HEAD(, pskv_call) waiting_for_room;
    pskv_map queries; /* ops that wait for the scheduler, by `query` */
    uint64_t next_query;
} pskv_calls;

void pskv_calls_init(pskv_calls *calls, pskv_context *context);
/* Finishes every call with the job's failure. */
void pskv_calls_abandon(pskv_calls *calls);
/* Finishes the calls of pskv_client_watch_keys. */
void pskv_calls_end_key_watches(pskv_calls *calls);
/* See pskv_client_reserve. */
pskv_call *pskv_calls_reserve(pskv_calls *calls, pskv_call *call);
/* Sends the op's question to the scheduler. */
void pskv_calls_ask(pskv_calls *calls, pskv_op *op, pskv_control *question);
/* The op that asked, which now waits no more; or NULL. */
pskv_op *pskv_calls_take_answer(pskv_calls *calls, const pskv_control *answer);

pskv_call *pskv_call_new(pskv_calls *calls, size_t num_ops);
/* Until it starts, a call can simply be freed. From then on, a failure of the store finishes it. */
void pskv_call_start(pskv_calls *calls, pskv_call *call);
void pskv_call_free(pskv_calls *calls, pskv_call *call);
void pskv_call_set_failure(pskv_call *call, const pskv_error *failure);
/* The call, and so the op, may be gone afterwards. */
void pskv_call_finish_op(pskv_calls *calls, pskv_op *op);
void pskv_call_finish(pskv_calls *calls, pskv_call *call);
