/* The state of the worker's core, shared by its files and by nothing else. */
#pragma once

#include "common/base/map.h"
#include "common/base/memory.h"
#include "common/wire/message_builder.h"
#include "worker/lib/core/bandwidth_probe.h"
#include "worker/lib/core/client.h"
#include "worker/lib/core/window.h"

typedef struct pskv_known_key pskv_known_key;
typedef struct pskv_row_batch pskv_row_batch;
typedef struct pskv_init_list pskv_init_list;

/* Why an update was not made, or not in full. */
typedef struct pskv_deferred_error {
    pskv_status status; /* PSKV_OK, PSKV_ERR_NONFINITE or PSKV_ERR_FULL */
    uint32_t culprit;   /* the worker's rank, or the partition */
} pskv_deferred_error;

typedef enum pskv_chunk_state {
    PSKV_CHUNK_QUEUED,
    PSKV_CHUNK_SENT,   /* it counts against the link's window */
    PSKV_CHUNK_PARKED, /* the partition holds it */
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
    size_t bytes;           /* of either */
    pskv_buffer *optimizer; /* a pskv_optimizer, or NULL */
    pskv_buffer *codes;     /* for a push to a compressed key */
    uint64_t round;
    uint64_t started_us; /* when its first piece left; 0 before */
    uint32_t generation, serial;
    uint32_t num_chunks, unanswered, unreceived; /* all 0 until it starts */
    uint32_t heavy_received; /* of a key with light chunks, how many others have receipts */
    pskv_deferred_error deferred_error;
    pskv_row_batch *row_batch; /* for a table */
    uint16_t flags;            /* of its pieces */
    bool must_check_finite, done;
    bool is_whole; /* a push or pull whose one chunk travels as it is */
    uint8_t few_chunks[8];
    uint8_t *chunks; /* a pskv_chunk_state for each */
} pskv_op;

struct pskv_call {
    TAILQ_ENTRY(pskv_call) link, awaited_link;
    STAILQ_ENTRY(pskv_call) collective_link;
    bool finished, released;
    pskv_error *failure; /* the first; NULL if there is none */
    uint32_t num_waiters;
    uint64_t awaited_since_us;

    /* Every slice of the values holds a reference to this: a copy of them, or a mere count. */
    pskv_buffer *values;
    size_t charged_bytes; /* against the budget for copies */
    bool returns_early, copied, of_tables, gives_first_rows;
    int32_t priority;
    double weight;
    uint64_t bytes, load_bytes; /* of all its ops; that loading reads */
    const pskv_kernels *kernels;
    uint32_t num_workers;

    /* For an observer: the least and the most `restored_in` of the partitions' answers. */
    uint32_t first_restore, last_restore;

    pskv_init_list *init_list;
    bool is_collective;
    pskv_collective collective;
    pskv_buffer *gathered; /* as by pskv_gather_pack */
    const pskv_span *spans;
    size_t num_spans;
    bool must_perform, was_skipped;
    bool is_relayed; /* to another worker, which answers whatever its program does */
    pskv_checkpoint_op checkpoint_result;
    pskv_slice checkpoint_bytes;

    size_t num_ops, open_ops, unreceived_ops;
    pskv_op ops[];
};

/* Ops on a key run in order, one at a time on each chunk. That is what lets a partition tell a
 * repeat from a new push by a count, and what makes a pull see the caller's own last round. */
struct pskv_known_key {
    pskv_key_spec spec;
    pskv_known_key *successor; /* that came next in the last call that had one; or NULL */
    bool usable;               /* false while this worker stores its first value */
    bool optimized;            /* a server said that it has an optimizer */
    bool rule_is_unsent;       /* the program set `optimizer` after its last push */
    bool rule_is_untold;       /* and the scheduler has not heard of that */
    bool rule_was_chosen;      /* by set_optimizer, since any restore */
    pskv_buffer *overruled;    /* the program's optimizer, if it is at odds with a checkpoint's */
    pskv_buffer *optimizer;
    STAILQ_HEAD(, pskv_op) ops;
    TAILQ_ENTRY(pskv_known_key) busy_link; /* while it has ops */
    uint32_t serial;
    uint32_t pushes_in; /* the generation that `pushes` counts */
    uint64_t pushes;
    uint32_t version_in; /* 1 + the generation in which `version` was learnt */
    uint64_t version;
    uint64_t highest_version;   /* that a request for it has given; a restore can go below */
    pskv_deferred_error untold; /* that no call has reported yet */
    uint64_t first_rows; /* the digest of those in this worker's first init of a table; or 0 */
    /* If it is compressed. Each is NULL until needed. */
    float *residual;
    float *restored_residual; /* takes its place when the restore ends */
    pskv_buffer *codes;       /* of the latest push, to use again */
};

/* Accepts NULL. */
static inline void pskv_known_key_prefetch(const pskv_known_key *key)
{
    if (!key)
        return;
    pskv_memory_prefetch(&key->spec.name, (size_t)2 * PSKV_CACHE_LINE);
    pskv_memory_prefetch(&key->successor, (size_t)2 * PSKV_CACHE_LINE);
}

#define PSKV_FIRST_IN_ORDER 0

/* An op's chunks on one link, from `chunk` on. */
typedef struct pskv_run {
    pskv_op *op;
    uint64_t order;
    int32_t priority;
    uint32_t chunk;
    bool alone; /* only that chunk: a table's next part, or a pull that follows a push */
} pskv_run;

/* A binary heap: highest priority first, then oldest. While it happens to be sorted, as it is when
 * priorities are equal, it loses its first by starting one place further into `room`. */
typedef struct pskv_send_queue {
    pskv_run *heap, *room;
    bool sorted;
    size_t count, capacity;
} pskv_send_queue;

/* Waiting time, as it is split into what other workers caused and the rest. */
typedef struct pskv_wait_split {
    uint64_t others_us, own_us;
    uint64_t booked_us; /* they hold the time up to here */
    uint64_t heard_us;  /* when the last receipt or answer came */
} pskv_wait_split;

typedef struct pskv_link {
    pskv_route route;
    bool up, tried, stale, was_stale;
    pskv_reach reach;
    char trouble[sizeof(pskv_error)];
    uint64_t quiet_since_us, pinged_us;

    pskv_send_queue queue;
    pskv_message_builder requests;
    pskv_window window;
    uint32_t pings_to_time; /* one after another, as a session starts */
    bool measuring;         /* a padded ping is on its way */
    uint64_t num_sent, num_parked;
    pskv_wait_split waited; /* of the time with requests that are sent or parked */

    /* One message about sitting out is on its way at a time. */
    pskv_message *sit_out;
    uint64_t sit_out_number;
    uint32_t *listed_keys;
    size_t num_listed_keys, listed_keys_capacity;

    pskv_message *checkpoint_op; /* that has no answer yet */
    pskv_call *checkpoint_call;
    uint64_t checkpoint_number;
    uint64_t checkpoint_sent_us, repeat_after_us; /* the second is 0 unless it is for a worker */

    uint64_t ponged_probe;
    bool all_parked; /* as that pong said */
} pskv_link;

typedef struct pskv_wait_time {
    uint32_t num_waiting; /* threads */
    pskv_wait_split waited;
} pskv_wait_time;

struct pskv_client {
    pskv_member member;
    pskv_client_config config;
    const pskv_kernels *kernels;
    bool check_finite;
    bool lends; /* callers' memory, to be summed in place */
    size_t copied_bytes;
    uint64_t now_us, progress, next_order, next_query;
    pskv_client_news news;
    bool failed, closing;
    bool returning; /* it was restarted, and no barrier has admitted it yet */
    pskv_window first_window;
    bool window_is_set; /* by the user */
    bool has_bundles;   /* of several connections for each link */
    bool ready;         /* it has told the scheduler so */
    pskv_bandwidth_probe bandwidth;
    uint64_t slow_rate; /* as the scheduler gave it */
    pskv_stats stats;
    pskv_wait_time wait_time;

    pskv_link *links;
    uint32_t num_links, num_routed, num_tried;
    pskv_messages outbox;

    pskv_map keys_by_name, queries;
    pskv_known_key **keys; /* by id */
    size_t keys_capacity, num_untold;
    TAILQ_HEAD(, pskv_known_key) busy_keys;

    TAILQ_HEAD(, pskv_call) calls, awaited; /* unfinished; waited for without a limit */
    pskv_call *opening;

    /* The first collective is under way. Ops made after it wait for its end. */
    STAILQ_HEAD(, pskv_call) collectives;
    uint32_t generation, num_collectives;
    uint64_t open_ops; /* of this generation */
    uint64_t rounds;   /* the most pushes to any sync key, since it last entered a collective */
    bool arrived;
    bool saved_alone; /* as RELEASE said, with no barrier or allgather since */

    uint64_t probe; /* that is to be answered, or 0 */
};

static inline bool pskv_client_is_observer(const pskv_client *client)
{
    return client->member.join.role == PSKV_OBSERVER;
}

/* call.c */
pskv_call *pskv_call_new(pskv_client *client, size_t num_ops);
/* Until it starts, a call can simply be freed. From then on, a failure of the store finishes it. */
void pskv_call_start(pskv_client *client, pskv_call *call);
void pskv_call_free(pskv_client *client, pskv_call *call);
void pskv_call_set_failure(pskv_call *call, const pskv_error *failure);
/* The call, and so the op, may be gone afterwards. */
void pskv_call_finish_op(pskv_client *client, pskv_op *op);
void pskv_call_finish(pskv_client *client, pskv_call *call);

/* keys.c */
pskv_known_key *pskv_keys_usable(const pskv_client *client, const char *name);
/* The key with this placed spec, which is not usable if it is new, and then has `optimizer`. */
pskv_known_key *pskv_keys_learn(pskv_client *client, const pskv_key_spec *spec,
                                const pskv_optimizer *optimizer);
void pskv_keys_answer(pskv_client *client, pskv_control *control);
void pskv_keys_stored(pskv_client *client, pskv_known_key *key);
void pskv_keys_clear(pskv_client *client);

/* feedback.c: compressed keys. */
pskv_status pskv_feedback_prepare(pskv_op *op, pskv_error *error);
/* Borrowed. Only the first call for a chunk codes it, and changes the residual. */
pskv_slice pskv_feedback_codes(const pskv_op *op, uint32_t chunk);
void pskv_feedback_take_control(pskv_client *client, pskv_control *control);
void pskv_feedback_adopt_restored(pskv_known_key *key);
void pskv_feedback_clear(pskv_known_key *key);

/* rules.c */
/* Shares the copy that `neighbour`, which may be NULL, has of the same optimizer. */
void pskv_rules_assign(pskv_known_key *key, const pskv_optimizer *optimizer,
                       const pskv_known_key *neighbour);
/* Takes the job's optimizer. If that is none, the worker's own stays. */
void pskv_rules_adopt(pskv_known_key *key, const pskv_optimizer *optimizer);
/* Holds the program's optimizer against the two in a KEY_FOUND, which may be a checkpoint's. */
void pskv_rules_compare(pskv_known_key *key, const pskv_optimizer *own, const pskv_control *found);
/* The failure of a push to a key that is `overruled`. */
pskv_status pskv_rules_refuse(const pskv_known_key *key, pskv_error *error);
/* Tells the scheduler of the optimizers that the program has set, for restarted workers. */
void pskv_rules_tell(pskv_client *client);

static inline const pskv_optimizer *pskv_optimizer_in(const pskv_buffer *buffer)
{
    return buffer ? (const pskv_optimizer *)buffer->data : NULL;
}

/* op.c: each key's queue. */
void pskv_op_enqueue(pskv_client *client, pskv_op *op);
/* Starts the key's first op, if its generation has come, and a pull that can follow it. */
void pskv_op_start_first(pskv_client *client, pskv_known_key *key);
/* Queues one chunk of an op that has started. */
void pskv_op_send_alone(pskv_client *client, pskv_op *op, uint32_t chunk, uint64_t order);
/* Starts a pull, or a request for the version, again after it was answered. */
void pskv_op_repeat(pskv_client *client, pskv_op *op);
void pskv_op_complete(pskv_client *client, pskv_op *op);
/* Makes the call report the key's untold deferred error. */
void pskv_op_tell_deferred_error(pskv_client *client, pskv_known_key *key, pskv_call *call);

/* account.c */
/* Before a link's counts change for a request that is sent, or for a receipt or an answer. */
void pskv_wait_time_request(const pskv_client *client, pskv_link *link, pskv_op *op);
void pskv_wait_time_reply(pskv_client *client, pskv_link *link, const pskv_op *op,
                          const pskv_piece *reply);
/* The scheduler has ended a wait: for the job to start, for a key, or in a collective. */
void pskv_wait_time_released(pskv_client *client);
void pskv_wait_time_send(pskv_client *client);

/* plan.c: requests on tables. */
typedef struct pskv_row_part {
    uint32_t number;
    size_t first, count; /* records */
    bool is_last;
    pskv_slice bytes; /* borrowed */
} pskv_row_part;

/* Borrows `ids`, which may be NULL for 0, 1, 2 and so on, until the op is loaded. */
pskv_row_batch *pskv_row_batch_new(const pskv_op *op, const uint64_t *ids, size_t count);
void pskv_row_batch_free(pskv_row_batch *row_batch);
pskv_status pskv_row_batch_check_ids(const pskv_key_spec *spec, const uint64_t *ids, size_t count,
                                     pskv_error *error);
pskv_status pskv_row_batch_load(pskv_op *op, pskv_error *error);
uint32_t pskv_row_batch_num_parts(const pskv_op *op);
/* The part that the chunk is at. */
pskv_row_part pskv_row_batch_part(const pskv_op *op, uint32_t chunk);
/* Takes a part's rows, or NULL, and moves on. Returns whether that was the chunk's last. */
bool pskv_row_batch_take_answer(pskv_op *op, uint32_t chunk, const uint8_t *rows);
void pskv_row_batch_finish(const pskv_op *op);
/* Takes every chunk back to its first part. */
void pskv_row_batch_rewind(pskv_op *op);

/* runs.c */
void pskv_send_queue_push(pskv_send_queue *queue, pskv_run run);
void pskv_send_queue_pop(pskv_send_queue *queue);

/* link.c: pieces out and answers in. */
void pskv_link_send(pskv_client *client, uint32_t partition, pskv_message *message);
/* Fits the least window to what is known of the link. */
void pskv_link_size_window(const pskv_client *client, pskv_link *link);
void pskv_link_resend(pskv_client *client, uint32_t partition);
/* False if they break the protocol. */
bool pskv_link_take_answers(pskv_client *client, uint32_t partition, const pskv_data *data);

/* contact.c: whether links are alive. */
void pskv_link_route(pskv_client *client, const pskv_route *route);
void pskv_link_ping(pskv_client *client, uint32_t partition);

/* spans.c: the caller's own tensors in a save or a read. */
bool pskv_spans_are_lent(const pskv_client *client);
/* Does a checkpoint operation for this worker. After a fetch, the caller drops `bytes`. */
pskv_status pskv_spans_serve(const pskv_client *client, const pskv_checkpoint_op *checkpoint_op,
                             pskv_slice payload, pskv_slice *bytes);
void pskv_spans_answer(pskv_client *client, uint32_t partition, const pskv_data *request);

/* checkpoint operation.c */
void pskv_checkpoint_op_tick(pskv_client *client, uint32_t partition);
void pskv_checkpoint_op_done(pskv_client *client, pskv_link *link, const pskv_data *data);

/* sitting.c: collectives. */
void pskv_collective_key_done(pskv_client *client, const pskv_known_key *key);
void pskv_collective_acknowledged(pskv_client *client, uint32_t partition, uint64_t number);
void pskv_collective_flush(pskv_client *client, uint32_t partition);
void pskv_collective_try_arrive(pskv_client *client);
void pskv_collective_take_gathered(pskv_client *client, const pskv_control *control);
void pskv_collective_release(pskv_client *client, const pskv_control *release);
/* Makes a returning worker's later requests wait for a barrier to admit it. */
void pskv_collective_seek_admission(pskv_client *client);
void pskv_collective_perform(pskv_client *client);
void pskv_collective_reenter(pskv_client *client, uint32_t generation);
/* Ends the restore of a returning worker, which stays outside. */
void pskv_collective_skip(pskv_client *client);
