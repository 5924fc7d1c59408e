#include "server/table/saved_rows.h"

#include <string.h>

#include "server/table/blocks.h"
#include "server/table/life.h"
#include "server/table/record.h"

static size_t state_bytes(const pskv_row_store *store)
{
    return store->slot_bytes[0] + store->slot_bytes[1] + store->slot_bytes[2];
}

/* Where a saved row has its uses and its age, which lie as a row_mark does. */
static size_t mark_offset(const pskv_row_store *store)
{
    return sizeof(uint64_t) + store->row_bytes + state_bytes(store);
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
    pskv_record_start_state(store, first, sizeof first);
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

size_t pskv_saved_rows_append(pskv_row_store *store, const uint8_t *saved, size_t count)
{
    row_place place = place_of(store, store->count);
    size_t cost = pskv_row_store_cost(store, NULL), stride = pskv_record_bytes(store), done = 0;
    void *slots[PSKV_STEP_SLOTS];
    if (place.within == 0 || store->most_rows || store->candidates.count > 0 ||
        store->unfunded_bytes > 0 || store->allowance_bytes < count * cost || is_watched(store) ||
        !pskv_row_store_state(store, store->count, slots))
        return 0;
    count =
        PSKV_MIN(PSKV_MIN(count, place.block_rows - place.within), PSKV_NO_ROW - 1 - store->count);
    for (; done < count; done++, place.within++, saved += stride) {
        const row_mark *mark = (const row_mark *)(saved + mark_offset(store));
        uint64_t id = pskv_id_at(saved, PSKV_ARRAY_OF_IDS, 0);
        if ((store->spec->ttl && mark->stamp > store->spec->ttl) ||
            !pskv_index_add_first(&store->index, tag_of(id), store->count))
            break;
        store->count++;
        store->may_share_tags |= id > UINT32_MAX;
        store->blocks[place.block].ids[place.within] = id;
        *mark_at(store, place) = mark->uses;
        set_age(store, mark_at(store, place), mark->stamp);
        memcpy(value_at(store, place), saved + sizeof id, store->row_bytes);
        const uint8_t *state = saved + sizeof id + store->row_bytes;
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; state += store->slot_bytes[slot++])
            if (slots[slot])
                memcpy(state_of(store, place, slot), state, store->slot_bytes[slot]);
    }
    store->allowance_bytes -= done * cost;
    return done;
}

void pskv_saved_candidate_restore(pskv_row_store *store, pskv_saved_candidate candidate)
{
    const pskv_key_spec *spec = store->spec;
    candidate.count = PSKV_MIN(candidate.count, spec->min_count - 1);
    if (candidate.count > 0 && (!spec->ttl || candidate.age <= spec->ttl) &&
        pskv_row_store_find(store, candidate.id) == PSKV_NO_ROW)
        pskv_life_add_candidate(store, candidate);
}

void pskv_saved_row_update(pskv_row_store *store, const uint8_t *saved)
{
    const row_mark *mark = (const row_mark *)(saved + mark_offset(store));
    bool is_new;
    uint32_t row = pskv_life_create(store, pskv_id_at(saved, PSKV_ARRAY_OF_IDS, 0), &is_new);
    if (row == PSKV_NO_ROW)
        return;
    if (is_new || age_in(store, uses_of(store, row)) != mark->stamp ||
        memcmp(pskv_row_store_value(store, row), saved + sizeof(uint64_t), store->row_bytes) != 0) {
        before_change(store, row);
        write_stateless(store, row, saved);
    }
    *uses_of(store, row) = 1; /* which no observer reads */
}

void pskv_saved_rows_mark_stale(pskv_row_store *store)
{
    for (uint32_t row = 0; row < store->count; row++)
        *uses_of(store, row) = 0;
}

void pskv_saved_rows_drop_stale(pskv_row_store *store)
{
    for (uint32_t row = store->count; row-- > 0;)
        if (*uses_of(store, row) == 0)
            pskv_row_store_remove(store, row);
}
