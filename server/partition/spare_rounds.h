/* Closed rounds, kept for the next to open. A server's partitions pass them among each other, since
 * those of a partition that has waited for its turn have left the processor's cache. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

/* A stack of rounds. NULL is an empty one. */
typedef struct pskv_spare_rounds pskv_spare_rounds;

/* NULL if there is none. Starts to fetch the first `prefetch_bytes` of one that is to follow. */
void *pskv_spare_rounds_take(pskv_spare_rounds *spares, size_t prefetch_bytes);
/* Takes over a round of `num_workers` requests, and frees it if there are enough. */
void pskv_spare_rounds_add(pskv_spare_rounds **spares, void *round, uint32_t num_workers);
/* Before a turn, this gets the rounds that were used last. */
static inline void pskv_spare_rounds_borrow(pskv_spare_rounds **own,
                                            pskv_spare_rounds *_Atomic *shared)
{
    *own = atomic_exchange(shared, *own);
}
/* After it, this leaves them for the next. The partition keeps only a few, as no budget counts
 * them. */
void pskv_spare_rounds_pass_on(pskv_spare_rounds **own, pskv_spare_rounds *_Atomic *shared);
void pskv_spare_rounds_free(pskv_spare_rounds *spares);
