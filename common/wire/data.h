/* Messages between a worker and a partition.
 *
 * A worker has at most one request open on a chunk. Requests and answers are pieces, of which a
 * message carries many; their bytes follow one another in its payload. Any of these messages may
 * be lost, repeated or overtaken without harm. */
#pragma once

#include <string.h>

#include "common/base/message.h"
#include "common/model/key.h"

#define PSKV_MAX_PIECES 1024

typedef enum pskv_data_type {
    PSKV_REQUESTS,
    PSKV_ANSWERS,
    /* The worker sits out this generation, but for the keys whose 32-bit ids are the payload. */
    PSKV_SIT_OUT,
    PSKV_SIT_OUT_KEYS, /* it now sits those out too */
    PSKV_SAT_OUT,      /* acknowledges either */
    PSKV_PING,
    PSKV_PONG,
    PSKV_CHECKPOINT_OP,   /* from the worker that saves or restores; one at a time */
    PSKV_CHECKPOINT_DONE, /* a failure's payload is its message */
    /* From a primary to its backup, and back. The incarnation is the partition's epoch. */
    PSKV_LOG,
    PSKV_LOGGED /* acknowledges all up to the number */
} pskv_data_type;

typedef enum pskv_checkpoint_verb {
    /* Write your part of a checkpoint into the draft whose path is the payload. The answer has its
     * size, which is 0 if the draft is not visible there, and its SHA-256 as the payload. */
    PSKV_OP_WRITE,
    PSKV_OP_MEASURE, /* the answer has the part's size, and the offset of its tensors */
    PSKV_OP_READ,    /* send `size` bytes of the part, from `offset` */
    PSKV_OP_LOAD,    /* see load.h */
    PSKV_OP_END,
    /* For the worker `rank`, whose own tensors count as one run of bytes. The partition passes on
     * the checkpoint operation and its answer, each with the sender's rank. For a dead worker it
     * answers PSKV_ERR_NO_KEY itself. */
    PSKV_OP_FETCH,  /* send `size` bytes, from `offset` */
    PSKV_OP_DELIVER /* put the payload at `offset` */
} pskv_checkpoint_verb;

typedef struct pskv_checkpoint_op {
    pskv_checkpoint_verb verb;
    pskv_status status;
    uint64_t offset, size;
    uint32_t rank;
} pskv_checkpoint_op;

static inline bool pskv_checkpoint_op_is_for_worker(const pskv_checkpoint_op *checkpoint_op)
{
    return checkpoint_op->verb >= PSKV_OP_FETCH;
}

enum {
    /* Requests. With none of the first three, it asks for the version. */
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
    /* Tables. A push or an init carries records, each an id and a row; a pull carries ids. A long
     * request goes in parts with successive serials, each sent once the last is answered. */
    PSKV_PIECE_MORE = 1 << 10, /* a push of which this is not the last part */
    PSKV_PIECE_PEEK = 1 << 11, /* a pull that creates nothing */
    PSKV_PIECE_FULL = 1 << 12, /* answer: there was no room for some new rows, or for more state */
    /* Answer: its bytes are left out, as they are in the room that the request lent. */
    PSKV_PIECE_PLACED = 1 << 15,
};

/* Sent as it is, little-endian: a step can have many thousands. */
typedef struct pskv_piece {
    uint32_t key, chunk;
    uint32_t serial; /* counts the worker's requests on the key, and wraps */
    uint32_t generation;
    union {
        uint64_t round;   /* request: the worker's earlier pushes to the key in this generation */
        uint64_t version; /* answer */
    };
    union {
        double weight;       /* request */
        uint64_t held_up_us; /* answer: how long it waited for other workers */
    };
    uint32_t bytes;
    uint16_t flags, detail;
} pskv_piece;
_Static_assert(sizeof(pskv_piece) == 40, "pieces have no padding");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "pieces and tensors are little-endian");

/* Both ends of a link, named in every message. */
typedef struct pskv_ends {
    uint64_t job_id;
    uint32_t rank, incarnation, partition;
} pskv_ends;

typedef struct pskv_data {
    pskv_data_type type;
    pskv_ends ends;

    /* Sitting out, pings and checkpoint operations. The answer repeats the number. */
    uint64_t number;
    uint32_t generation;
    bool closing;    /* it sits out all later generations too */
    uint64_t parked; /* pong: the worker's requests that wait for other workers */

    pskv_checkpoint_op checkpoint_op;
    pskv_slice entries; /* of the log; borrowed, with no owner */

    /* Requests and answers. */
    const uint8_t *pieces; /* not aligned */
    size_t num_pieces;
    pskv_buffer *optimizers; /* an array of pskv_optimizer, or NULL */
    size_t num_optimizers;
    pskv_key_spec *specs;
    size_t num_specs;

    pskv_slice payload; /* borrowed */
} pskv_data;

/* The message has its own reference to the payload, and room for `more_parts`. */
pskv_message *pskv_data_encode(pskv_data *data, uint64_t peer, size_t more_parts);
/* Checks the optimizers, and that the pieces' bytes add up to the payload. On success, `data`
 * borrows from `message`; call pskv_data_clear. */
bool pskv_data_decode(const pskv_message *message, pskv_data *data);
void pskv_data_clear(pskv_data *data);
/* Reads only a message's type, and whom it is between. */
bool pskv_data_peek(const pskv_message *message, pskv_data_type *type, pskv_ends *ends);

static inline pskv_piece pskv_data_piece(const pskv_data *data, size_t index)
{
    pskv_piece piece;
    memcpy(&piece, data->pieces + index * sizeof piece, sizeof piece);
    return piece;
}
