/* The memory that two peers on one host share: an arena of blocks for each direction. The sender
 * claims a run of blocks, which is free again when its count of users, in the mapping, is 0. */
#pragma once

#include "common/base/buffer.h"

#define PSKV_BLOCK_BYTES ((size_t)4096)
#define PSKV_MAX_BLOCKS ((uint32_t)1 << 20)

typedef struct pskv_arena pskv_arena;

/* A sealed memfd with `blocks` in each direction, for the caller to close; -1 on failure. */
int pskv_arena_create_file(uint32_t blocks);
/* `file` stays the caller's. NULL unless it has the right size, cannot shrink, and can be mapped.
 */
pskv_arena *pskv_arena_map(int file, uint32_t blocks, bool dialler);
/* The mapping lasts until every received buffer is released too. Accepts NULL. */
void pskv_arena_close(pskv_arena *arena);

/* The lowest free run that holds `size` bytes, now the receiver's to free; NULL if none is. */
uint8_t *pskv_arena_claim(pskv_arena *arena, size_t size, uint32_t *block);
/* Bytes from `offset` into a run, as a transient buffer whose release, on any thread, gives up one
 * use of the run. The run is the peer's, and then its own reply buffer; or for a reply this side's
 * own. NULL if the bytes are not inside the arena, or the run is not in use. */
pskv_buffer *pskv_arena_receive(pskv_arena *arena, uint32_t block, uint64_t offset, size_t size,
                                bool is_reply);
/* If `bytes` lie in a run that came from the peer, counts one more use of it, for the peer to give
 * up once it has been told the `block` and the `offset`. */
bool pskv_arena_reply(pskv_arena *arena, pskv_slice bytes, uint32_t *block, uint64_t *offset);
