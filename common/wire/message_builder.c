#include "common/wire/message_builder.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"

/* Below this, copying a piece costs less than a message of its own. */
#define LARGE_PIECE_BYTES ((size_t)128 << 10)
#define FULL_PAYLOAD_BYTES ((size_t)512 << 10)
/* Tables take turns in a message, so theirs is often not the latest. */
#define OPTIMIZERS_SEARCHED 8

static uint16_t add_optimizer(pskv_message_builder *builder, const pskv_optimizer *optimizer)
{
    size_t count = builder->num_optimizers;
    for (size_t i = count; i > 0 && i + OPTIMIZERS_SEARCHED > count; i--)
        if (pskv_optimizer_equal(&builder->optimizers[i - 1], optimizer))
            return (uint16_t)i;
    builder->optimizers = pskv_memory_grow(builder->optimizers, &builder->optimizers_capacity,
                                           count + 1, sizeof *optimizer);
    builder->optimizers[builder->num_optimizers++] = *optimizer;
    return (uint16_t)builder->num_optimizers;
}

static uint16_t add_spec(pskv_message_builder *builder, const pskv_key_spec *spec)
{
    builder->specs = pskv_memory_grow(builder->specs, &builder->specs_capacity,
                                      builder->num_specs + 1, sizeof *spec);
    builder->specs[builder->num_specs] = *spec;
    return (uint16_t)builder->num_specs++;
}

static void count_in_batch(pskv_message_builder *builder, uint32_t partition)
{
    size_t count = builder->num_batches;
    if (count == 0 || builder->batches[count - 1].partition != partition) {
        builder->batches = pskv_memory_grow(builder->batches, &builder->batches_capacity, count + 1,
                                            sizeof *builder->batches);
        builder->batches[builder->num_batches++] = (pskv_batch_size){partition, 0};
    }
    builder->batches[builder->num_batches - 1].num_pieces++;
}

static void make_way(pskv_message_builder *builder, size_t bytes)
{
    bool has_large = builder->num_parts == 1 && builder->payload_bytes >= LARGE_PIECE_BYTES;
    if (builder->num_parts > 0 && bytes > 0 &&
        (has_large || bytes >= LARGE_PIECE_BYTES ||
         builder->payload_bytes + bytes > FULL_PAYLOAD_BYTES))
        pskv_builder_flush(builder);
}

/* Whether the bytes follow all that the builder has, so that together they need no copy. */
static bool continues_run(const pskv_message_builder *builder, pskv_slice bytes)
{
    return builder->num_parts == 1 &&
           (bytes.size == 0 || (bytes.owner == builder->last_owner &&
                                bytes.data == builder->parts->data + builder->parts->size));
}

static void add_query(pskv_message_builder *builder, pskv_piece *piece,
                      const pskv_request_extras *extras)
{
    pskv_slice query = extras->query, room = extras->room;
    builder->queries = pskv_memory_grow(builder->queries, &builder->queries_capacity,
                                        builder->query_bytes + query.size, 1);
    memcpy(builder->queries + builder->query_bytes, query.data, query.size);
    builder->query_bytes += piece->query_bytes = (uint32_t)query.size;
    if (!builder->room && !room.owner && room.size > 0) {
        piece->room_offset = 1 + (uint32_t)builder->room_bytes;
        builder->room_bytes += room.size;
    }
    if (!builder->room && builder->room_bytes == 0 && room.owner && room.owner->size < UINT32_MAX)
        builder->room = pskv_buffer_ref(room.owner);
    if (room.owner && room.owner == builder->room)
        piece->room_offset = 1 + (uint32_t)(room.data - room.owner->data);
}

/* Parts of one buffer share the reference that the first of them takes, and neighbours in it are
 * one part: a message of one part is sent without a copy. */
static inline void add_part(pskv_message_builder *builder, pskv_slice bytes)
{
    builder->payload_bytes += bytes.size;
    if (builder->num_parts > 0 && bytes.owner == builder->last_owner) {
        pskv_slice *last = &builder->parts[builder->num_parts - 1];
        if (bytes.data == last->data + last->size) {
            last->size += bytes.size;
            return;
        }
        bytes.owner = NULL;
    } else {
        builder->last_owner = pskv_buffer_ref(bytes.owner);
    }
    if (builder->num_parts == builder->parts_capacity)
        builder->parts = pskv_memory_grow(builder->parts, &builder->parts_capacity,
                                          builder->num_parts + 1, sizeof bytes);
    builder->parts[builder->num_parts++] = bytes;
}

static inline void add_piece(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes)
{
    piece.bytes = (uint32_t)bytes.size;
    if (builder->num_pieces == builder->pieces_capacity)
        builder->pieces = pskv_memory_grow(builder->pieces, &builder->pieces_capacity,
                                           builder->num_pieces + 1, sizeof piece);
    builder->pieces[builder->num_pieces++] = piece;
    if (bytes.size > 0)
        add_part(builder, bytes);
    if (builder->num_pieces == PSKV_MAX_PIECES)
        pskv_builder_flush(builder);
}

void pskv_builder_add_request(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes,
                              const pskv_request_extras *extras)
{
    bool continues = extras->full_run_bytes > 0 && builder->is_run && continues_run(builder, bytes);
    size_t run_bytes = PSKV_MAX(continues ? builder->payload_bytes : 0, builder->room_bytes);
    size_t query_bytes = builder->query_bytes + extras->query.size;
    /* A header has no room for the most specs and the most queries together. */
    if (query_bytes > (builder->num_specs > 0 || extras->spec ? 0 : PSKV_MAX_QUERY_BYTES) ||
        (extras->full_run_bytes > 0 && run_bytes >= extras->full_run_bytes))
        pskv_builder_flush(builder);
    else if (!continues)
        make_way(builder, bytes.size);
    count_in_batch(builder, extras->partition);
    if (extras->optimizer)
        piece.detail = add_optimizer(builder, extras->optimizer);
    if (extras->spec)
        piece.detail = add_spec(builder, extras->spec);
    if (extras->query.size > 0)
        add_query(builder, &piece, extras);
    if (bytes.size > 0) {
        builder->is_run = extras->full_run_bytes > 0 && (builder->num_parts == 0 || continues);
        builder->lendable = extras->lendable && (builder->num_parts == 0 || builder->is_run);
        builder->reply = extras->reply;
    }
    add_piece(builder, piece, bytes);
}

void pskv_builder_add_answer(pskv_message_builder *builder, pskv_piece piece, pskv_slice bytes)
{
    if (!continues_run(builder, bytes))
        make_way(builder, bytes.size);
    add_piece(builder, piece, bytes);
}

void pskv_builder_add_answers(pskv_message_builder *builder, const pskv_message *message,
                              const pskv_data *answers)
{
    if (builder->num_pieces + answers->num_pieces >= PSKV_MAX_PIECES)
        pskv_builder_flush(builder);
    else if (message->num_parts != 1 || !continues_run(builder, message->parts[0]))
        make_way(builder, message->payload_bytes);
    size_t count = builder->num_pieces + answers->num_pieces;
    builder->pieces =
        pskv_memory_grow(builder->pieces, &builder->pieces_capacity, count, sizeof(pskv_piece));
    memcpy(builder->pieces + builder->num_pieces, answers->pieces,
           answers->num_pieces * sizeof(pskv_piece));
    builder->num_pieces = count;
    pskv_buffer *owner = NULL;
    for (const pskv_slice *part = message->parts; part < message->parts + message->num_parts;
         part++) {
        owner = part->owner ? part->owner : owner;
        add_part(builder, (pskv_slice){owner, part->data, part->size});
    }
}

void pskv_builder_flush(pskv_message_builder *builder)
{
    if (builder->num_pieces == 0)
        return;
    pskv_buffer optimizers = {.data = (uint8_t *)builder->optimizers};
    pskv_buffer specs = {.data = (uint8_t *)builder->specs};
    pskv_data data = {
        .type = builder->type,
        .sender = builder->sender,
        .pieces = (const uint8_t *)builder->pieces,
        .num_pieces = builder->num_pieces,
        .batches = (const uint8_t *)builder->batches,
        .num_batches = builder->num_batches,
        .optimizers = &optimizers,
        .num_optimizers = builder->num_optimizers,
        .specs = &specs,
        .num_specs = builder->num_specs,
        .queries = {NULL, builder->queries, builder->query_bytes},
        .room_bytes = (uint32_t)builder->room_bytes,
    };
    pskv_message *message = pskv_data_encode(&data, builder->peer, builder->num_parts);
    for (size_t i = 0; i < builder->num_parts; i++)
        pskv_message_add(message, builder->parts[i]);
    message->lendable = builder->lendable;
    message->reply = message->lendable ? builder->reply : NULL;
    message->room = builder->room;
    STAILQ_INSERT_TAIL(builder->outbox, message, link);
    builder->num_pieces = builder->num_parts = builder->num_batches = builder->num_optimizers = 0;
    builder->num_specs = builder->payload_bytes = builder->query_bytes = builder->room_bytes = 0;
    builder->lendable = builder->is_run = false;
    builder->room = NULL;
}

void pskv_builder_clear(pskv_message_builder *builder)
{
    free(builder->pieces);
    free(builder->parts);
    free(builder->batches);
    free(builder->optimizers);
    free(builder->specs);
    free(builder->queries);
}
