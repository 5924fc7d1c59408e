/* Keeps chunk-sized frames from costing page faults. glibc gives the top of a heap back to the
 * kernel whenever a few of them are free at once, and a library may not tell it otherwise. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>
#include <zmq.h>

#include "common/base/buffer.h"

typedef struct pskv_heap {
    pthread_mutex_t mutex; /* guards the spares, which come back on ZeroMQ's threads */
    SLIST_HEAD(, pskv_spare) spares;
    size_t spare_bytes;
    /* The highest-addressed frames received in this period and in the last. */
    zmq_msg_t anchors[2];
    unsigned period_frames;
} pskv_heap;

void pskv_heap_init(pskv_heap *heap);
/* Every borrowed buffer must have been released. */
void pskv_heap_clear(pskv_heap *heap);
/* Room for an outgoing frame, kept for the next when released. NULL when memory is refused. */
pskv_buffer *pskv_heap_borrow(pskv_heap *heap, size_t size);
/* Moves a received frame into a buffer, which may outlive the heap. */
pskv_buffer *pskv_heap_adopt(pskv_heap *heap, zmq_msg_t *frame);
