#include "server/table/saved_rows.h"

#include <string.h>

#include "server/table/blocks.h"
#include "server/table/life.h"

static size_t export_marks(const pskv_row_store *store, pskv_array array, uint64_t offset,
                           size_t size, uint8_t *to)
{
    for (size_t i = 0; array == PSKV_ARRAY_USES && i < size; i++)
        to[i] = *uses_of(store, (uint32_t)(offset + i));
    for (size_t i = 0; array == PSKV_ARRAY_AGES && i < size; i++, offset++) {
        uint32_t age = age_in(store, uses_of(store, (uint32_t)(offset / sizeof age)));
        to[i] = (uint8_t)(age >> offset % sizeof age * 8);
    }
    return size;
}

size_t pskv_saved_rows_export(const pskv_row_store *store, pskv_array array, uint64_t offset,
                              size_t size, uint8_t *to)
{
    _Static_assert(PSKV_ARRAY_IDS - PSKV_ARRAY_SLOT == PSKV_STEP_SLOTS, "each slot has an array");
    if (array == PSKV_ARRAY_CANDIDATES)
        return pskv_candidates_export(&store->candidates, store->version, offset, size, to);
    if (array == PSKV_ARRAY_DROPPED) {
        memcpy(to, (const uint8_t *)&store->dropped + offset, size);
        return size;
    }
    if (array > PSKV_ARRAY_IDS)
        return export_marks(store, array, offset, size, to);
    size_t bytes = array == PSKV_ARRAY_IDS     ? sizeof(uint64_t)
                   : array == PSKV_ARRAY_VALUE ? store->row_bytes
                                               : store->slot_bytes[array - PSKV_ARRAY_SLOT];
    row_place place = place_of(store, (uint32_t)(offset / bytes));
    const pskv_row_block *block = &store->blocks[place.block];
    const uint8_t *from = array == PSKV_ARRAY_IDS     ? (const uint8_t *)block->ids
                          : array == PSKV_ARRAY_VALUE ? values_of(store, place)
                                                      : block->slots[array - PSKV_ARRAY_SLOT];
    size_t within = place.within * bytes + offset % bytes;
    size_t count = PSKV_MIN(size, place.block_rows * bytes - within);
    if (from)
        memcpy(to, from + within, count);
    else /* no update has needed this block's state yet */
        pskv_row_store_starting_state(store, within, count, to);
    return count;
}

static size_t state_bytes(const pskv_row_store *store)
{
    return store->slot_bytes[0] + store->slot_bytes[1] + store->slot_bytes[2];
}

/* Where a saved row has its uses and its age, which lie as a row_mark does. */
static size_t mark_offset(const pskv_row_store *store)
{
    _Static_assert(sizeof(row_mark) == PSKV_ROW_MARK_BYTES, "they are the same");
    return sizeof(uint64_t) + store->row_bytes + state_bytes(store);
}

size_t pskv_saved_row_bytes(const pskv_row_store *store)
{
    return mark_offset(store) + sizeof(row_mark);
}

void pskv_saved_row_read(const pskv_row_store *store, uint32_t row, uint8_t *to)
{
    to = mempcpy(to, id_of(store, row), sizeof(uint64_t));
    to = mempcpy(to, pskv_row_store_value(store, row), store->row_bytes);
    for (pskv_array slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        size_t bytes = store->slot_bytes[slot];
        if (bytes > 0)
            to += pskv_saved_rows_export(store, PSKV_ARRAY_SLOT + slot, (uint64_t)row * bytes,
                                         bytes, to);
    }
    *(row_mark *)to = (row_mark){*uses_of(store, row), age_in(store, uses_of(store, row))};
}

static void write_stateless(pskv_row_store *store, uint32_t row, const uint8_t *saved)
{
    const row_mark *mark = (const row_mark *)(saved + mark_offset(store));
    memcpy(pskv_row_store_value(store, row), saved + sizeof(uint64_t), store->row_bytes);
    *uses_of(store, row) = mark->uses;
    set_age(store, uses_of(store, row), mark->stamp);
}

static bool is_starting_state(const pskv_row_store *store, const uint8_t *state)
{
    uint8_t first[sizeof(double)];
    pskv_row_store_starting_state(store, 0, sizeof first, first);
    for (size_t i = 0, bytes = state_bytes(store); i < bytes; i++)
        if (state[i] != first[i % sizeof first])
            return false;
    return true;
}

/* A server that had no room for a rule's state saved the state's starting values. That checkpoint
 * must fit the same server, so the state is made and charged only once a row has other values. */
void pskv_saved_row_write(pskv_row_store *store, uint32_t row, const uint8_t *saved)
{
    write_stateless(store, row, saved);
    saved += sizeof(uint64_t) + store->row_bytes;
    if (store->unfunded_bytes > 0 && is_starting_state(store, saved))
        return;
    void *slots[PSKV_STEP_SLOTS];
    if (!pskv_row_store_state(store, row, slots))
        return;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; saved += store->slot_bytes[slot++])
        if (slots[slot])
            memcpy(slots[slot], saved, store->slot_bytes[slot]);
}

/* A row with the fewest uses, if that is below `uses`; or else PSKV_NO_ROW. No row that takes its
 * place has so few, so one pass finds all of them. */
static uint32_t find_colder(pskv_row_store *store, uint8_t uses)
{
    for (; store->least_uses < uses; store->least_uses++, store->hand = 0)
        for (; store->hand < store->count; store->hand++)
            if (known_uses(*uses_of(store, store->hand)) <= store->least_uses)
                return store->hand;
    return PSKV_NO_ROW;
}

void pskv_saved_row_restore(pskv_row_store *store, const uint8_t *saved)
{
    const row_mark *mark = (const row_mark *)(saved + mark_offset(store));
    uint64_t id = pskv_id_at(saved, PSKV_ARRAY_OF_IDS, 0);
    if (store->spec->ttl && mark->stamp > store->spec->ttl) {
        store->dropped.expired++;
        return;
    }
    uint32_t row;
    if (is_at_limit(store) && pskv_row_store_find(store, id) == PSKV_NO_ROW) {
        store->dropped.evicted++;
        row = find_colder(store, known_uses(mark->uses));
        row = row != PSKV_NO_ROW && pskv_row_store_claim(store, row, id) ? row : PSKV_NO_ROW;
    } else {
        row = pskv_life_create(store, id, &(bool){false});
    }
    if (row == PSKV_NO_ROW)
        return;
    if (store->unfunded_bytes > 0 &&
        !is_starting_state(store, saved + sizeof id + store->row_bytes))
        store->unfunded_bytes = 0;
    pskv_saved_row_write(store, row, saved);
}

void pskv_saved_candidate_restore(pskv_row_store *store, pskv_saved_candidate candidate)
{
    const pskv_key_spec *spec = store->spec;
    candidate.count = PSKV_MIN(candidate.count, spec->min_count - 1);
    if (candidate.count > 0 && (!spec->ttl || candidate.age <= spec->ttl) &&
        pskv_row_store_find(store, candidate.id) == PSKV_NO_ROW)
        pskv_life_add_candidate(store, candidate);
}
