#include "server/table/resolve.h"

#include <string.h>

#include "common/tensor/kernels.h"
#include "server/table/blocks.h"

#define TAKEN_BITS 4096
/* The row of about one id in twelve has spilled from its own bucket into a later one. */
#define BUCKETS_GUESSED 8

/* Rows are scattered over all of memory. Each loop is short and has no branch that depends on them,
 * so that the processor has many loads on their way at once. */
static void guess_rows(const pskv_index *given, const uint64_t *ids, size_t count,
                       uint32_t *guesses)
{
    const pskv_index index = *given;
    const pskv_index_slot *buckets[PSKV_ROWS_AT_ONCE];
    uint32_t tags[PSKV_ROWS_AT_ONCE];
    uint16_t spilled[PSKV_ROWS_AT_ONCE];
    size_t num_spilled = 0;
    for (size_t i = 0; i < count; i++) {
        tags[i] = tag_of(ids[i]);
        __builtin_prefetch(buckets[i] = pskv_index_bucket(&index, tags[i], 0));
    }
    for (size_t i = 0; i < count; i++) {
        guesses[i] = pskv_index_guess(buckets[i], tags[i]);
        spilled[num_spilled] = (uint16_t)i;
        num_spilled += guesses[i] == PSKV_NO_ROW;
    }
    for (uint32_t later = 1; later < BUCKETS_GUESSED && num_spilled > 0; later++) {
        size_t tried = num_spilled;
        for (const uint16_t *i = spilled; i < spilled + tried; i++)
            /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.ArraySubscript) */
            __builtin_prefetch(buckets[*i] = pskv_index_bucket(&index, tags[*i], later));
        num_spilled = 0;
        for (size_t each = 0; each < tried; each++) {
            size_t i = spilled[num_spilled] = spilled[each];
            guesses[i] = pskv_index_guess(buckets[i], tags[i]);
            num_spilled += guesses[i] == PSKV_NO_ROW && buckets[i][PSKV_BUCKET_SLOTS - 1].row;
        }
    }
}

/* Its weights are NULL if its block has yet to get some state. A long row is left for the kernels
 * to fetch, as its lines come faster together. */
static inline __attribute__((always_inline)) void locate(const pskv_row_store *store, uint32_t row,
                                                         size_t num_slots, pskv_step_arrays *arrays)
{
    row_place place = place_of(store, row);
    uint8_t *value = values_of(store, place) + place.within * store->row_bytes;
    if (store->row_bytes <= PSKV_CACHE_LINE)
        __builtin_prefetch(value);
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++) {
        arrays->slots[slot] = slot < num_slots ? state_of(store, place, slot) : NULL;
        if (slot < num_slots && !arrays->slots[slot] && store->slot_bytes[slot] > 0)
            value = NULL;
    }
    if (num_slots > 0 && store->slot_bytes[0] <= PSKV_CACHE_LINE)
        __builtin_prefetch(arrays->slots[0]);
    arrays->weights = arrays->new_weights = value;
}

/* Locates each guess, or else any row, and lists the ids for which that is not the whole answer. */
static inline __attribute__((always_inline)) size_t
locate_guesses(const pskv_row_store *given, const uint64_t *ids, size_t count,
               const uint32_t *guesses, size_t num_slots, pskv_step_arrays *rows,
               uint16_t *unsettled)
{
    const pskv_row_store store = *given; /* which no write to `rows` can change */
    const uint64_t *own_ids[PSKV_ROWS_AT_ONCE];
    uint32_t found[PSKV_ROWS_AT_ONCE];
    size_t num_unsettled = 0;
    for (size_t i = 0; i < count; i++) {
        found[i] = guesses[i] < store.count ? guesses[i] : 0;
        __builtin_prefetch(&store.blocks[place_of(&store, found[i]).block]);
    }
    for (size_t i = 0; i < count; i++)
        locate(&store, found[i], num_slots, &rows[i]);
    for (size_t i = 0; store.may_share_tags && i < count; i++)
        __builtin_prefetch(own_ids[i] = id_of(&store, found[i]));
    for (size_t i = 0; i < count; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference) */
        bool is_other = store.may_share_tags ? *own_ids[i] != ids[i]
                                             : (found[i] != guesses[i]) | (ids[i] > UINT32_MAX);
        unsettled[num_unsettled] = (uint16_t)i;
        num_unsettled += is_other | !rows[i].weights;
    }
    return num_unsettled;
}

typedef struct resolving {
    pskv_row_store *store;
    pskv_row_purpose purpose;
    uint64_t taken[TAKEN_BITS / 64]; /* the rows so far, by the last bits of their numbers */
} resolving;

/* Does all for one id. False, with no row evicted, if that might be one that is taken. */
static bool settle(resolving *self, uint64_t id, uint32_t guess, pskv_step_arrays *arrays)
{
    pskv_row_store *store = self->store;
    bool is_right = guess < store->count && *id_of(store, guess) == id;
    uint32_t row = is_right ? guess : pskv_row_store_find(store, id);
    if (self->purpose != PSKV_ROWS_TO_PEEK && row != PSKV_NO_ROW) {
        note_use(store, row);
    } else if (self->purpose != PSKV_ROWS_TO_PEEK) {
        uint32_t cold = is_at_limit(store) ? pskv_row_store_next_cold(store) : PSKV_NO_ROW;
        if (cold != PSKV_NO_ROW && (self->taken[cold % TAKEN_BITS / 64] >> cold % 64 & 1))
            return false;
        row = pskv_row_store_use(store, id);
    }
    if (store->most_rows)
        self->taken[row % TAKEN_BITS / 64] |= UINT64_C(1) << row % 64;
    bool has_row = row != PSKV_NO_ROW && (self->purpose != PSKV_ROWS_TO_UPDATE ||
                                          pskv_row_store_state(store, row, arrays->slots));
    arrays->weights = arrays->new_weights = has_row ? pskv_row_store_value(store, row) : NULL;
    return true;
}

size_t pskv_rows_resolve(pskv_row_store *store, const uint64_t *ids, size_t count,
                         pskv_row_purpose purpose, pskv_step_arrays *rows)
{
    uint32_t guesses[PSKV_ROWS_AT_ONCE];
    uint16_t unsettled[PSKV_ROWS_AT_ONCE];
    size_t num_unsettled = count = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
    guess_rows(&store->index, ids, count, guesses);
    if (store->count > 0 && purpose != PSKV_ROWS_TO_UPDATE)
        num_unsettled = locate_guesses(store, ids, count, guesses, 0, rows, unsettled);
    else if (store->count > 0 && store->slot_bytes[1] + store->slot_bytes[2] == 0)
        num_unsettled = locate_guesses(store, ids, count, guesses, 1, rows, unsettled);
    else if (store->count > 0)
        num_unsettled = locate_guesses(store, ids, count, guesses, 3, rows, unsettled);
    /* Eviction and a copy to a backup must hear of every use, in order. */
    bool takes_all =
        store->count == 0 || (purpose != PSKV_ROWS_TO_PEEK && (store->most_rows || store->copied));
    resolving self;
    self.store = store;
    self.purpose = purpose;
    if (store->most_rows)
        memset(self.taken, 0, sizeof self.taken);
    for (size_t each = 0; each < (takes_all ? count : num_unsettled); each++) {
        size_t i = takes_all ? each : unsettled[each];
        if (!settle(&self, ids[i], guesses[i], &rows[i]))
            return i;
    }
    return count;
}
