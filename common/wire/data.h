/* Messages between a worker and a server, and between a partition's primary and its backup.
 *
 * A worker has at most one request open on a chunk. Requests and answers are pieces, of which a
 * message carries many; their bytes follow one another in its payload, and the ids that they pull
 * in its header. Neighbouring requests to one partition are a batch. A worker's messages may be
 * lost, repeated or overtaken without harm. */
#pragma once

#include <string.h>

#include "common/base/message.h"
#include "common/model/key.h"

#define PSKV_MAX_PIECES 1024
#define PSKV_MAX_QUERY_BYTES ((size_t)512 << 10) /* of all pieces of a message */
/* An observer's request waits for a version no longer than this: an hour. */
#define PSKV_LONGEST_PARKED_US UINT64_C(3600000000)
/* From a backup that has no room for its copy. */
#define PSKV_LOG_DECLINED UINT64_MAX

typedef enum pskv_data_type {
    PSKV_REQUESTS,
    PSKV_ANSWERS,
    PSKV_PING,
    PSKV_PONG,
    PSKV_CHECKPOINT_OP,   /* from the worker that saves or restores; one at a time */
    PSKV_CHECKPOINT_DONE, /* a failure's payload is its message */
    /* From a primary to its backup, and back. The incarnation is the partition's epoch. */
    PSKV_LOG,
    PSKV_LOGGED /* acknowledges all up to the number, or is PSKV_LOG_DECLINED */
} pskv_data_type;

typedef enum pskv_checkpoint_verb {
    /* Saving. Fix this instant, as the save `id`. `offset` stands for the directory. The answer has
     * the id of the last save there, or 0, and about how many bytes the partition's changes since
     * then (`offset`) and all of it (`size`) will take. */
    PSKV_OP_PIN,
    PSKV_OP_DESCRIBE, /* the answer has saved keys from the id `offset`, and the next id or 0 */
    /* Write a part to the path that is the payload. The answer has its size, which is 0 if its
     * draft is not visible there, and its SHA-256 as the payload. */
    PSKV_OP_WRITE,
    /* Send about `size` bytes of a part, from `offset`, where the last block ended. The answer has
     * the part's size and the block's offset. That is 0 again after a failover, as the new
     * primary's part need not have the same bytes: it may not know what has changed. */
    PSKV_OP_READ,
    /* Restoring. The first two have a checkpoint's path, and then a run of files or of sources.
     * They fail with PSKV_ERR_SKIPPED where the files cannot be read or are not as described. */
    PSKV_OP_VERIFY,
    PSKV_OP_LOAD_FILES,
    PSKV_OP_LOAD, /* see load.h; the answer's size, here and above, is the rows that it evicted */
    PSKV_OP_END,  /* of a save or a restore; with PSKV_OP_SUCCEEDED if it has */
    /* Serving. The payload has the 32-bit numbers of restores that observers still read. The others
     * below `offset` are let go. */
    PSKV_OP_KEEP,
    /* Before the END of a load that has failed, so that reads do not wait long for that: remove up
     * to `size` of the rows that each chunk has gained. The answer's size is how many went. */
    PSKV_OP_TRIM,
    /* For the worker `rank`, whose own tensors count as one run of bytes. The partition passes on
     * the checkpoint operation and its answer, each with the sender's rank. For a dead worker it
     * answers PSKV_ERR_NO_KEY itself. */
    PSKV_OP_FETCH,  /* send `size` bytes, from `offset` */
    PSKV_OP_DELIVER /* put the payload at `offset` */
} pskv_checkpoint_verb;

enum {
    /* Which part is meant. Changes come first, where both are wanted. */
    PSKV_OP_CHANGES = 1 << 0,
    PSKV_OP_LAST_PART = 1 << 1, /* so what it has given can be let go */
    PSKV_OP_SUCCEEDED = 1 << 2
};

/* In a save, any but PSKV_OP_END fails with PSKV_ERR_SKIPPED if the instant is lost. */
typedef struct pskv_checkpoint_op {
    pskv_checkpoint_verb verb;
    pskv_status status;
    uint64_t offset, size;
    uint32_t rank, flags;
    uint64_t id;
} pskv_checkpoint_op;

static inline bool pskv_checkpoint_op_is_for_worker(const pskv_checkpoint_op *checkpoint_op)
{
    return checkpoint_op->verb >= PSKV_OP_FETCH;
}

enum {
    /* Requests. With no flag, it asks for the version. */
    PSKV_PIECE_INIT = 1 << 0, /* `detail` is the index of the key's spec */
    PSKV_PIECE_PUSH = 1 << 1, /* `detail` is 1 + the index of the optimizer, or 0 */
    PSKV_PIECE_PULL = 1 << 2,
    PSKV_PIECE_PROMPT = 1 << 3,  /* the caller waits for the receipt */
    PSKV_PIECE_AGAIN = 1 << 4,   /* it has a receipt, so its bytes are left out */
    PSKV_PIECE_CHECKED = 1 << 5, /* the worker has seen to NaN and infinity */
    /* In a request, the push held NaN or infinity, and its bytes are left out. In an answer, the
     * round was skipped for that, and `detail` is the rank to blame. */
    PSKV_PIECE_NONFINITE = 1 << 6,
    /* Answers. */
    PSKV_PIECE_RECEIPT = 1 << 7,   /* the request is held; its answer comes later */
    PSKV_PIECE_REFUSED = 1 << 8,   /* it broke the protocol */
    PSKV_PIECE_OPTIMIZED = 1 << 9, /* the key has an optimizer */
    /* Tables. A push or an init carries records, each an id and a row; a pull has a query of ids.
     * A long request goes in parts with successive serials, each sent once the last is answered. */
    PSKV_PIECE_MORE = 1 << 10, /* a push of which this is not the last part */
    PSKV_PIECE_PEEK = 1 << 11, /* a pull that creates nothing */
    /* A request whose `detail` is a pskv_command. Only answers give its bit another meaning. */
    PSKV_PIECE_COMMAND = PSKV_PIECE_OPTIMIZED,
    PSKV_PIECE_FULL = 1 << 12, /* answer: there was no room for some new rows, or for more state */
    /* In a request, a push that is only announced. In an answer, the partition had no room to hold
     * the push. Either way the worker keeps the bytes until they are invited. */
    PSKV_PIECE_DEFERRED = 1 << 13,
    PSKV_PIECE_INVITED = 1 << 14,
    PSKV_PIECE_INTERIM = PSKV_PIECE_RECEIPT | PSKV_PIECE_DEFERRED | PSKV_PIECE_INVITED,
    /* Not about a key: see pskv_sit_out_kind. `round` grows with each such piece of the worker's.
     * The answer has that as its version, and its batch's partition as its chunk. */
    PSKV_PIECE_SIT_OUT = 1 << 15,
};

/* The `detail` of a serving partition's PSKV_PIECE_REFUSED, where the request broke no rule. */
enum {
    PSKV_NOT_IN_CHECKPOINT = 1,
    PSKV_CHECKPOINT_IS_GONE
};

/* The `detail` of a PSKV_PIECE_SIT_OUT, whose bytes are the 32-bit ids of keys. */
typedef enum pskv_sit_out_kind {
    PSKV_SITS_OUT_GENERATION, /* the worker sits out its generation, except for those keys */
    PSKV_SITS_OUT_FOR_GOOD,   /* the same, and all later generations */
    PSKV_SITS_OUT_KEYS        /* it now sits out those keys too */
} pskv_sit_out_kind;

/* Sent as it is, little-endian: a step can have many thousands. */
typedef struct pskv_piece {
    uint32_t key, chunk;
    uint32_t serial; /* counts the worker's requests on the key, and wraps */
    uint32_t generation;
    union {
        uint64_t round;   /* request: the worker's earlier pushes to the key in this generation */
        uint64_t version; /* answer; or what an observer's request waits for */
    };
    union {
        double weight;           /* request */
        uint64_t deferred_bytes; /* request that is only announced */
        uint64_t wait_us;        /* an observer's request: for how long it waits at most */
        uint64_t held_up_us;     /* answer: how long it waited for other workers */
    };
    uint32_t bytes;
    uint16_t flags, detail;
    union {
        uint32_t query_bytes;  /* request */
        uint32_t placed_bytes; /* answer: so many are in the request's room, and none follow */
    };
    uint32_t room_offset; /* request: 1 + where in the message's room its answer may go; or 0 */
} pskv_piece;
_Static_assert(sizeof(pskv_piece) == 48, "pieces have no padding");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "pieces and tensors are little-endian");

/* A batch for every partition that its server is the primary of. */
#define PSKV_ALL_PARTITIONS UINT32_MAX

/* A batch, as a message lists it. */
typedef struct pskv_batch_size {
    uint32_t partition, num_pieces;
} pskv_batch_size;

/* The worker or observer that a message is from or for. */
typedef struct pskv_sender {
    uint64_t job_id;
    uint32_t rank, incarnation;
} pskv_sender;

typedef struct pskv_data {
    pskv_data_type type;
    pskv_sender sender;
    uint32_t partition; /* of a checkpoint operation, a part of a log, or one batch */

    /* All but requests and answers. The answer repeats the number. */
    uint64_t number;
    uint64_t parked; /* pong: the worker's requests that wait for other workers */
    uint32_t generation;
    pskv_checkpoint_op checkpoint_op;
    pskv_slice entries; /* of the log; with no owner */

    /* Requests and answers. Neither list is aligned. */
    const uint8_t *pieces;
    size_t num_pieces;
    const uint8_t *batches; /* of pskv_batch_size; NULL if all requests are to `partition` */
    size_t num_batches;
    pskv_buffer *optimizers, *specs; /* arrays of pskv_optimizer and pskv_key_spec, or NULL */
    size_t num_optimizers, num_specs;
    pskv_slice queries;  /* of requests; it has no reference of its own */
    pskv_buffer *room;   /* the message's, or NULL */
    uint32_t room_bytes; /* if the worker lends none, of the room that the server should make */

    pskv_buffer *header; /* that a decoded message points into */
    pskv_slice payload;
} pskv_data;

/* A place among the requests of a message. Start from zeroes. */
typedef struct pskv_batch_cursor {
    size_t batch, piece, offset, query_offset;
} pskv_batch_cursor;

/* Borrows all of `data`. The message has room for `more_parts`. */
pskv_message *pskv_data_encode(pskv_data *data, uint64_t peer, size_t more_parts);
/* Checks the optimizers, and that the lists and the payload agree. On success, `data` has
 * references of its own to the message's bytes; call pskv_data_clear. */
bool pskv_data_decode(const pskv_message *message, pskv_data *data);
/* Sets `batch` to the next batch of decoded requests, with references of its own. False after the
 * last. */
bool pskv_data_next_batch(const pskv_data *data, pskv_batch_cursor *cursor, pskv_data *batch);
/* A copy with references of its own. */
pskv_data pskv_data_ref(const pskv_data *data);
void pskv_data_clear(pskv_data *data);

static inline pskv_piece pskv_data_piece(const pskv_data *data, size_t index)
{
    pskv_piece piece;
    memcpy(&piece, data->pieces + index * sizeof piece, sizeof piece);
    return piece;
}

/* Takes the next `size` bytes off a payload or a list of queries. The result is borrowed. */
static inline pskv_slice pskv_data_take(pskv_slice *rest, size_t size)
{
    if (size == 0)
        return (pskv_slice){0};
    pskv_slice taken = {rest->owner, rest->data, size};
    rest->data += size;
    return taken;
}
