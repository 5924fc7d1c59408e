#include "worker/lib/core/send_queue.h"

#include <string.h>

#include "common/base/memory.h"

static void make_room(pskv_send_queue *queue)
{
    if (queue->count > 0)
        memmove(queue->storage, queue->heap, queue->count * sizeof(pskv_queued));
    queue->heap = queue->storage = pskv_memory_grow(queue->storage, &queue->capacity,
                                                    2 * queue->count + 1, sizeof(pskv_queued));
}

void pskv_send_queue_push(pskv_send_queue *queue, pskv_queued entry)
{
    if (queue->count == 0 || queue->heap + queue->count == queue->storage + queue->capacity)
        make_room(queue);
    queue->sorted =
        queue->count == 0 ||
        (queue->sorted && !pskv_queued_goes_before(&entry, &queue->heap[queue->count - 1]));
    size_t at = queue->count++;
    for (; at > 0 && pskv_queued_goes_before(&entry, &queue->heap[(at - 1) / 2]); at = (at - 1) / 2)
        queue->heap[at] = queue->heap[(at - 1) / 2];
    queue->heap[at] = entry;
}

void pskv_send_queue_pop(pskv_send_queue *queue)
{
    pskv_queued last = queue->heap[--queue->count];
    if (queue->sorted) {
        queue->heap++;
        return;
    }
    size_t at = 0;
    for (size_t child = 1; child < queue->count; child = 2 * at + 1) {
        if (child + 1 < queue->count &&
            pskv_queued_goes_before(&queue->heap[child + 1], &queue->heap[child]))
            child++;
        if (!pskv_queued_goes_before(&queue->heap[child], &last))
            break;
        queue->heap[at] = queue->heap[child];
        at = child;
    }
    queue->heap[at] = last;
}
