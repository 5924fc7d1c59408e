/* Coalesces the pieces that go one way on a link into few messages. Small pieces share a message;
 * a large one is the whole payload of its message, so that it can be sent without a copy. */
#pragma once

#include "common/wire/data.h"

/* Set the first four fields, and leave the rest zero. */
typedef struct pskv_message_builder {
    pskv_data_type type;
    pskv_ends ends;
    uint64_t peer;
    pskv_messages *outbox;

    pskv_piece *pieces;
    pskv_slice *parts;
    pskv_optimizer *optimizers;
    pskv_key_spec *specs;
    size_t num_pieces, num_parts, num_optimizers, num_specs;
    size_t pieces_capacity, parts_capacity, optimizers_capacity, specs_capacity;
    size_t payload_bytes;
    const pskv_buffer *last_owner; /* of the parts */
    bool lendable;                 /* its latest part */
    bool is_merged;                /* some part holds several pieces */
    uint8_t *room;
} pskv_message_builder;

/* Takes its own reference to `bytes`, and sets the piece's size. `optimizer` or `spec` may be
 * given, and sets its detail; a spec's name is borrowed until the builder is flushed. */
void pskv_builder_add(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes,
                      const pskv_optimizer *optimizer, const pskv_key_spec *spec);
/* The same for bytes, not empty, that are lendable (see pskv_message) if they travel alone. */
void pskv_builder_lend(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes,
                       const pskv_optimizer *optimizer, uint8_t *room);
/* Moves what has been added to the outbox. */
void pskv_builder_flush(pskv_message_builder *builder);
/* Frees a builder that has been flushed. */
void pskv_builder_clear(pskv_message_builder *builder);
