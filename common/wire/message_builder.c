#include "common/wire/message_builder.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"

/* Below this, copying a piece costs less than a message of its own. */
#define LARGE_PIECE_BYTES ((size_t)128 << 10)
#define FULL_PAYLOAD_BYTES ((size_t)512 << 10)

static uint16_t add_optimizer(pskv_parcel *parcel, const pskv_optimizer *optimizer)
{
    size_t count = parcel->num_optimizers;
    if (count == 0 || !pskv_optimizer_equal(&parcel->optimizers[count - 1], optimizer)) {
        parcel->optimizers = pskv_memory_grow(parcel->optimizers, &parcel->optimizers_capacity,
                                              count + 1, sizeof *optimizer);
        parcel->optimizers[parcel->num_optimizers++] = *optimizer;
    }
    return (uint16_t)parcel->num_optimizers;
}

static uint16_t add_spec(pskv_parcel *parcel, const pskv_key_spec *spec)
{
    parcel->specs = pskv_memory_grow(parcel->specs, &parcel->specs_capacity, parcel->num_specs + 1,
                                     sizeof *spec);
    parcel->specs[parcel->num_specs] = *spec;
    return (uint16_t)parcel->num_specs++;
}

static void make_way(pskv_parcel *parcel, size_t bytes)
{
    if (parcel->num_parts > 0 &&
        (bytes >= LARGE_PIECE_BYTES || parcel->payload_bytes + bytes > FULL_PAYLOAD_BYTES))
        pskv_parcel_flush(parcel);
}

/* Parts of one buffer share the reference that the first of them takes, and neighbours in it are
 * one part: a message of one part is sent without a copy. */
static void add_part(pskv_parcel *parcel, pskv_slice bytes)
{
    parcel->payload_bytes += bytes.size;
    if (parcel->num_parts > 0 && bytes.owner == parcel->last_owner) {
        pskv_slice *last = &parcel->parts[parcel->num_parts - 1];
        if (bytes.data == last->data + last->size) {
            last->size += bytes.size;
            parcel->is_merged = true;
            return;
        }
        bytes.owner = NULL;
    } else {
        parcel->last_owner = pskv_buffer_ref(bytes.owner);
    }
    if (parcel->num_parts == parcel->parts_capacity)
        parcel->parts = pskv_memory_grow(parcel->parts, &parcel->parts_capacity,
                                         parcel->num_parts + 1, sizeof bytes);
    parcel->parts[parcel->num_parts++] = bytes;
}

void pskv_parcel_add(pskv_parcel *parcel, pskv_piece piece, pskv_slice bytes,
                     const pskv_optimizer *optimizer, const pskv_key_spec *spec)
{
    make_way(parcel, bytes.size);
    piece.bytes = (uint32_t)bytes.size;
    if (optimizer)
        piece.detail = add_optimizer(parcel, optimizer);
    if (spec)
        piece.detail = add_spec(parcel, spec);
    if (parcel->num_pieces == parcel->pieces_capacity)
        parcel->pieces = pskv_memory_grow(parcel->pieces, &parcel->pieces_capacity,
                                          parcel->num_pieces + 1, sizeof piece);
    parcel->pieces[parcel->num_pieces++] = piece;
    if (bytes.size > 0)
        add_part(parcel, bytes);
    if (bytes.size >= LARGE_PIECE_BYTES || parcel->num_pieces == PSKV_MAX_PIECES)
        pskv_parcel_flush(parcel);
}

void pskv_parcel_lend(pskv_parcel *parcel, pskv_piece piece, pskv_slice bytes,
                      const pskv_optimizer *optimizer, uint8_t *room)
{
    make_way(parcel, bytes.size);
    parcel->lendable = true;
    parcel->room = room;
    pskv_parcel_add(parcel, piece, bytes, optimizer, NULL);
}

void pskv_parcel_flush(pskv_parcel *parcel)
{
    if (parcel->num_pieces == 0)
        return;
    pskv_buffer optimizers = {.data = (uint8_t *)parcel->optimizers};
    pskv_data data = {
        .type = parcel->type,
        .ends = parcel->ends,
        .pieces = (const uint8_t *)parcel->pieces,
        .num_pieces = parcel->num_pieces,
        .optimizers = &optimizers,
        .num_optimizers = parcel->num_optimizers,
        .specs = parcel->specs,
        .num_specs = parcel->num_specs,
    };
    pskv_message *message = pskv_data_encode(&data, parcel->peer, parcel->num_parts);
    for (size_t i = 0; i < parcel->num_parts; i++)
        pskv_message_add(message, parcel->parts[i]);
    message->lendable = parcel->lendable && parcel->num_parts == 1 && !parcel->is_merged;
    message->room = message->lendable ? parcel->room : NULL;
    parcel->lendable = parcel->is_merged = false;
    STAILQ_INSERT_TAIL(parcel->outbox, message, link);
    parcel->num_pieces = parcel->num_parts = parcel->num_optimizers = parcel->num_specs = 0;
    parcel->payload_bytes = 0;
}

void pskv_parcel_clear(pskv_parcel *parcel)
{
    free(parcel->pieces);
    free(parcel->parts);
    free(parcel->optimizers);
    free(parcel->specs);
}
