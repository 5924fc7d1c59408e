/* Taking a request into its chunk's round: checking it, and telling it from a repeat. */
#pragma once

#include "server/partition/partition.h"

/* A request as it has arrived. Everything in it is borrowed. */
typedef struct pskv_arrival {
    uint32_t rank;
    pskv_piece piece;
    pskv_slice bytes, optimizer;
    uint8_t *reply;
} pskv_arrival;

/* False if the request is wrong. */
bool pskv_request_take(pskv_partition *partition, pskv_stored_key *key, pskv_chunk *chunk,
                       const pskv_arrival *arrival);
/* Answers a request at once, with no bytes. */
void pskv_request_acknowledge(pskv_partition *partition, const pskv_arrival *arrival,
                              uint16_t flags);
