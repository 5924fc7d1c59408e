#include "common/net/zmq/heap.h"

#include <stdalign.h>
#include <stdlib.h>

#include "common/base/memory.h"

#define MAX_SPARE_BYTES ((size_t)12 << 20)
#define MIN_CAPACITY_BYTES ((size_t)16 << 10)
#define ANCHORED_BYTES ((size_t)64 << 10)
/* Anchors expire, so that the heap shrinks after a burst, and so that a frame that malloc mapped
 * by itself, above the heap, does not hold the place for ever. */
#define PERIOD_FRAMES 256

typedef struct pskv_spare {
    pskv_buffer buffer;
    SLIST_ENTRY(pskv_spare) link;
    pskv_heap *heap;
    size_t capacity;
    alignas(64) uint8_t data[];
} pskv_spare;

typedef struct adopted {
    pskv_buffer buffer;
    zmq_msg_t frame;
} adopted;

void pskv_heap_init(pskv_heap *heap)
{
    *heap = (pskv_heap){0};
    pthread_mutex_init(&heap->mutex, NULL);
    zmq_msg_init(&heap->anchors[0]);
    zmq_msg_init(&heap->anchors[1]);
}

void pskv_heap_clear(pskv_heap *heap)
{
    for (pskv_spare *spare = SLIST_FIRST(&heap->spares), *next; spare; spare = next) {
        next = SLIST_NEXT(spare, link);
        free(spare);
    }
    zmq_msg_close(&heap->anchors[0]);
    zmq_msg_close(&heap->anchors[1]);
    pthread_mutex_destroy(&heap->mutex);
}

static void give_back(pskv_buffer *buffer)
{
    pskv_spare *spare = (pskv_spare *)buffer;
    pskv_heap *heap = spare->heap;
    pthread_mutex_lock(&heap->mutex);
    bool kept = heap->spare_bytes + spare->capacity <= MAX_SPARE_BYTES;
    if (kept) {
        SLIST_INSERT_HEAD(&heap->spares, spare, link);
        heap->spare_bytes += spare->capacity;
    }
    pthread_mutex_unlock(&heap->mutex);
    if (!kept)
        free(spare);
}

/* The latest spare of that capacity, which is likeliest to be in cache. Failing that, the oldest
 * of any capacity, for the caller to free: sizes that are no longer used must not fill the list. */
static pskv_spare *take(pskv_heap *heap, size_t capacity)
{
    pthread_mutex_lock(&heap->mutex);
    pskv_spare *spare = SLIST_FIRST(&heap->spares);
    while (spare && spare->capacity != capacity && SLIST_NEXT(spare, link))
        spare = SLIST_NEXT(spare, link);
    if (spare && (spare->capacity == capacity || heap->spare_bytes + capacity > MAX_SPARE_BYTES)) {
        SLIST_REMOVE(&heap->spares, spare, pskv_spare, link);
        heap->spare_bytes -= spare->capacity;
    } else {
        spare = NULL;
    }
    pthread_mutex_unlock(&heap->mutex);
    return spare;
}

pskv_buffer *pskv_heap_borrow(pskv_heap *heap, size_t size)
{
    size_t capacity = MIN_CAPACITY_BYTES;
    while (capacity < size)
        capacity *= 2;
    pskv_spare *spare = take(heap, capacity);
    if (!spare || spare->capacity != capacity) {
        free(spare);
        spare = aligned_alloc(alignof(pskv_spare), sizeof *spare + capacity);
    }
    if (!spare)
        return NULL;
    spare->buffer =
        (pskv_buffer){.references = 1, .data = spare->data, .size = size, .release = give_back};
    spare->heap = heap;
    spare->capacity = capacity;
    return &spare->buffer;
}

/* Keeps the highest frame alive, since malloc's heap cannot shrink below it. */
static void anchor(pskv_heap *heap, zmq_msg_t *frame)
{
    if (++heap->period_frames == PERIOD_FRAMES) {
        zmq_msg_move(&heap->anchors[1], &heap->anchors[0]);
        heap->period_frames = 0;
    }
    zmq_msg_t *highest = &heap->anchors[0];
    if (!zmq_msg_size(highest) || (uintptr_t)zmq_msg_data(frame) > (uintptr_t)zmq_msg_data(highest))
        zmq_msg_copy(highest, frame);
}

static void release_adopted(pskv_buffer *buffer)
{
    zmq_msg_close(&((adopted *)buffer)->frame);
    free(buffer);
}

pskv_buffer *pskv_heap_adopt(pskv_heap *heap, zmq_msg_t *frame)
{
    if (zmq_msg_size(frame) >= ANCHORED_BYTES)
        anchor(heap, frame);
    adopted *own = pskv_memory_new(1, sizeof *own);
    zmq_msg_init(&own->frame);
    zmq_msg_move(&own->frame, frame);
    own->buffer = (pskv_buffer){.references = 1,
                                .reply = zmq_msg_data(&own->frame),
                                .data = zmq_msg_data(&own->frame),
                                .size = zmq_msg_size(&own->frame),
                                .release = release_adopted};
    return &own->buffer;
}
