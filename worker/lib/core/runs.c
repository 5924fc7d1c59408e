/* The order in which a link sends what is queued on it. */
#include "common/memory.h"
#include "worker/lib/core/state.h"

static bool goes_before(const pskv_run *a, const pskv_run *b)
{
    return a->priority != b->priority ? a->priority > b->priority : a->order < b->order;
}

void pskv_runs_push(pskv_runs *runs, pskv_run run)
{
    if (runs->count == runs->capacity)
        runs->heap = pskv_memory_grow(runs->heap, &runs->capacity, runs->count + 1, sizeof run);
    size_t at = runs->count++;
    for (; at > 0 && goes_before(&run, &runs->heap[(at - 1) / 2]); at = (at - 1) / 2)
        runs->heap[at] = runs->heap[(at - 1) / 2];
    runs->heap[at] = run;
}

void pskv_runs_pop(pskv_runs *runs)
{
    pskv_run last = runs->heap[--runs->count];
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
