#include "server/partition/spare_rounds.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* A stack has up to this many requests in all, or else a few rounds. */
#define MAX_REQUESTS 4096
#define FEW_ROUNDS 16
#define LOOK_AHEAD 6

struct pskv_spare_rounds {
    size_t count, capacity;
    void *rounds[];
};

void *pskv_spare_rounds_take(pskv_spare_rounds *spares, size_t prefetch_bytes)
{
    if (!spares || spares->count == 0)
        return NULL;
    if (--spares->count >= LOOK_AHEAD)
        pskv_memory_prefetch(spares->rounds[spares->count - LOOK_AHEAD], prefetch_bytes);
    return spares->rounds[spares->count];
}

void pskv_spare_rounds_add(pskv_spare_rounds **spares, void *round, uint32_t num_workers)
{
    if (!*spares) {
        size_t capacity = PSKV_MAX(FEW_ROUNDS, MAX_REQUESTS / num_workers);
        *spares = pskv_memory_new(1, sizeof **spares + capacity * sizeof round);
        (*spares)->capacity = capacity;
    }
    if ((*spares)->count < (*spares)->capacity)
        (*spares)->rounds[(*spares)->count++] = round;
    else
        free(round);
}

void pskv_spare_rounds_pass_on(pskv_spare_rounds **own, pskv_spare_rounds *_Atomic *shared)
{
    pskv_spare_rounds *kept = *own = atomic_exchange(shared, *own);
    while (kept && kept->count > FEW_ROUNDS)
        free(kept->rounds[--kept->count]);
}

void pskv_spare_rounds_free(pskv_spare_rounds *spares)
{
    while (spares && spares->count > 0)
        free(spares->rounds[--spares->count]);
    free(spares);
}
