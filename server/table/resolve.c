#include "server/table/resolve.h"

#include "common/base/random.h"
#include "common/tensor/kernels.h"
#include "server/table/blocks.h"

#define TAKEN_BITS 4096

/* Rows are scattered over all of memory. Each loop is short and has no branch that depends on them,
 * so that the processor has many loads on their way at once. */
static void guess_rows(const pskv_row_store *store, const uint64_t *ids, size_t count,
                       uint32_t *guesses)
{
    const pskv_index_slot *buckets[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = pskv_mix(ids[i]);
        guesses[i] = (uint32_t)hash;
        buckets[i] = pskv_index_bucket(&store->index, hash);
        __builtin_prefetch(buckets[i]);
    }
    for (size_t i = 0; i < count; i++) {
        guesses[i] = pskv_index_guess(buckets[i], guesses[i]);
        if (store->count > 0)
            __builtin_prefetch(id_of(store, guesses[i] < store->count ? guesses[i] : 0));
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
    uint64_t ids[PSKV_ROWS_AT_ONCE];
    uint32_t guesses[PSKV_ROWS_AT_ONCE];
    uint64_t taken[TAKEN_BITS / 64] = {0}; /* the rows so far, by the last bits of their numbers */
    count = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
    memcpy(ids, given, count * sizeof *ids);
    guess_rows(store, ids, count, guesses);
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
