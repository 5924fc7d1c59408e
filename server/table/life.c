#include "server/table/life.h"

#include <string.h>

#include "server/table/blocks.h"
#include "server/table/expiry.h"
#include "server/table/initializer.h"

#define IDS_AHEAD 6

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

void pskv_life_prefetch(const pskv_row_store *store, const uint64_t *ids, size_t count, size_t next)
{
    for (size_t i = next ? next + IDS_AHEAD : 0; i <= next + IDS_AHEAD && i < count; i++) {
        if (store->candidates.shards)
            pskv_candidates_prefetch(&store->candidates, ids[i],
                                     ids[PSKV_MIN(i + IDS_AHEAD, count - 1)]);
        else
            __builtin_prefetch(pskv_index_bucket(&store->index, tag_of(ids[i]), 0));
    }
}

/* The clock algorithm with counts. Counts the row as dropped, and returns it. */
static uint32_t choose_cold(pskv_row_store *store)
{
    for (;; store->hand++) {
        store->hand = store->hand < store->count ? store->hand : 0;
        uint8_t *uses = uses_of(store, store->hand);
        bool is_dead = has_expired(store, store->hand);
        if (known_uses(*uses) == 0 || is_dead) {
            ++*(is_dead ? &store->dropped.expired : &store->dropped.evicted);
            return store->hand++;
        }
        *uses = PSKV_MIN(*uses, MAX_EVICTING_USES) - 1;
        note_change(store, store->hand);
    }
}

static void fit_candidates(pskv_row_store *store)
{
    if (!store->most_rows || store->candidates.count == 0)
        return;
    for (uint64_t most = pskv_row_store_most_candidates(store); store->candidates.count > most;) {
        pskv_candidates_evict(&store->candidates, store->version);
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

/* For an id that has none. */
static uint32_t add_row(pskv_row_store *store, uint64_t id)
{
    bool evicts = is_at_limit(store);
    if (store->no_memory || (!evicts && !take_allowance(store, pskv_row_store_cost(store, NULL))))
        return PSKV_NO_ROW;
    uint32_t row = evicts ? choose_cold(store) : store->count;
    return pskv_row_store_claim(store, row, id) ? row : PSKV_NO_ROW;
}

static void forget_candidate(pskv_row_store *store, uint64_t id)
{
    pskv_candidates *candidates = &store->candidates;
    if (candidates->count > 0)
        pskv_candidates_remove(candidates, pskv_candidates_find(candidates, id, store->version),
                               store->version);
}

uint32_t pskv_life_create(pskv_row_store *store, uint64_t id, bool *is_new)
{
    uint32_t row = pskv_row_store_find(store, id);
    *is_new = row == PSKV_NO_ROW || has_expired(store, row);
    if (!*is_new)
        return row;
    if (row != PSKV_NO_ROW) {
        store->dropped.expired++;
        return pskv_row_store_claim(store, row, id) ? row : PSKV_NO_ROW;
    }
    row = add_row(store, id);
    if (row != PSKV_NO_ROW) {
        forget_candidate(store, id);
        fit_candidates(store);
    }
    return row;
}

static void put_candidate(pskv_row_store *store, pskv_candidate_place place,
                          pskv_saved_candidate candidate)
{
    bool evicts = !place.is_taken && store->most_rows &&
                  store->candidates.count >= pskv_row_store_most_candidates(store);
    if (!place.is_taken && !evicts && !take_allowance(store, PSKV_CANDIDATE_BYTES))
        return;
    if (evicts) {
        pskv_candidates_evict(&store->candidates, store->version);
        place = pskv_candidates_find(&store->candidates, candidate.id, store->version);
    }
    store->no_memory |= !pskv_candidates_put(&store->candidates, place, candidate, store->version);
}

void pskv_life_add_candidate(pskv_row_store *store, pskv_saved_candidate candidate)
{
    put_candidate(store, pskv_candidates_find(&store->candidates, candidate.id, store->version),
                  candidate);
}

/* Returns whether this is the update that gives the id its row. */
static bool count_update(pskv_row_store *store, uint64_t id)
{
    pskv_candidate_place place = pskv_candidates_find(&store->candidates, id, store->version);
    uint32_t most = store->spec->min_count - 1;
    /* One that is due is renewed too, for there may be no room for its row. */
    put_candidate(store, place,
                  (pskv_saved_candidate){id, .count = PSKV_MIN(place.count + 1u, most)});
    return place.count >= most;
}

bool pskv_life_admit(pskv_row_store *store, uint64_t id)
{
    if (store->candidates.shards && !count_update(store, id))
        return false;
    bool is_new;
    uint32_t row = pskv_life_create(store, id, &is_new);
    if (row != PSKV_NO_ROW && is_new)
        pskv_fill_row(store->spec, store->salt, id, pskv_row_store_value(store, row));
    return row != PSKV_NO_ROW;
}

void pskv_life_set(pskv_row_store *store, uint64_t id, const void *value)
{
    bool is_new;
    uint32_t row = pskv_life_create(store, id, &is_new);
    if (row == PSKV_NO_ROW)
        return;
    memcpy(pskv_row_store_value(store, row), value, store->row_bytes);
    if (is_new)
        return;
    pskv_row_store_restart_state(store, row);
    set_age(store, uses_of(store, row), 0);
    count_use(store, uses_of(store, row));
    note_change(store, row);
}

void pskv_life_delete(pskv_row_store *store, uint64_t id)
{
    uint32_t row = pskv_row_store_find(store, id);
    if (row == PSKV_NO_ROW) {
        forget_candidate(store, id);
        return;
    }
    ++*(has_expired(store, row) ? &store->dropped.expired : &store->dropped.deleted);
    pskv_row_store_remove(store, row);
    store->allowance_bytes += pskv_row_store_cost(store, NULL) - store->unfunded_bytes;
}
