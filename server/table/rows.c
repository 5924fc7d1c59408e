#include "server/table/rows.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "server/table/arrays.h"
#include "server/table/blocks.h"
#include "server/table/initializer.h"

/* The most bytes of values and ids in the smallest and largest blocks, unless one row has more. */
#define SMALLEST_BLOCK_BYTES 384
#define LARGEST_BLOCK_BYTES ((size_t)256 << 10)
/* Aligning an array to a cache line wastes up to a line, which smaller arrays cannot afford. */
#define ALIGN_FROM_BYTES 2048

static void *new_array(pskv_row_store *store, size_t bytes)
{
    void *array =
        pskv_array_new(bytes, bytes >= ALIGN_FROM_BYTES ? PSKV_CACHE_LINE : sizeof(void *));
    store->no_memory |= !array;
    return array;
}

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row)
{
    row_place place = place_of(store, row);
    return values_of(store, place) + place.within * store->row_bytes;
}

uint8_t *pskv_row_store_heat(const pskv_row_store *store, uint32_t row)
{
    row_place place = place_of(store, row);
    return values_of(store, place) + place.block_rows * store->row_bytes + place.within;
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
    size_t record_bytes = sizeof(uint64_t) + store->row_bytes;
    store->block_shift = floor_log2(SMALLEST_BLOCK_BYTES / record_bytes);
    store->most_doublings = floor_log2(LARGEST_BLOCK_BYTES / record_bytes) - store->block_shift;
    return store;
}

static void free_state(pskv_row_block *block)
{
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        pskv_array_free(block->slots[slot], true);
        block->slots[slot] = NULL;
    }
}

static void free_block(pskv_row_block *block)
{
    free_state(block);
    pskv_array_free(block->ids, true);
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
    row_place place = place_of(store, row);
    pskv_row_block *block = &store->blocks[place.block];
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        size_t bytes = store->slot_bytes[slot];
        if (bytes > 0 && !block->slots[slot]) {
            block->slots[slot] = new_array(store, place.block_rows * bytes);
            if (!block->slots[slot])
                return false;
            start_state(store, block->slots[slot], place.block_rows * bytes);
        }
        slots[slot] = state_of(store, place, slot);
    }
    return true;
}

uint32_t pskv_row_store_find(const pskv_row_store *store, uint64_t id)
{
    pskv_index_cursor cursor = pskv_index_search(&store->index, tag_of(id));
    uint32_t row;
    do
        row = pskv_index_next(&cursor);
    while (row != PSKV_NO_ROW && *id_of(store, row) != id);
    return row;
}

/* The clock algorithm with counts. */
uint32_t pskv_row_store_next_cold(pskv_row_store *store)
{
    for (;; store->hand++) {
        store->hand = store->hand < store->count ? store->hand : 0;
        uint8_t *heat = pskv_row_store_heat(store, store->hand);
        note_change(store, store->hand);
        if (*heat == 0)
            return store->hand;
        --*heat;
    }
}

/* Takes the next cold row out of the index, and returns it. */
static uint32_t evict(pskv_row_store *store)
{
    uint32_t row = pskv_row_store_next_cold(store);
    store->hand++;
    store->evictions++;
    pskv_index_remove(&store->index, tag_of(*id_of(store, row)), row);
    return row;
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
    pskv_index_remove(&store->index, tag_of(id), from);
    pskv_index_add(&store->index, tag_of(id), to);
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
        row_place place = place_of(store, last);
        if (place.within == 0)
            free_block(&store->blocks[place.block]);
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
    /* A block's state is made when first needed, which depends on the number of servers. Results
     * must not, so the accumulators' starting value stays that of the rule's first update. */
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

/* Makes sure that the row after the last has a block. False when memory is refused. */
static bool make_next_block(pskv_row_store *store)
{
    row_place place = place_of(store, store->count);
    if (place.within > 0)
        return true;
    store->blocks = pskv_memory_grow(store->blocks, &store->blocks_capacity, place.block + 1,
                                     sizeof *store->blocks);
    store->blocks[place.block].ids =
        new_array(store, place.block_rows * (sizeof(uint64_t) + store->row_bytes + 1));
    return store->blocks[place.block].ids != NULL;
}

/* Returns a row for a new id, evicted or added, or else PSKV_NO_ROW. */
static uint32_t make_room(pskv_row_store *store)
{
    if (is_at_limit(store))
        return evict(store);
    if (store->allowance == 0 || store->count == PSKV_NO_ROW - 1) {
        store->full = true;
        return PSKV_NO_ROW;
    }
    if (!make_next_block(store))
        return PSKV_NO_ROW;
    store->allowance--;
    return store->count++;
}

static uint32_t create_row(pskv_row_store *store, uint64_t id)
{
    uint32_t row = store->no_memory ? PSKV_NO_ROW : make_room(store);
    if (row == PSKV_NO_ROW)
        return row;
    if (!pskv_index_add(&store->index, tag_of(id), row)) {
        store->no_memory = true;
        return PSKV_NO_ROW;
    }
    *id_of(store, row) = id;
    store->may_share_tags |= id > UINT32_MAX;
    *pskv_row_store_heat(store, row) = 0;
    pskv_fill_row(store->spec, store->salt, id, pskv_row_store_value(store, row));
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        uint8_t *state = state_of(store, place_of(store, row), slot);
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
    note_use(store, row);
    return row;
}

bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id)
{
    if (row > store->count || row == PSKV_NO_ROW ||
        (row == store->count && !make_next_block(store)))
        return false;
    uint64_t *own = id_of(store, row);
    if (row < store->count)
        pskv_index_remove(&store->index, tag_of(*own), row);
    /* Until a copy is whole, it can have an id in its old row and in its new one. */
    store->may_share_tags |= id > UINT32_MAX || pskv_row_store_find(store, id) != PSKV_NO_ROW;
    store->count += row == store->count;
    *own = id;
    return pskv_index_add(&store->index, tag_of(id), row);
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
    size_t bytes = pskv_row_store_array_bytes(store, array);
    row_place place = place_of(store, (uint32_t)(offset / bytes));
    const pskv_row_block *block = &store->blocks[place.block];
    const uint8_t *from = array == PSKV_ARRAY_IDS     ? (const uint8_t *)block->ids
                          : array == PSKV_ARRAY_VALUE ? values_of(store, place)
                                                      : block->slots[array - PSKV_ARRAY_SLOT];
    size_t within = place.within * bytes + offset % bytes;
    size_t count = PSKV_MIN(size, place.block_rows * bytes - within);
    if (from) {
        memcpy(to, from + within, count);
        return count;
    }
    /* No update has needed this block's state yet, so every element has its starting value. */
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

/* A server that had no room for a rule's state saved the state's starting values. That checkpoint
 * must fit the same server, so the state is made and charged only once a row has other values. */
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
