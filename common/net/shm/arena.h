/* The memory that two peers on one host share: an arena of blocks for each direction. The sender
 * claims a run of blocks, and the receiver hands it back by clearing a flag in the mapping. */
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
/* A run that the peer has filled, as a transient buffer whose release, on any thread, frees it.
 * A `returned` one is this side's own. NULL if it is not inside the arena, or is not claimed. */
pskv_buffer *pskv_arena_receive(pskv_arena *arena, uint32_t block, size_t size, bool returned);
/* If `bytes` start a run that came from the peer, and are its last reference, leaves the freeing
 * of the run to the peer, who must be told its `block`. The caller may then only drop `bytes`. */
bool pskv_arena_return(pskv_arena *arena, pskv_slice bytes, uint32_t *block);
