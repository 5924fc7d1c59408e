/* Coalesces the pieces that go one way on a link into few messages. Small pieces share a message;
 * a large one is the whole payload of its message, so that it can be sent without a copy. */
#pragma once

#include "common/wire/data.h"

/* Set the first four fields, and leave the rest zero. */
typedef struct pskv_message_builder {
    pskv_data_type type;
    pskv_sender sender;
    uint64_t peer;
    pskv_messages *outbox;

    pskv_piece *pieces;
    pskv_slice *parts;
    pskv_batch_size *batches;
    pskv_optimizer *optimizers;
    pskv_key_spec *specs;
    size_t num_pieces, num_parts, num_batches, num_optimizers, num_specs;
    size_t pieces_capacity, parts_capacity, batches_capacity, optimizers_capacity, specs_capacity;
    size_t payload_bytes;
    const pskv_buffer *last_owner; /* of the parts */
    bool is_run;                   /* they are one, of rows */
    bool lendable;
    uint8_t *reply;
    uint8_t *queries;
    size_t query_bytes, queries_capacity;
    pskv_buffer *room; /* with a reference; or NULL */
    size_t room_bytes; /* of the room that the receiver is to make instead */
} pskv_message_builder;

/* What a request has beside its piece and its bytes. */
typedef struct pskv_request_extras {
    uint32_t partition;
    const pskv_optimizer *optimizer; /* this or the spec, if either is given, sets the detail */
    const pskv_key_spec *spec;       /* its name is borrowed until the builder is flushed */
    /* As in pskv_message. They count only if the bytes are all of a message's payload, or one
     * run of rows with the rest. */
    bool lendable;
    uint8_t *reply;
    /* The rest is of a table. It shares a message with the rows just before its own, unless they or
     * their answers have come to this many bytes. */
    size_t full_run_bytes;
    pskv_slice query; /* which is copied */
    /* Where its answer belongs. With a size and no owner, that is in a room of the receiver's. */
    pskv_slice room;
} pskv_request_extras;

/* These take their own reference to `bytes`, and set the piece's size. */
void pskv_builder_add_request(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes,
                              const pskv_request_extras *extras);
void pskv_builder_add_answer(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes);
/* Adds all the answers of another builder's message, which is borrowed, as is what it decodes to.
 */
void pskv_builder_add_answers(pskv_message_builder *builder, const pskv_message *message,
                              const pskv_data *answers);
/* Moves what has been added to the outbox. */
void pskv_builder_flush(pskv_message_builder *builder);
/* Frees a builder that has been flushed. */
void pskv_builder_clear(pskv_message_builder *builder);
