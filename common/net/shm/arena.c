#include "common/net/shm/arena.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "common/net/shm/memfd.h"

typedef struct direction {
    _Atomic uint32_t *claimed; /* for each block: the users of the run that starts there */
    uint8_t *data;
} direction;

typedef struct run {
    uint32_t first, blocks;
} run;

struct pskv_arena {
    atomic_uint references;
    uint8_t *mapping;
    uint32_t blocks;
    direction out, in;
    /* The sender's own account of its runs, in order, which the peer cannot disturb. */
    run *runs;
    size_t num_runs, run_capacity;
};

typedef struct received {
    pskv_buffer buffer;
    pskv_arena *arena;
    uint32_t block;
    _Atomic uint32_t *claim;
} received;

static size_t blocks_for(size_t bytes)
{
    return (bytes + PSKV_BLOCK_BYTES - 1) / PSKV_BLOCK_BYTES;
}

static size_t flag_bytes(uint32_t blocks)
{
    return blocks_for(blocks * sizeof(uint32_t)) * PSKV_BLOCK_BYTES;
}

static size_t file_bytes(uint32_t blocks)
{
    return 2 * (flag_bytes(blocks) + blocks * PSKV_BLOCK_BYTES);
}

int pskv_arena_create_file(uint32_t blocks)
{
    return pskv_memfd_create("pskv", file_bytes(blocks), false);
}

static direction direction_at(uint8_t *start, uint32_t blocks)
{
    return (direction){(_Atomic uint32_t *)start, start + flag_bytes(blocks)};
}

pskv_arena *pskv_arena_map(int file, uint32_t blocks, bool dialler)
{
    size_t size = file_bytes(blocks);
    struct stat status;
    if (blocks == 0 || blocks > PSKV_MAX_BLOCKS || !pskv_memfd_cannot_shrink(file) ||
        fstat(file, &status) != 0 || (size_t)status.st_size != size)
        return NULL;
    uint8_t *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    madvise(mapping, size, MADV_DONTFORK);
    pskv_arena *arena = pskv_memory_new(1, sizeof *arena);
    atomic_init(&arena->references, 1);
    arena->mapping = mapping;
    arena->blocks = blocks;
    arena->out = direction_at(mapping + (dialler ? 0 : size / 2), blocks);
    arena->in = direction_at(mapping + (dialler ? size / 2 : 0), blocks);
    return arena;
}

void pskv_arena_close(pskv_arena *arena)
{
    if (!arena || atomic_fetch_sub_explicit(&arena->references, 1, memory_order_acq_rel) != 1)
        return;
    munmap(arena->mapping, file_bytes(arena->blocks));
    free(arena->runs);
    free(arena);
}

static void forget_freed_runs(pskv_arena *arena)
{
    size_t kept = 0;
    for (size_t i = 0; i < arena->num_runs; i++)
        if (atomic_load_explicit(&arena->out.claimed[arena->runs[i].first], memory_order_acquire))
            arena->runs[kept++] = arena->runs[i];
    arena->num_runs = kept;
}

uint8_t *pskv_arena_claim(pskv_arena *arena, size_t size, uint32_t *block)
{
    forget_freed_runs(arena);
    size_t blocks = blocks_for(size), place = 0;
    uint32_t first = 0;
    for (; place < arena->num_runs && arena->runs[place].first - first < blocks; place++)
        first = arena->runs[place].first + arena->runs[place].blocks;
    if (blocks == 0 || blocks > arena->blocks - first)
        return NULL;
    arena->runs = pskv_memory_grow(arena->runs, &arena->run_capacity, arena->num_runs + 1,
                                   sizeof *arena->runs);
    memmove(&arena->runs[place + 1], &arena->runs[place],
            (arena->num_runs++ - place) * sizeof *arena->runs);
    arena->runs[place] = (run){first, (uint32_t)blocks};
    /* The message that names the run orders this, and the run's bytes, before the peer's reads. */
    atomic_store_explicit(&arena->out.claimed[first], 1, memory_order_relaxed);
    *block = first;
    return arena->out.data + first * PSKV_BLOCK_BYTES;
}

static void release_received(pskv_buffer *buffer)
{
    received *own = (received *)buffer;
    atomic_fetch_sub_explicit(own->claim, 1, memory_order_release);
    pskv_arena_close(own->arena);
    free(own);
}

pskv_buffer *pskv_arena_receive(pskv_arena *arena, uint32_t block, uint64_t offset, size_t size,
                                bool is_reply)
{
    const direction *half = is_reply ? &arena->out : &arena->in;
    size_t most = block < arena->blocks ? (arena->blocks - block) * PSKV_BLOCK_BYTES : 0;
    if (size == 0 || offset > most || size > most - offset ||
        !atomic_load_explicit(&half->claimed[block], memory_order_acquire))
        return NULL;
    atomic_fetch_add_explicit(&arena->references, 1, memory_order_relaxed);
    received *own = pskv_memory_new(1, sizeof *own);
    own->arena = arena;
    own->block = block;
    own->claim = &half->claimed[block];
    uint8_t *data = half->data + block * PSKV_BLOCK_BYTES + offset;
    own->buffer = (pskv_buffer){.references = 1,
                                .transient = true,
                                .data = data,
                                .reply = is_reply ? NULL : data,
                                .size = size,
                                .release = release_received};
    return &own->buffer;
}

bool pskv_arena_reply(pskv_arena *arena, pskv_slice bytes, uint32_t *block, uint64_t *offset)
{
    const received *own = (const received *)bytes.owner;
    if (!own || own->buffer.release != release_received || own->arena != arena ||
        !own->buffer.reply)
        return false;
    atomic_fetch_add_explicit(own->claim, 1, memory_order_release);
    *block = own->block;
    *offset = (uint64_t)(bytes.data - own->buffer.reply);
    return true;
}
