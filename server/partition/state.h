/* A partition's state, shared by the files of the server's core and by nothing else. */
#pragma once

#include "common/checkpoint/saved_key.h"
#include "common/wire/control.h"
#include "common/wire/message_builder.h"
#include "server/snapshot/checkpoint_part.h"

typedef struct pskv_round pskv_round;

/* The parts of a push that have come so far. */
typedef struct pskv_staged_push {
    pskv_slice bytes;
    uint32_t serial; /* of the last */
} pskv_staged_push;

typedef struct pskv_table_chunk {
    pskv_row_store *rows;
    pskv_staged_push *staged; /* for each rank; NULL until a push comes in parts */
    uint32_t index;           /* in its key's `chunks` */
    uint32_t init_serial;
    uint16_t init_flags;
    /* Its share of the partition's counters. */
    uint64_t reserved_bytes, counted_bytes, counted_rows, counted_evictions;
} pskv_table_chunk;

/* A worker has one request open on a chunk at a time, so these counts alone tell a new push from
 * a repeat, whatever was lost. */
typedef struct pskv_chunk {
    pskv_buffer *value; /* NULL before init; replaced, not changed, while it is shared */
    pskv_update_state state;
    pskv_table_chunk *table; /* in place of those two */
    /* The pskv_optimizer of the last round that had one, for rounds in which nobody gives any. */
    pskv_slice optimizer;
    uint64_t version;
    uint32_t generation;
    uint32_t skipped_for; /* 1 + the culprit for NaN or overflow in the last round, or 0 */
    bool was_full;        /* the last round could not create all its rows */
    uint64_t rounds;      /* sync keys: completed in this generation */
    uint64_t *applied;    /* other keys: each rank's pushes in this generation; NULL is zeroes */
    pskv_round *open;
    uint32_t copied_in; /* the epoch in which it was copied to a backup */
    bool paused;        /* its round starts nothing, as it waits to be copied */
} pskv_chunk;

typedef struct pskv_stored_key {
    pskv_key_spec spec;
    /* For each rank, 1 + the generation in which it sits out other keys but not yet this one. */
    uint32_t *busy_in;
    pskv_key_stats news;
    bool has_news;
    STAILQ_ENTRY(pskv_stored_key) news_link;
    uint32_t num_chunks; /* here: chunk c of the key is chunks[c / number of partitions] */
    pskv_chunk chunks[];
} pskv_stored_key;

/* The pushes of a worker that the chunk has applied in this generation. */
static inline uint64_t pskv_chunk_applied(const pskv_stored_key *key, const pskv_chunk *chunk,
                                          uint32_t rank)
{
    if (key->spec.mode == PSKV_MODE_SYNC)
        return chunk->rounds;
    return chunk->applied ? chunk->applied[rank] : 0;
}

typedef enum pskv_seat_state {
    PSKV_SEAT_EMPTY,
    PSKV_SEAT_HELD,    /* a push whose bytes wait */
    PSKV_SEAT_SUMMING, /* a task reads them */
    PSKV_SEAT_SUMMED,  /* they are in the partial sum, or there were none */
    PSKV_SEAT_READING  /* only the answer is left */
} pskv_seat_state;

/* One worker's open request on a chunk. */
typedef struct pskv_seat {
    pskv_seat_state state;
    bool receipted, repeat;
    uint16_t flags;
    uint32_t serial;
    uint64_t pushes; /* the worker's own in this generation, this request's included */
    uint64_t arrived_us;
    double weight;
    pskv_slice bytes;
    pskv_slice optimizer; /* a pskv_optimizer, or empty */
    pskv_buffer *echo;    /* a copy of the value to answer with, or NULL */
} pskv_seat;

static inline bool pskv_seat_has_pushed(const pskv_seat *seat)
{
    return seat->state != PSKV_SEAT_EMPTY && seat->state != PSKV_SEAT_READING;
}

/* An observer's request, which waits for the end of the chunk's task, or of a restore. */
typedef struct pskv_visit {
    struct pskv_visit *next;
    pskv_ends ends;
    pskv_piece piece;
    pskv_slice ids;
} pskv_visit;

/* The requests that are open on a chunk. It exists only while there are any. */
struct pskv_round {
    pskv_task task; /* first, so that a finished task leads back here */
    pskv_stored_key *key;
    pskv_chunk *chunk;
    uint32_t chunk_number;
    TAILQ_ENTRY(pskv_round) link, linger_link;
    bool lingering; /* it owes receipts */
    uint64_t lingering_since_us;
    uint64_t since_us;     /* when its oldest request that still waits came, or later */
    uint64_t unblocked_us; /* when a worker last did what another may have waited for */

    uint32_t num_pushes, num_readers, num_held, num_prompt;
    /* Every rank below `next_rank` has pushed or sits out; `num_ordered` of them are held. */
    uint32_t next_rank, num_ordered;
    pskv_buffer *partial;

    bool busy;           /* its task is out */
    uint32_t first_rank; /* of the seats that the task covers */
    uint32_t end_rank;
    pskv_buffer *output;  /* where the task writes, if not in place */
    uint32_t read_serial; /* of the request whose rows the task reads */
    size_t state_bytes;   /* of the chunk's state before the task */
    pskv_visit *visits;
    pskv_term *terms;
    pskv_seat seats[];
};
typedef TAILQ_HEAD(pskv_rounds, pskv_round) pskv_rounds;

typedef struct pskv_worker_state {
    pskv_standing standing;
    uint64_t last_sit_out; /* the number of the last such message that took effect */
    uint32_t sat_out;      /* 1 + the latest generation that it sits out, or 0 */
    bool closing;
    uint64_t last_checkpoint_op;
    pskv_message_builder answers;
} pskv_worker_state;

/* The latest checkpoint operation, and what one leaves for the next. */
typedef struct pskv_checkpoint_ops {
    uint32_t rank;
    bool is_waiting; /* for tasks to end */
    pskv_checkpoint_op waiting;
    pskv_slice payload;
    pskv_message *reply; /* kept in case it is lost */
    pskv_image *image;
    bool writing; /* the task is out */
    pskv_task task;
    pskv_image_job job;
} pskv_checkpoint_ops;

/* A backup replays what its primary was given, and so comes to the same state. The few decisions
 * that depend on more than one chunk are the primary's choices, which it records. */
typedef enum pskv_stance {
    PSKV_ALONE,
    PSKV_LEADING,
    PSKV_FOLLOWING
} pskv_stance;

/* In place of a key, for a choice that is about a checkpoint operation. */
#define PSKV_NO_KEY UINT32_MAX

typedef struct pskv_choice {
    uint32_t key, chunk;
    uint64_t value;
    bool taken;
} pskv_choice;

/* Those of the present event. */
typedef struct pskv_choices {
    pskv_choice *list;
    size_t count, capacity, first_untaken;
    bool over_budget; /* for holding pushes */
} pskv_choices;

/* A request as it arrived; everything in it is borrowed. */
typedef struct pskv_request {
    uint32_t rank;
    pskv_piece piece;
    pskv_slice bytes, optimizer;
} pskv_request;

/* A place among the requests of a message. */
typedef struct pskv_cursor {
    size_t index;
    size_t offset; /* in the payload */
} pskv_cursor;

typedef struct pskv_held_message pskv_held_message;
typedef STAILQ_HEAD(pskv_lane, pskv_held_message) pskv_lane;

/* Messages of small pushes, which wait for those of the other workers. */
typedef struct pskv_convoy {
    TAILQ_HEAD(, pskv_held_message) messages; /* as they came */
    pskv_lane *lanes;                         /* the same, by rank */
    uint32_t num_present;                     /* lanes that are not empty */
    uint32_t generation;
    pskv_request *requests; /* by rank, for the key that is being applied */
    pskv_term *terms;
} pskv_convoy;

struct pskv_partition {
    pskv_partition_config config;
    uint64_t now_us;
    uint64_t active_us;     /* when a message last came, or a task ended */
    pskv_stored_key **keys; /* by id; NULL where it has no chunk */
    size_t keys_capacity;
    pskv_worker_state *workers;
    pskv_rounds open, lingering, spare;
    size_t num_spare;
    pskv_convoy convoy;
    pskv_tasks tasks;
    pskv_messages outbox;
    uint32_t *unflushed; /* ranks whose builders may hold answers */
    bool *is_unflushed;
    uint32_t num_unflushed;
    bool warned_of_optimizers;
    uint64_t reserved_bytes; /* for rows that running tasks may create */
    pskv_stats counters;     /* without its lists */
    STAILQ_HEAD(, pskv_stored_key) keys_with_news;
    pskv_checkpoint_ops checkpoint_ops;
    uint32_t first_generation; /* requests of earlier ones are repeats, and are dropped */
    uint64_t roster;           /* the number of the last */
    uint32_t restored_in;      /* 1 + the generation of the latest restore that has begun, or 0 */
    bool restoring;            /* from its first load to its end */
    pskv_visit *visits;        /* that wait for that end */
    pskv_message_builder visit_answers;
    pskv_stance stance;
    pskv_choices choices;
    uint32_t filling_in; /* a backup ignores chunks that were not copied in this epoch; or 0 */
    pskv_error failure;
};

static inline bool pskv_partition_lacks(const pskv_partition *partition, const pskv_chunk *chunk)
{
    return partition->filling_in && (!chunk || chunk->copied_in != partition->filling_in);
}

/* Moves the cursor past it. It has no optimizer if its piece names none of the message's. */
static inline pskv_request pskv_request_next(const pskv_data *data, pskv_cursor *cursor)
{
    pskv_request request = {data->ends.rank, .piece = pskv_data_piece(data, cursor->index++)};
    const pskv_piece *piece = &request.piece;
    if (piece->bytes > 0)
        request.bytes =
            (pskv_slice){data->payload.owner, data->payload.data + cursor->offset, piece->bytes};
    cursor->offset += piece->bytes;
    if (!(piece->flags & PSKV_PIECE_INIT) && piece->detail > 0 &&
        piece->detail <= data->num_optimizers)
        request.optimizer = (pskv_slice){
            data->optimizers,
            data->optimizers->data + (piece->detail - 1) * sizeof(pskv_optimizer),
            sizeof(pskv_optimizer),
        };
    return request;
}

/* partition.c */
/* Takes those from the cursor on. */
void pskv_partition_take_requests(pskv_partition *partition, const pskv_data *data,
                                  pskv_cursor cursor);
/* Starts to fetch the keys of the requests that follow this one. */
void pskv_partition_look_ahead(const pskv_partition *partition, const pskv_data *data,
                               size_t index);
/* Comes before all that an event does. */
void pskv_partition_begin(pskv_partition *partition, uint64_t now_us);
/* Returns `own`, except in a backup, where it returns what the primary chose. */
uint64_t pskv_partition_choose(pskv_partition *partition, uint32_t key, uint32_t chunk,
                               uint64_t own);
void pskv_partition_add_choice(pskv_partition *partition, pskv_choice choice);
void pskv_partition_answer(pskv_partition *partition, uint32_t rank, pskv_piece answer,
                           pskv_slice bytes);
/* Answers a request that takes no seat. */
void pskv_partition_acknowledge(pskv_partition *partition, const pskv_request *request,
                                uint16_t flags);
void pskv_partition_out_of_memory(pskv_partition *partition, const pskv_stored_key *key);

/* keys.c: the keys and their first values. */
pskv_stored_key *pskv_partition_key(const pskv_partition *partition, uint32_t id);
/* Starts to fetch one key, and the open round of another that was fetched a while ago. */
void pskv_partition_prefetch(const pskv_partition *partition, uint32_t id, uint32_t fetched_id);
/* NULL if the key has no such chunk here. */
pskv_chunk *pskv_partition_chunk(const pskv_partition *partition, pskv_stored_key *key,
                                 uint32_t number);
/* The key with this id, made if need be. NULL if the placement is wrong or has no chunk here. */
pskv_stored_key *pskv_partition_add_key(pskv_partition *partition, pskv_key_spec *spec);
/* A dense chunk's array; NULL if it has none such. */
void *pskv_chunk_array(const pskv_chunk *chunk, pskv_array array);
/* The value of a key that is pulled in 16 bits; NULL when memory is refused. */
pskv_buffer *pskv_chunk_narrow(pskv_partition *partition, const pskv_stored_key *key,
                               const pskv_chunk *chunk, pskv_dtype half);
/* Stores a chunk's first value; a repeat changes nothing. Returns the answer's flags. */
uint16_t pskv_partition_init_chunk(pskv_partition *partition, pskv_key_spec *spec,
                                   const pskv_request *request);
void pskv_partition_clear_chunk(const pskv_partition *partition, pskv_chunk *chunk);
void pskv_partition_clear_keys(pskv_partition *partition);

/* table.c */
/* Gives the chunk a store with no rows, in place of any that it has. Settle it afterwards. */
void pskv_table_empty(pskv_stored_key *key, pskv_chunk *chunk);
/* Returns the answer's flags. */
uint16_t pskv_table_init(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                         const pskv_request *request);
/* Copies the values of the rows of `former` whose ids are `first_id` or more. */
void pskv_table_keep_rows(pskv_table_chunk *table, const pskv_row_store *former, uint64_t first_id);
/* Sets rows to saved ones, with their state. Returns whether it lacked room for one. */
bool pskv_table_load(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table,
                     const uint8_t *records, size_t size);
/* Keeps a part of a push; a repeat changes nothing. */
void pskv_table_stage(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table,
                      const pskv_request *request);
/* The records of a push whose last part this is, now the caller's. */
pskv_slice pskv_table_whole_push(pskv_partition *partition, pskv_stored_key *key,
                                 pskv_table_chunk *table, const pskv_request *request);
/* Turns the round's task into one for a table. */
void pskv_table_prepare_update(pskv_partition *partition, pskv_round *round);
void pskv_table_start_read(pskv_partition *partition, pskv_round *round, uint32_t rank);
void pskv_table_finish_read(pskv_partition *partition, pskv_round *round);
/* Accounts for what a task did. Returns whether it lacked room for a row. */
bool pskv_table_settle(pskv_partition *partition, pskv_stored_key *key, pskv_table_chunk *table);
void pskv_table_free(const pskv_partition *partition, pskv_table_chunk *table);

/* checkpoint operation.c, load.c and relay.c: saving and restoring. */
/* For a checkpoint operation to a worker, or its answer. */
void pskv_checkpoint_op_pass_on(pskv_partition *partition, const pskv_data *data);
void pskv_checkpoint_op_take(pskv_partition *partition, const pskv_data *data);
/* Runs the checkpoint operation that waits, if no task is out. */
void pskv_checkpoint_op_resume(pskv_partition *partition);
void pskv_checkpoint_op_finish_writing(pskv_partition *partition);
void pskv_checkpoint_op_drop_image(pskv_partition *partition);
void pskv_checkpoint_op_clear(pskv_partition *partition);
pskv_status pskv_load_all(pskv_partition *partition, pskv_slice loads, pskv_error *error);

/* roster.c: who takes part in rounds. */
void pskv_roster_sit_out(pskv_partition *partition, const pskv_data *data);
/* Does nothing with a roster that it has seen. The payload has a standing for every rank. */
void pskv_roster_enforce(pskv_partition *partition, pskv_roster roster, pskv_slice standings);
/* Whether nothing is left to do of the generations that everybody sits out. */
bool pskv_roster_is_settled(const pskv_partition *partition);
/* Whether no worker sits out any key. */
bool pskv_roster_is_full(const pskv_partition *partition, uint32_t generation);
bool pskv_roster_is_absent(const pskv_partition *partition, const pskv_stored_key *key,
                           uint32_t rank, uint32_t generation);

/* visit.c: the requests of observers, which change nothing. */
void pskv_visit_take(pskv_partition *partition, const pskv_data *data);
/* Empties a list of requests whose wait is over, and answers them or has them wait elsewhere. */
void pskv_visit_resume_all(pskv_partition *partition, pskv_visit **visits);
void pskv_visit_drop_all(pskv_visit **visits);

/* survey.c */
/* The key's `news` has changed. */
void pskv_survey_note(pskv_partition *partition, pskv_stored_key *key);
/* The chunk with this number has a new version. */
void pskv_survey_update(pskv_partition *partition, pskv_stored_key *key, uint32_t number,
                        uint64_t version, const pskv_optimizer *optimizer);

/* seat.c: taking requests, acknowledging and answering them. */
bool pskv_seat_is_sound_push(const pskv_key_spec *spec, const pskv_request *request);
/* False if the request is wrong. */
bool pskv_seat_take(pskv_partition *partition, const pskv_request *request);
/* Answers the readers that need wait no longer. */
void pskv_seat_answer_readers(pskv_partition *partition, pskv_round *round);
/* Answers a reader, and empties its seat. */
void pskv_seat_answer(pskv_partition *partition, pskv_round *round, uint32_t rank, pskv_slice bytes,
                      uint16_t flags);
/* Returns whether all that were owed could be sent. */
bool pskv_seat_send_receipts(pskv_partition *partition, pskv_round *round, bool only_prompt);
void pskv_seat_drop_bytes(pskv_partition *partition, pskv_seat *seat);

/* echo.c: answering in the buffers that the pushes came in. */
/* Names the buffers that the round's update, which has not run yet, may overwrite. */
void pskv_echo_offer(pskv_round *round);
/* After an update that succeeded, gives its pullers their echoes. */
void pskv_echo_keep(pskv_round *round);

/* round.c: combining pushes. */
pskv_round *pskv_round_open(pskv_partition *partition, pskv_stored_key *key, uint32_t number);
/* Does all that can be done now. The round may be gone afterwards. */
void pskv_round_advance(pskv_partition *partition, pskv_round *round);
void pskv_round_finish_task(pskv_partition *partition, pskv_round *round);
/* Starts the wait after which the round's receipts are sent, unless it has begun. */
void pskv_round_linger(pskv_partition *partition, pskv_round *round);
uint64_t pskv_round_receipts_due_us(const pskv_partition *partition, uint64_t since_us);
/* The optimizer of a round that brings none. */
const pskv_optimizer *pskv_chunk_optimizer(const pskv_chunk *chunk);
/* Gives the chunk with this number its next version. */
void pskv_chunk_count_update(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                             uint32_t number, const pskv_optimizer *optimizer);
void pskv_round_clear_all(pskv_partition *partition);

/* convoy.c: small pushes of workers in step, which need no rounds. */
void pskv_convoy_init(pskv_partition *partition);
/* False if the message must be taken the ordinary way. */
bool pskv_convoy_hold(pskv_partition *partition, pskv_slice header, const pskv_data *data);
/* Takes all that is held the ordinary way. Comes before any other event that rounds depend on. */
void pskv_convoy_disband(pskv_partition *partition);
uint64_t pskv_convoy_deadline(const pskv_partition *partition);
/* Returns whether there may be new tasks. */
bool pskv_convoy_tick(pskv_partition *partition);
void pskv_convoy_clear(pskv_partition *partition);
