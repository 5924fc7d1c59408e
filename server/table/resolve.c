#include "server/table/resolve.h"

#include "common/base/random.h"
#include "common/tensor/kernels.h"
#include "server/table/blocks.h"

#define TAKEN_BITS 4096
/* The row of about one id in twelve has spilled from its own bucket into a later one. */
#define BUCKETS_GUESSED 3

typedef uint64_t any_id __attribute__((aligned(1), may_alias));

static inline uint32_t guess(const pskv_row_store *store, const pskv_index_slot *bucket,
                             uint32_t tag)
{
    uint32_t row = pskv_index_guess(bucket, tag);
    __builtin_prefetch(&store->blocks[place_of(store, row < store->count ? row : 0).block]);
    return row;
}

/* Rows are scattered over all of memory. Each loop is short and has no branch that depends on them,
 * so that the processor has many loads on their way at once. The store has rows. */
static void guess_rows(const pskv_row_store *store, const any_id *ids, size_t count,
                       uint32_t *guesses)
{
    const pskv_index_slot *buckets[PSKV_ROWS_AT_ONCE];
    uint32_t tags[PSKV_ROWS_AT_ONCE];
    uint16_t spilled[PSKV_ROWS_AT_ONCE];
    size_t num_spilled = 0;
    for (size_t i = 0; i < count; i++) {
        tags[i] = (uint32_t)pskv_mix(ids[i]);
        buckets[i] = pskv_index_bucket(&store->index, tags[i], 0);
        __builtin_prefetch(buckets[i]);
    }
    for (size_t i = 0; i < count; i++)
        guesses[i] = guess(store, buckets[i], tags[i]);
    for (size_t i = 0; i < count; i++) {
        spilled[num_spilled] = (uint16_t)i;
        num_spilled += guesses[i] == PSKV_NO_ROW;
    }
    for (uint32_t later = 1; later < BUCKETS_GUESSED && num_spilled > 0; later++) {
        size_t tried = num_spilled;
        for (const uint16_t *i = spilled; i < spilled + tried; i++)
            __builtin_prefetch(buckets[*i] = pskv_index_bucket(&store->index, tags[*i], later));
        num_spilled = 0;
        for (size_t each = 0; each < tried; each++) {
            size_t i = spilled[num_spilled] = spilled[each];
            guesses[i] = guess(store, buckets[i], tags[i]);
            num_spilled += guesses[i] == PSKV_NO_ROW && buckets[i][PSKV_BUCKET_SLOTS - 1].row;
        }
    }
}

static void prefetch_rows(const pskv_row_store *store, const uint32_t *guesses, size_t count,
                          bool with_state)
{
    for (size_t i = 0; i < count; i++) {
        row_place place = place_of(store, guesses[i] < store->count ? guesses[i] : 0);
        pskv_memory_prefetch(store->blocks[place.block].ids + place.within, 1);
        pskv_memory_prefetch(values_of(store, place) + place.within * store->row_bytes, 1);
        if (with_state)
            pskv_memory_prefetch(state_of(store, place, 0), store->slot_bytes[0] > 0);
    }
}

static bool locate(pskv_row_store *store, uint32_t row, bool with_state, pskv_step_arrays *arrays)
{
    row_place place = place_of(store, row);
    arrays->weights = arrays->new_weights =
        values_of(store, place) + place.within * store->row_bytes;
    for (size_t slot = 0; slot < PSKV_STEP_SLOTS && with_state; slot++) {
        arrays->slots[slot] = state_of(store, place, slot);
        if (!arrays->slots[slot] && store->slot_bytes[slot] > 0)
            return pskv_row_store_state(store, row, arrays->slots);
    }
    return true;
}

size_t pskv_rows_resolve(pskv_row_store *store, const void *given, size_t count,
                         pskv_row_purpose purpose, pskv_step_arrays *rows)
{
    const any_id *ids = given;
    uint32_t guesses[PSKV_ROWS_AT_ONCE];
    uint64_t taken[TAKEN_BITS / 64] = {0}; /* the rows so far, by the last bits of their numbers */
    count = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
    if (store->count > 0) {
        guess_rows(store, ids, count, guesses);
        prefetch_rows(store, guesses, count, purpose == PSKV_ROWS_TO_UPDATE);
    } else {
        memset(guesses, 0, count * sizeof *guesses);
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t row = guesses[i];
        if (row >= store->count || *id_of(store, row) != ids[i])
            row = pskv_row_store_find(store, ids[i]);
        if (purpose != PSKV_ROWS_TO_PEEK && row != PSKV_NO_ROW) {
            note_use(store, row);
        } else if (purpose != PSKV_ROWS_TO_PEEK) {
            uint32_t cold = is_at_limit(store) ? pskv_row_store_next_cold(store) : PSKV_NO_ROW;
            if (cold != PSKV_NO_ROW && (taken[cold % TAKEN_BITS / 64] >> cold % 64 & 1))
                return i;
            row = pskv_row_store_use(store, ids[i]);
        }
        if (store->most_rows)
            taken[row % TAKEN_BITS / 64] |= UINT64_C(1) << row % 64;
        if (row == PSKV_NO_ROW || !locate(store, row, purpose == PSKV_ROWS_TO_UPDATE, &rows[i]))
            rows[i].weights = NULL;
    }
    return count;
}
