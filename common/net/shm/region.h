/* Memory that a dialler can lend to listeners on its host: allocations in one sparse memfd, which
 * it passes to each in the handshake. Any thread may make these calls. */
#pragma once

#include "common/base/buffer.h"

typedef struct pskv_region pskv_region;

/* Unless it is `shared`, or if the system refuses a file, its allocations are ordinary memory. */
pskv_region *pskv_region_new(bool shared);
/* Allocations stay valid, and the last to be freed frees the region. Accepts NULL. */
void pskv_region_close(pskv_region *region);
/* The descriptor, which stays the region's; -1 if there is none. */
int pskv_region_file(const pskv_region *region);

/* Aligned to a page. NULL when memory is refused. */
void *pskv_region_alloc(pskv_region *region, size_t size);
/* In a forked child it frees only the child's mapping. */
void pskv_region_free(void *memory);

/* Whether the bytes lie in one allocation that can be lent, which then counts as lent. */
bool pskv_region_lend(pskv_region *region, const void *bytes, size_t size, uint64_t *offset);
/* A buffer that is the bytes at `address`, for as long as those are allocated. NULL unless they lie
 * in one allocation that has been lent. */
pskv_buffer *pskv_region_view(pskv_region *region, uint64_t address, size_t size);
/* No peer will use again anything that has been lent so far. */
void pskv_region_settle(pskv_region *region);
/* Takes back what is lent without any peer's help: the allocations keep their addresses and
 * contents, but are no longer the memory that peers see. Nothing is lent afterwards. */
void pskv_region_recall(pskv_region *region);
