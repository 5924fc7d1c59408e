/* Taking a request into its chunk's round: checking it, and telling it from a repeat. */
#pragma once

#include "server/partition/partition.h"

/* A request as it has arrived. Everything in it is borrowed. */
typedef struct pskv_arrival {
    uint32_t rank;
    pskv_piece piece;
    pskv_slice bytes, optimizer, query, room;
    uint8_t *reply;
    bool is_room_lent;
} pskv_arrival;

/* What of the batch's room a piece may be answered in; borrowed. */
static inline pskv_slice pskv_request_room(const pskv_data *batch, const pskv_piece *piece)
{
    size_t offset = (size_t)piece->room_offset - 1;
    if (!batch->room || offset >= batch->room->size)
        return (pskv_slice){0};
    return (pskv_slice){batch->room, batch->room->data + offset, batch->room->size - offset};
}

/* False if the request is wrong. */
bool pskv_request_take(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                       const pskv_arrival *arrival);
/* Answers a request at once, with no bytes. */
void pskv_request_acknowledge(pskv_partition *partition, const pskv_arrival *arrival,
                              uint16_t flags);
