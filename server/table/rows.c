#include "server/table/rows.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/model/optimizer.h"
#include "server/table/arrays.h"
#include "server/table/blocks.h"
#include "server/table/candidate_copy.h"
#include "server/table/initializer.h"
#include "server/table/record.h"

/* The most bytes of values and ids in the smallest and largest blocks, unless one row has more. */
#define SMALLEST_BLOCK_BYTES 384
#define LARGEST_BLOCK_BYTES ((size_t)256 << 10)
/* Aligning an array to a cache line wastes up to a line, which smaller arrays cannot afford. */
#define ALIGN_FROM_BYTES 2048
/* Rows leave this share of max_bytes to candidates, or a full table could admit no id again. */
#define CANDIDATES_SHARE 16

static void *new_array(pskv_row_store *store, size_t bytes)
{
    void *array =
        pskv_array_new(bytes, bytes >= ALIGN_FROM_BYTES ? PSKV_CACHE_LINE : sizeof(void *));
    store->no_memory |= !array;
    return array;
}

uint8_t *pskv_row_store_value(const pskv_row_store *store, uint32_t row)
{
    return value_at(store, place_of(store, row));
}

void pskv_row_store_forget_copy(pskv_row_store *store)
{
    pskv_bits_clear(&store->copied);
    pskv_candidates_forget_copy(&store->candidates, 0);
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
    size_t bytes = pskv_key_stateless_row_cost(store->spec);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        bytes += slot_bytes_under(store, optimizer ? optimizer : &store->optimizer, slot);
    return bytes;
}

/* 0 if there is no limit. */
static uint32_t most_rows_at(const pskv_key_spec *spec, size_t cost)
{
    uint64_t bytes = spec->max_bytes / spec->num_chunks;
    uint64_t fit = (spec->min_count > 1 ? bytes - bytes / CANDIDATES_SHARE : bytes) / cost;
    return spec->max_bytes ? (uint32_t)PSKV_MAX(1, PSKV_MIN(fit, PSKV_NO_ROW - 1)) : 0;
}

static void set_most_rows(pskv_row_store *store)
{
    store->most_rows = most_rows_at(store->spec, pskv_row_store_cost(store, NULL));
}

static uint64_t most_candidates_beside(const pskv_key_spec *spec, uint64_t row_bytes)
{
    uint64_t bytes = spec->max_bytes / spec->num_chunks;
    uint64_t fit = bytes > row_bytes ? (bytes - row_bytes) / PSKV_CANDIDATE_BYTES : 0;
    return spec->max_bytes ? PSKV_MAX(1, fit) : UINT64_MAX;
}

uint64_t pskv_row_store_most_candidates(const pskv_row_store *store)
{
    size_t cost = pskv_row_store_cost(store, NULL);
    return most_candidates_beside(store->spec, (uint64_t)store->count * cost);
}

uint64_t pskv_row_store_bytes(const pskv_row_store *store, const pskv_optimizer *optimizer)
{
    uint64_t cost = pskv_row_store_cost(store, optimizer), candidates = store->candidates.count;
    if (!optimizer)
        return store->count * (cost - store->unfunded_bytes) + candidates * PSKV_CANDIDATE_BYTES;
    uint32_t most = most_rows_at(store->spec, cost);
    uint64_t bytes = (most ? PSKV_MIN(most, store->count) : store->count) * cost;
    candidates = PSKV_MIN(candidates, most_candidates_beside(store->spec, bytes));
    return bytes + candidates * PSKV_CANDIDATE_BYTES;
}

pskv_row_store *pskv_row_store_new(const pskv_key_spec *spec)
{
    pskv_row_store *store = pskv_memory_new(1, sizeof *store);
    store->spec = spec;
    store->salt = pskv_fill_salt(spec);
    store->row_bytes = pskv_key_row_bytes(spec);
    store->mark_bytes = spec->ttl ? sizeof(row_mark) : sizeof(uint8_t);
    store->optimizer = spec->optimizer;
    pskv_candidates_init(&store->candidates, spec);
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
    pskv_bits_clear(&store->copied);
    pskv_changes_forget(&store->changes);
    pskv_index_clear(&store->index);
    pskv_candidates_clear(&store->candidates);
    free(store);
}

void pskv_row_store_restart_state(pskv_row_store *store, uint32_t row)
{
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        uint8_t *state = state_of(store, place_of(store, row), slot);
        if (state)
            pskv_record_start_state(store, state, store->slot_bytes[slot]);
    }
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
            pskv_record_start_state(store, block->slots[slot], place.block_rows * bytes);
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

/* Makes no state where the row has none yet, as the server may have no room for it. */
static void move_row(pskv_row_store *store, uint32_t from, uint32_t to)
{
    row_place source = place_of(store, from), target = place_of(store, to);
    void *slots[PSKV_STEP_SLOTS];
    pskv_row_store_restart_state(store, to);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
        if (state_of(store, source, slot) && pskv_row_store_state(store, to, slots))
            memcpy(slots[slot], state_of(store, source, slot), store->slot_bytes[slot]);
    memcpy(pskv_row_store_value(store, to), pskv_row_store_value(store, from), store->row_bytes);
    memcpy(mark_at(store, target), mark_at(store, source), store->mark_bytes);
    uint64_t id = *id_of(store, to) = *id_of(store, from);
    pskv_index_renumber(&store->index, tag_of(id), from, to);
}

void pskv_row_store_remove(pskv_row_store *store, uint32_t row)
{
    uint32_t tag = tag_of(*id_of(store, row)), last = --store->count;
    before_change(store, row);
    pskv_changes_note_move(&store->changes, last, row);
    before_change(store, last);
    pskv_index_remove(&store->index, tag, row);
    pskv_index_trim(&store->index, tag);
    if (row != last)
        move_row(store, last, row);
    row_place place = place_of(store, last);
    /* Not at once, or a count that wavers would make and free one block again and again. */
    if (place.within == place.block_rows / 2 && place.block + 1 < store->blocks_capacity)
        free_block(&store->blocks[place.block + 1]);
}

bool pskv_row_store_begin_update(pskv_row_store *store, const pskv_optimizer *optimizer)
{
    size_t funded_bytes = pskv_row_store_cost(store, NULL) - store->unfunded_bytes;
    if (optimizer->rule != store->optimizer.rule) {
        pskv_pinned_rows_take_state(store);
        for (size_t i = 0; i < store->blocks_capacity; i++)
            free_state(&store->blocks[i]);
        store->steps = 0;
    }
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        size_t bytes = slot_bytes_under(store, optimizer, slot);
        if (store->steps == 0 || bytes != store->slot_bytes[slot]) {
            pskv_row_store_forget_copy(store);
            pskv_changes_forget(&store->changes);
        }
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
    pskv_row_block *block = &store->blocks[place.block];
    size_t row_bytes = sizeof(uint64_t) + store->row_bytes + store->mark_bytes;
    if (!block->ids)
        block->ids = new_array(store, place.block_rows * row_bytes);
    return block->ids != NULL;
}

bool pskv_row_store_claim(pskv_row_store *store, uint32_t row, uint64_t id)
{
    before_change(store, row);
    if (row < store->count)
        pskv_index_remove(&store->index, tag_of(*id_of(store, row)), row);
    else if (!make_next_block(store))
        return false;
    if (!pskv_index_add(&store->index, tag_of(id), row)) {
        store->no_memory = true;
        return false;
    }
    store->count += row == store->count;
    store->may_share_tags |= id > UINT32_MAX;
    *id_of(store, row) = id;
    *uses_of(store, row) = 0;
    set_age(store, uses_of(store, row), 0);
    pskv_row_store_restart_state(store, row);
    return true;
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
