/* The order in which a link sends what is queued on it. */
#include <string.h>

#include "common/base/memory.h"
#include "worker/lib/core/state.h"

static bool goes_before(const pskv_run *a, const pskv_run *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->order < b->order;
}

static void make_room(pskv_runs *runs)
{
    if (runs->count > 0)
        memmove(runs->room, runs->heap, runs->count * sizeof(pskv_run));
    runs->heap = runs->room =
        pskv_memory_grow(runs->room, &runs->capacity, 2 * runs->count + 1, sizeof(pskv_run));
}

void pskv_runs_push(pskv_runs *runs, pskv_run run)
{
    if (runs->count == 0 || runs->heap + runs->count == runs->room + runs->capacity)
        make_room(runs);
    runs->sorted =
        runs->count == 0 || (runs->sorted && !goes_before(&run, &runs->heap[runs->count - 1]));
    size_t at = runs->count++;
    for (; at > 0 && goes_before(&run, &runs->heap[(at - 1) / 2]); at = (at - 1) / 2)
        runs->heap[at] = runs->heap[(at - 1) / 2];
    runs->heap[at] = run;
}

void pskv_runs_pop(pskv_runs *runs)
{
    pskv_run last = runs->heap[--runs->count];
    if (runs->sorted) {
        runs->heap++;
        return;
    }
    size_t at = 0;
    for (size_t child = 1; child < runs->count; child = 2 * at + 1) {
        if (child + 1 < runs->count && goes_before(&runs->heap[child + 1], &runs->heap[child]))
            child++;
        if (!goes_before(&runs->heap[child], &last))
            break;
        runs->heap[at] = runs->heap[child];
        at = child;
    }
    runs->heap[at] = last;
}
