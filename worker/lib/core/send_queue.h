/* The order in which a link sends what is queued on it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PSKV_FIRST_IN_ORDER 0

/* An op's chunks on one partition, from `chunk` on. */
typedef struct pskv_queued {
    struct pskv_op *op;
    uint64_t order;
    int32_t priority;
    uint32_t chunk;
    bool alone; /* only that chunk: a table's next part, or a pull that follows a push */
} pskv_queued;

/* Highest priority first, then oldest, then lowest chunk. */
static inline bool pskv_queued_goes_before(const pskv_queued *a, const pskv_queued *b)
{
    if (a->priority != b->priority)
        return a->priority > b->priority;
    return a->order != b->order ? a->order < b->order : a->chunk < b->chunk;
}

/* A binary heap. While it happens to be
 * sorted, as it is when priorities are equal, a pop only moves `heap` one place further into
 * `storage`. Start from zeroes, and free `storage` at the end. */
typedef struct pskv_send_queue {
    pskv_queued *heap, *storage;
    bool sorted;
    size_t count, capacity;
} pskv_send_queue;

void pskv_send_queue_push(pskv_send_queue *queue, pskv_queued entry);
void pskv_send_queue_pop(pskv_send_queue *queue);
