/* Large buffers in a region, which are used again: a fresh one costs a page fault for each page, in
 * this process and in each that it is lent to. Any thread may make these calls. */
#pragma once

#include "common/net/shm/region.h"

typedef struct pskv_pool pskv_pool;

/* Borrows the region until the pool is closed. */
pskv_pool *pskv_pool_new(pskv_region *region);
/* Buffers stay valid, and the last to be released frees the pool. Accepts NULL. */
void pskv_pool_close(pskv_pool *pool);
/* Like pskv_buffer_new, which is what it is for a NULL pool or a small size. */
pskv_buffer *pskv_pool_take(pskv_pool *pool, size_t size);
