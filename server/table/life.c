#include "server/table/life.h"

#include <string.h>

#include "server/table/blocks.h"
#include "server/table/expiry.h"
#include "server/table/initializer.h"

/* How far ahead the sector is that eviction comes to last. */
#define LAST (PSKV_SECTORS - 1)

void pskv_life_make_way(pskv_row_store *store, size_t count)
{
    if (count == 0 || store->spec->ttl == 0)
        return;
    /* The hurry begins before the limit, as it takes some requests to look at every row. */
    uint32_t nearly_most = store->most_rows - store->most_rows / 8;
    bool is_short = (store->most_rows && store->count + count > nearly_most) ||
                    store->allowance_bytes < count * pskv_row_store_cost(store, NULL);
    uint64_t before = pskv_row_store_bytes(store, NULL);
    (is_short ? pskv_expiry_hurry : pskv_expiry_keep_pace)(store, count);
    store->allowance_bytes += before - pskv_row_store_bytes(store, NULL);
}

/* An id that expires needs no note: its age says so. */
static void note_removal(pskv_row_store *store, uint64_t id)
{
    pskv_changes_note_removal(&store->changes, id, store->count + store->candidates.count);
}

/* Counts a row that is about to go, among `cause` unless it has expired. */
static void note_dropped(pskv_row_store *store, uint32_t row, uint64_t *cause)
{
    if (has_expired(store, row)) {
        store->dropped.expired++;
        return;
    }
    ++*cause;
    note_removal(store, *id_of(store, row));
}

/* Moves the hand to the next row of its sector, or of a later one, and returns that row's uses. */
static uint8_t *find_due(pskv_row_store *store)
{
    for (;;) {
        if (store->hand >= store->count) {
            store->hand = 0;
            store->sector = (store->sector + 1) % PSKV_SECTORS;
        }
        row_place place = place_of(store, store->hand);
        size_t left = PSKV_MIN(store->count - store->hand, place.block_rows - place.within), i = 0;
        uint8_t *uses = mark_at(store, place);
        for (; i < left && *uses % PSKV_SECTORS != store->sector && *uses != PSKV_UNKNOWN_USES; i++)
            uses += store->mark_bytes;
        store->hand += (uint32_t)i;
        if (i < left)
            return uses;
    }
}

/* The clock algorithm with counts. Counts the row as dropped, and returns it. */
static uint32_t choose_cold(pskv_row_store *store)
{
    for (;; store->hand++) {
        uint8_t *uses = find_due(store);
        int count = known_uses(*uses) / PSKV_SECTORS;
        if (count == 0 || has_expired(store, store->hand)) {
            note_dropped(store, store->hand, &store->dropped.evicted);
            return store->hand++;
        }
        before_change(store, store->hand);
        *uses = (uint8_t)((count - 1) * PSKV_SECTORS + (store->sector + LAST) % PSKV_SECTORS);
    }
}

static void fit_candidates(pskv_row_store *store)
{
    if (!store->most_rows || store->candidates.count == 0)
        return;
    for (uint64_t most = pskv_row_store_most_candidates(store); store->candidates.count > most;) {
        note_removal(store, pskv_candidates_evict(&store->candidates, store->version));
        store->allowance_bytes += PSKV_CANDIDATE_BYTES;
    }
}

void pskv_life_fit(pskv_row_store *store)
{
    uint64_t allowance_bytes = store->allowance_bytes; /* which has counted on this */
    while (store->most_rows && store->count > store->most_rows)
        pskv_row_store_remove(store, choose_cold(store));
    fit_candidates(store);
    store->allowance_bytes = allowance_bytes;
}

static bool take_allowance(pskv_row_store *store, size_t bytes)
{
    bool has_room = store->allowance_bytes >= bytes && store->count < PSKV_NO_ROW - 1;
    store->allowance_bytes -= has_room ? bytes : 0;
    store->full |= !has_room;
    return has_room;
}

/* A row that takes another's place has its turn last. A table that is filling up deals its rows to
 * the sectors in the order in which they come. */
static uint32_t claim(pskv_row_store *store, uint32_t row, uint64_t id)
{
    bool is_added = row == store->count;
    if (!pskv_row_store_claim(store, row, id))
        return PSKV_NO_ROW;
    if (!store->most_rows)
        return row;
    uint64_t before = store->added % store->most_rows;
    uint64_t ahead = is_added ? before * LAST / store->most_rows : LAST;
    store->added = (uint32_t)before + is_added;
    *uses_of(store, row) = (store->sector + ahead) % PSKV_SECTORS;
    return row;
}

/* For an id that has none. */
static uint32_t add_row(pskv_row_store *store, uint64_t id)
{
    bool evicts = is_at_limit(store);
    if (store->no_memory || (!evicts && !take_allowance(store, pskv_row_store_cost(store, NULL))))
        return PSKV_NO_ROW;
    return claim(store, evicts ? choose_cold(store) : store->count, id);
}

static pskv_candidate_place find_candidate(const pskv_row_store *store, uint64_t id)
{
    return store->candidates.shards ? pskv_candidates_find(&store->candidates, id, store->version)
                                    : (pskv_candidate_place){0};
}

/* For an id that has none, and then is no candidate any more. */
static uint32_t promote(pskv_row_store *store, uint64_t id, pskv_candidate_place place)
{
    uint32_t row = add_row(store, id);
    if (row != PSKV_NO_ROW) {
        pskv_candidates_remove(&store->candidates, place);
        fit_candidates(store);
    }
    return row;
}

uint32_t pskv_life_create(pskv_row_store *store, uint64_t id, bool *is_new)
{
    uint32_t row = pskv_row_store_find(store, id);
    *is_new = row == PSKV_NO_ROW || has_expired(store, row);
    if (!*is_new)
        return row;
    if (row == PSKV_NO_ROW)
        return promote(store, id, find_candidate(store, id));
    store->dropped.expired++;
    return claim(store, row, id);
}

static void put_candidate(pskv_row_store *store, pskv_candidate_place place,
                          pskv_saved_candidate candidate)
{
    bool evicts = store->most_rows && !place.is_taken &&
                  store->candidates.count >= pskv_row_store_most_candidates(store);
    if (!evicts && !take_allowance(store, PSKV_CANDIDATE_BYTES * (size_t)!place.is_taken))
        return;
    if (evicts) {
        note_removal(store, pskv_candidates_evict(&store->candidates, store->version));
        place = find_candidate(store, candidate.id);
    }
    store->no_memory |= !pskv_candidates_put(&store->candidates, place, candidate, store->version);
}

void pskv_life_add_candidate(pskv_row_store *store, pskv_saved_candidate candidate)
{
    put_candidate(store, find_candidate(store, candidate.id), candidate);
}

/* Returns the id's row, if this is the update that gives it one. */
static uint32_t count_update(pskv_row_store *store, uint64_t id)
{
    pskv_candidate_place place = find_candidate(store, id);
    uint32_t most = store->spec->min_count - 1;
    uint32_t row = place.count >= most ? promote(store, id, place) : PSKV_NO_ROW;
    if (row == PSKV_NO_ROW)
        put_candidate(store, place,
                      (pskv_saved_candidate){id, .count = PSKV_MIN(place.count + 1u, most)});
    return row;
}

/* Lists the places of the ids that it has not counted, and returns how many those are. */
static size_t count_most(pskv_row_store *store, const uint64_t *ids, size_t count, uint16_t *left)
{
    pskv_candidates *candidates = &store->candidates;
    if (!candidates->shards) {
        for (size_t i = 0; i < count; i++) {
            __builtin_prefetch(pskv_index_bucket(&store->index, tag_of(ids[i]), 0));
            left[i] = (uint16_t)i;
        }
        return count;
    }
    uint64_t before = candidates->count, most = pskv_row_store_most_candidates(store);
    most = PSKV_MIN(most - PSKV_MIN(before, most), store->allowance_bytes / PSKV_CANDIDATE_BYTES);
    count = pskv_candidates_count_most(candidates, ids, count, store->version, most, left);
    store->allowance_bytes -= (candidates->count - before) * PSKV_CANDIDATE_BYTES;
    return count;
}

/* Of two ids that get one row, by eviction, the later is filled later. */
size_t pskv_life_admit(pskv_row_store *store, const pskv_kernels *kernels, const uint64_t *ids,
                       size_t count, uint16_t *admitted)
{
    uint64_t new_ids[PSKV_ROWS_AT_ONCE];
    void *new_rows[PSKV_ROWS_AT_ONCE];
    size_t num_left = count_most(store, ids, count, admitted), num_admitted = 0, num_new = 0;
    for (size_t i = 0; i < num_left; i++) {
        uint64_t id = new_ids[num_new] = ids[admitted[i]];
        bool is_new = true;
        uint32_t row = store->candidates.shards ? count_update(store, id)
                                                : pskv_life_create(store, id, &is_new);
        if (row == PSKV_NO_ROW)
            continue;
        admitted[num_admitted++] = admitted[i];
        new_rows[num_new] = pskv_row_store_value(store, row);
        num_new += is_new;
    }
    pskv_fill_rows(store->spec, kernels, store->salt, new_ids, new_rows, num_new);
    return num_admitted;
}

void pskv_life_set(pskv_row_store *store, uint64_t id, const void *value)
{
    bool is_new;
    uint32_t row = pskv_life_create(store, id, &is_new);
    if (row == PSKV_NO_ROW)
        return;
    before_change(store, row);
    memcpy(pskv_row_store_value(store, row), value, store->row_bytes);
    if (is_new)
        return;
    pskv_row_store_restart_state(store, row);
    set_age(store, uses_of(store, row), 0);
    count_use(store, uses_of(store, row));
}

void pskv_life_delete(pskv_row_store *store, uint64_t id)
{
    uint32_t row = pskv_row_store_find(store, id);
    if (row == PSKV_NO_ROW) {
        pskv_candidate_place place = find_candidate(store, id);
        if (place.count > 0)
            note_removal(store, id);
        pskv_candidates_remove(&store->candidates, place);
        return;
    }
    note_dropped(store, row, &store->dropped.deleted);
    pskv_row_store_remove(store, row);
    store->allowance_bytes += pskv_row_store_cost(store, NULL) - store->unfunded_bytes;
}
