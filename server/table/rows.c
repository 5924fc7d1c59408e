#include "server/table/rows.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "server/table/initializer.h"

#define BLOCK_BYTES ((size_t)256 << 10)
#define CACHE_LINE 64
/* A row that is used once outlasts one pass of eviction, and a hot one this many. */
#define MAX_HEAT 15

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define HUGE_FROM_BLOCKS 16
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* from Linux 6.1; earlier ones refuse it, which does no harm */
#endif

/* Rows are used at random, and in small pages each use would miss the TLB. Blocks follow one
 * another in the heap, so one that crosses the end of a huge page has filled it, and none is
 * wasted. */
static void *new_array(const pskv_row_store *store, size_t bytes)
{
    uint8_t *array = aligned_alloc(CACHE_LINE, (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
    size_t before = (uintptr_t)array % HUGE_PAGE_BYTES;
    if (array && before + bytes >= HUGE_PAGE_BYTES &&
        store->count >> store->block_shift >= HUGE_FROM_BLOCKS)
        madvise(array - before, HUGE_PAGE_BYTES, MADV_COLLAPSE);
    return array;
}

static size_t block_rows(const pskv_row_store *store)
{
    return (size_t)1 << store->block_shift;
}

static pskv_row_block *block_of(const pskv_row_store *store, uint32_t row)
{
    return &store->blocks[row >> store->block_shift];
}

static size_t place_of(const pskv_row_store *store, uint32_t row)
{
    return row & (block_rows(store) - 1);
}

static uint64_t *id_of(const pskv_row_store *store, uint32_t row)
{
    return &block_of(store, row)->ids[place_of(store, row)];
}

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row)
{
    return block_of(store, row)->values + place_of(store, row) * store->row_bytes;
}

uint8_t *pskv_row_store_heat(const pskv_row_store *store, uint32_t row)
{
    return &block_of(store, row)->heat[place_of(store, row)];
}

/* NULL while the row's block has no state in this slot. */
static uint8_t *state_of(const pskv_row_store *store, uint32_t row, size_t slot)
{
    uint8_t *states = block_of(store, row)->slots[slot];
    return states ? states + place_of(store, row) * store->slot_bytes[slot] : NULL;
}

static void note_change(pskv_row_store *store, uint32_t row)
{
    if (row / 64 < store->copied_capacity)
        store->copied[row / 64] &= ~(UINT64_C(1) << row % 64);
}

void pskv_row_store_forget_copy(pskv_row_store *store)
{
    free(store->copied);
    store->copied = NULL;
    store->copied_capacity = 0;
}

static size_t slot_bytes_under(const pskv_row_store *store, const pskv_optimizer *optimizer,
                               size_t slot)
{
    size_t needed = pskv_key_row_slot_bytes(store->spec, optimizer, slot);
    bool kept = optimizer->rule == store->optimizer.rule;
    return PSKV_MAX(needed, kept ? store->slot_bytes[slot] : 0);
}

size_t pskv_row_store_cost(const pskv_row_store *store, const pskv_optimizer *optimizer)
{
    size_t bytes = store->row_bytes + PSKV_ROW_OVERHEAD_BYTES;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        bytes += slot_bytes_under(store, optimizer ? optimizer : &store->optimizer, slot);
    return bytes;
}

/* 0 if there is no limit. */
static uint32_t most_rows_at(const pskv_key_spec *spec, size_t cost)
{
    uint64_t fit = spec->max_bytes / spec->num_chunks / cost;
    return spec->max_bytes ? (uint32_t)PSKV_MAX(1, PSKV_MIN(fit, PSKV_NO_ROW - 1)) : 0;
}

static void set_most_rows(pskv_row_store *store)
{
    store->most_rows = most_rows_at(store->spec, pskv_row_store_cost(store, NULL));
}

uint64_t pskv_row_store_bytes(const pskv_row_store *store, const pskv_optimizer *optimizer)
{
    uint64_t cost = pskv_row_store_cost(store, optimizer);
    if (!optimizer)
        return store->count * (cost - store->unfunded_bytes);
    uint32_t most = most_rows_at(store->spec, cost);
    return (most ? PSKV_MIN(most, store->count) : store->count) * cost;
}

pskv_row_store *pskv_row_store_new(const pskv_key_spec *spec)
{
    pskv_row_store *store = pskv_memory_new(1, sizeof *store);
    store->spec = spec;
    store->salt = pskv_fill_salt(spec);
    store->row_bytes = pskv_key_row_bytes(spec);
    store->optimizer = spec->optimizer;
    set_most_rows(store);
    /* A small table takes small blocks. */
    uint64_t expected = store->most_rows ? store->most_rows : spec->rows ? spec->rows : UINT64_MAX;
    while (2 * block_rows(store) * (store->row_bytes + sizeof(uint64_t)) <= BLOCK_BYTES &&
           16 * block_rows(store) < expected)
        store->block_shift++;
    return store;
}

static void free_state(pskv_row_block *block)
{
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        free(block->slots[slot]);
        block->slots[slot] = NULL;
    }
}

static void free_block(pskv_row_block *block)
{
    free_state(block);
    free(block->ids);
    block->ids = NULL;
}

void pskv_row_store_free(pskv_row_store *store)
{
    if (!store)
        return;
    for (size_t i = 0; i < store->blocks_capacity; i++)
        free_block(&store->blocks[i]);
    free(store->blocks);
    free(store->copied);
    pskv_index_clear(&store->index);
    free(store);
}

static void start_state(const pskv_row_store *store, void *state, size_t bytes)
{
    pskv_dtype dtype = store->spec->dtype;
    pskv_step_start_slot(&store->optimizer, dtype, state, bytes / pskv_dtype_size(dtype));
}

bool pskv_row_store_state(pskv_row_store *store, uint32_t row, void *slots[PSKV_STEP_SLOTS])
{
    pskv_row_block *block = block_of(store, row);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        size_t bytes = store->slot_bytes[slot];
        if (bytes > 0 && !block->slots[slot]) {
            block->slots[slot] = new_array(store, block_rows(store) * bytes);
            store->no_memory |= !block->slots[slot];
            if (!block->slots[slot])
                return false;
            start_state(store, block->slots[slot], block_rows(store) * bytes);
        }
        slots[slot] = bytes > 0 ? state_of(store, row, slot) : NULL;
    }
    return true;
}

uint32_t pskv_row_store_find(const pskv_row_store *store, uint64_t id)
{
    pskv_index_cursor cursor = pskv_index_search(&store->index, pskv_mix(id));
    uint32_t row;
    do
        row = pskv_index_next(&cursor);
    while (row != PSKV_NO_ROW && *id_of(store, row) != id);
    return row;
}

/* The clock algorithm with counts: takes the next cold row out of the index, and returns it. */
static uint32_t evict(pskv_row_store *store)
{
    for (;;) {
        uint32_t row = store->hand < store->count ? store->hand : 0;
        store->hand = row + 1;
        uint8_t *heat = pskv_row_store_heat(store, row);
        note_change(store, row);
        if (*heat == 0) {
            pskv_index_remove(&store->index, pskv_mix(*id_of(store, row)), row);
            store->evictions++;
            return row;
        }
        --*heat;
    }
}

static void move_row(pskv_row_store *store, uint32_t from, uint32_t to)
{
    void *source[PSKV_STEP_SLOTS], *target[PSKV_STEP_SLOTS];
    if (pskv_row_store_state(store, from, source) && pskv_row_store_state(store, to, target))
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
            if (store->slot_bytes[slot] > 0)
                memcpy(target[slot], source[slot], store->slot_bytes[slot]);
    memcpy(pskv_row_store_value(store, to), pskv_row_store_value(store, from), store->row_bytes);
    *pskv_row_store_heat(store, to) = *pskv_row_store_heat(store, from);
    uint64_t id = *id_of(store, from);
    *id_of(store, to) = id;
    pskv_index_remove(&store->index, pskv_mix(id), from);
    pskv_index_add(&store->index, pskv_mix(id), to);
}

static void shrink(pskv_row_store *store)
{
    if (!store->most_rows || store->count <= store->most_rows)
        return;
    pskv_row_store_forget_copy(store);
    while (store->count > store->most_rows) {
        uint32_t hole = evict(store), last = --store->count;
        if (hole != last)
            move_row(store, last, hole);
        if (place_of(store, last) == 0)
            free_block(block_of(store, last));
    }
    pskv_index_trim(&store->index);
}

bool pskv_row_store_begin_update(pskv_row_store *store, const pskv_optimizer *optimizer)
{
    size_t funded_bytes = pskv_row_store_cost(store, NULL) - store->unfunded_bytes;
    if (optimizer->rule != store->optimizer.rule) {
        for (size_t i = 0; i < store->blocks_capacity; i++)
            free_state(&store->blocks[i]);
        store->steps = 0;
    }
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        size_t bytes = slot_bytes_under(store, optimizer, slot);
        if (store->steps == 0 || bytes != store->slot_bytes[slot])
            pskv_row_store_forget_copy(store);
        store->slot_bytes[slot] = bytes;
    }
    /* When a row's state is made depends on its block, and so on the number of servers. */
    double start = (store->steps ? &store->optimizer : optimizer)->initial_accumulator_value;
    store->optimizer = *optimizer;
    store->optimizer.initial_accumulator_value = start;
    store->steps++;
    store->unfunded_bytes = store->cramped ? pskv_row_store_cost(store, NULL) - funded_bytes : 0;
    store->full |= store->cramped;
    if (store->cramped)
        return false;
    set_most_rows(store);
    shrink(store);
    return true;
}

static bool add_block(pskv_row_store *store, size_t number)
{
    store->blocks =
        pskv_memory_grow(store->blocks, &store->blocks_capacity, number + 1, sizeof *store->blocks);
    pskv_row_block *block = &store->blocks[number];
    size_t rows = block_rows(store);
    if (!block->ids)
        block->ids =
            new_array(store, rows * (sizeof(uint64_t) + store->row_bytes + 1) + CACHE_LINE);
    if (!block->ids)
        return false;
    uint8_t *after_ids = (uint8_t *)(block->ids + rows);
    block->values = after_ids + (-(uintptr_t)after_ids & (CACHE_LINE - 1));
    block->heat = block->values + rows * store->row_bytes;
    return true;
}

/* A row that is free to take a new id. */
static uint32_t make_room(pskv_row_store *store)
{
    if (store->most_rows && store->count >= store->most_rows)
        return evict(store);
    if (store->allowance == 0 || store->count == PSKV_NO_ROW - 1) {
        store->full = true;
        return PSKV_NO_ROW;
    }
    if (place_of(store, store->count) == 0 &&
        !add_block(store, store->count >> store->block_shift)) {
        store->no_memory = true;
        return PSKV_NO_ROW;
    }
    store->allowance--;
    return store->count++;
}

static uint32_t create_row(pskv_row_store *store, uint64_t id)
{
    uint32_t row = store->no_memory ? PSKV_NO_ROW : make_room(store);
    if (row == PSKV_NO_ROW)
        return row;
    if (!pskv_index_add(&store->index, pskv_mix(id), row)) {
        store->no_memory = true;
        return PSKV_NO_ROW;
    }
    *id_of(store, row) = id;
    *pskv_row_store_heat(store, row) = 0;
    pskv_fill_row(store->spec, store->salt, id, pskv_row_store_value(store, row));
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        uint8_t *state = state_of(store, row, slot);
        if (state)
            start_state(store, state, store->slot_bytes[slot]);
    }
    return row;
}

uint32_t pskv_row_store_use(pskv_row_store *store, uint64_t id)
{
    uint32_t row = pskv_row_store_find(store, id);
    if (row == PSKV_NO_ROW)
        return create_row(store, id);
    note_change(store, row);
    if (store->most_rows) {
        uint8_t *heat = pskv_row_store_heat(store, row);
        *heat += *heat < MAX_HEAT;
    }
    return row;
}

bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id)
{
    if (row > store->count || row == PSKV_NO_ROW ||
        (row == store->count && !add_block(store, row >> store->block_shift)))
        return false;
    uint64_t *own = id_of(store, row);
    if (row < store->count)
        pskv_index_remove(&store->index, pskv_mix(*own), row);
    store->count += row == store->count;
    *own = id;
    return pskv_index_add(&store->index, pskv_mix(id), row);
}

void pskv_row_store_prefetch_index(const pskv_row_store *store, uint64_t id)
{
    pskv_index_prefetch(&store->index, pskv_mix(id));
}

static void prefetch_bytes(const uint8_t *start, size_t bytes)
{
    pskv_memory_prefetch(start, PSKV_MIN(bytes, 8 * CACHE_LINE));
}

void pskv_row_store_prefetch_row(const pskv_row_store *store, uint64_t id, bool with_state)
{
    pskv_index_cursor cursor = pskv_index_search(&store->index, pskv_mix(id));
    uint32_t row = pskv_index_next(&cursor);
    if (row == PSKV_NO_ROW)
        return;
    pskv_memory_prefetch(id_of(store, row), sizeof id);
    prefetch_bytes(pskv_row_store_value(store, row), store->row_bytes);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS && with_state; slot++) {
        const uint8_t *state = state_of(store, row, slot);
        if (state)
            prefetch_bytes(state, store->slot_bytes[slot]);
    }
}

size_t pskv_row_store_array_bytes(const pskv_row_store *store, pskv_array array)
{
    _Static_assert(PSKV_ARRAY_IDS - PSKV_ARRAY_SLOT == PSKV_STEP_SLOTS, "each slot has an array");
    if (array == PSKV_ARRAY_IDS)
        return sizeof(uint64_t);
    if (array < PSKV_ARRAY_SLOT)
        return array == PSKV_ARRAY_VALUE ? store->row_bytes : 0;
    return store->slot_bytes[array - PSKV_ARRAY_SLOT];
}

size_t pskv_row_store_export(const pskv_row_store *store, pskv_array array, uint64_t offset,
                             size_t size, uint8_t *to)
{
    size_t block_bytes = block_rows(store) * pskv_row_store_array_bytes(store, array);
    const pskv_row_block *block = &store->blocks[offset / block_bytes];
    const uint8_t *from = array == PSKV_ARRAY_IDS     ? (const uint8_t *)block->ids
                          : array == PSKV_ARRAY_VALUE ? block->values
                                                      : block->slots[array - PSKV_ARRAY_SLOT];
    size_t within = offset % block_bytes, count = PSKV_MIN(size, block_bytes - within);
    if (from) {
        memcpy(to, from + within, count);
        return count;
    }
    /* No update has needed this block's state, which is therefore as it would start. */
    double first;
    size_t element_bytes = pskv_dtype_size(store->spec->dtype);
    start_state(store, &first, element_bytes);
    for (size_t i = 0; i < count; i++)
        to[i] = ((const uint8_t *)&first)[(within + i) % element_bytes];
    return count;
}

void pskv_row_store_resume(pskv_row_store *store, const pskv_optimizer *optimizer, uint64_t steps,
                           const size_t slot_bytes[PSKV_STEP_SLOTS])
{
    store->optimizer = *optimizer;
    store->steps = steps;
    memcpy(store->slot_bytes, slot_bytes, sizeof store->slot_bytes);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        store->unfunded_bytes += slot_bytes[slot];
    set_most_rows(store);
}

size_t pskv_row_store_saved_bytes(const pskv_row_store *store)
{
    size_t bytes = 0;
    for (pskv_array array = 0; array < PSKV_NUM_ARRAYS; array++)
        bytes += pskv_row_store_array_bytes(store, array);
    return bytes;
}

static bool is_starting_state(const pskv_row_store *store, const uint8_t *state, size_t bytes)
{
    double first;
    size_t element_bytes = pskv_dtype_size(store->spec->dtype);
    start_state(store, &first, element_bytes);
    for (size_t offset = 0; offset < bytes; offset += element_bytes)
        if (memcmp(state + offset, &first, element_bytes) != 0)
            return false;
    return true;
}

/* A server that had no room for the state saved it as it would start, and has no room for it now.
 * So the state takes room only once some row has any other. */
void pskv_row_store_put(pskv_row_store *store, const uint8_t *saved)
{
    uint64_t id;
    memcpy(&id, saved, sizeof id);
    uint32_t row = pskv_row_store_use(store, id);
    if (row == PSKV_NO_ROW)
        return;
    const uint8_t *value = saved + sizeof id;
    if (!is_starting_state(store, value + store->row_bytes, store->unfunded_bytes))
        store->unfunded_bytes = 0;
    if (store->unfunded_bytes > 0)
        memcpy(pskv_row_store_value(store, row), value, store->row_bytes);
    else
        pskv_row_store_write(store, row, saved);
}

void pskv_row_store_write(pskv_row_store *store, uint32_t row, const uint8_t *saved)
{
    void *slots[PSKV_STEP_SLOTS];
    if (!pskv_row_store_state(store, row, slots))
        return;
    memcpy(pskv_row_store_value(store, row), saved + sizeof(uint64_t), store->row_bytes);
    saved += sizeof(uint64_t) + store->row_bytes;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; saved += store->slot_bytes[slot++])
        if (slots[slot])
            memcpy(slots[slot], saved, store->slot_bytes[slot]);
}
