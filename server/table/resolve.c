#include "server/table/resolve.h"

#include "common/tensor/kernels.h"
#include "server/table/blocks.h"

/* The row of about one id in twelve has spilled from its own bucket into a later one. */
#define BUCKETS_GUESSED 8
#define COUNTED_UPDATES 16
#define COUNTED_ONE_IN 16
/* A guess that is no row. PSKV_NO_ROW says for certain that the id has none. */
#define UNKNOWN_ROW (PSKV_NO_ROW - 1)

static inline bool is_full(const pskv_index_slot *bucket)
{
    return bucket[PSKV_BUCKET_SLOTS - 1].row;
}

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
        num_spilled += (guesses[i] == PSKV_NO_ROW) & is_full(buckets[i]);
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
            num_spilled += (guesses[i] == PSKV_NO_ROW) & is_full(buckets[i]);
        }
    }
    for (size_t each = 0; each < num_spilled; each++)
        guesses[spilled[each]] = UNKNOWN_ROW;
}

/* Its weights are NULL if its block has yet to get some state. A long row is left for the kernels
 * to fetch, as its lines come faster together. */
static inline __attribute__((always_inline)) void locate(const pskv_row_store *store, uint32_t row,
                                                         size_t num_slots, pskv_step_arrays *arrays,
                                                         uint8_t **mark)
{
    row_place place = place_of(store, row);
    if (mark)
        __builtin_prefetch(*mark = mark_at(store, place));
    uint8_t *value = value_at(store, place);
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

typedef struct resolving {
    const uint64_t *ids;
    size_t count;
    pskv_step_arrays *rows;
    uint32_t found[PSKV_ROWS_AT_ONCE]; /* first the guesses, and then the rows */
    uint8_t *marks[PSKV_ROWS_AT_ONCE];
    uint16_t unsettled[PSKV_ROWS_AT_ONCE];
    uint16_t absent[PSKV_ROWS_AT_ONCE];
    size_t num_absent;
} resolving;

/* Locates each guess, or else any row, and lists the ids for which that is not the whole answer. */
static inline __attribute__((always_inline)) size_t
locate_guesses(const pskv_row_store *given, resolving *self, size_t num_slots, bool needs_marks)
{
    const pskv_row_store store = *given; /* which no write to `rows` can change */
    const uint64_t *own_ids[PSKV_ROWS_AT_ONCE], *ids = self->ids;
    const uint32_t *guesses = self->found;
    pskv_step_arrays *rows = self->rows;
    uint32_t found[PSKV_ROWS_AT_ONCE];
    size_t num_unsettled = 0, num_absent = 0, count = self->count;
    for (size_t i = 0; i < count; i++) {
        found[i] = guesses[i] < store.count ? guesses[i] : 0;
        __builtin_prefetch(&store.blocks[place_of(&store, found[i]).block]);
    }
    for (size_t i = 0; i < count; i++)
        locate(&store, found[i], num_slots, &rows[i], needs_marks ? &self->marks[i] : NULL);
    for (size_t i = 0; store.may_share_tags && i < count; i++)
        __builtin_prefetch(own_ids[i] = id_of(&store, found[i]));
    for (size_t i = 0; i < count; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference) */
        bool is_other = store.may_share_tags ? *own_ids[i] != ids[i]
                                             : (found[i] != guesses[i]) | (ids[i] > UINT32_MAX);
        bool is_absent = guesses[i] == PSKV_NO_ROW;
        self->unsettled[num_unsettled] = self->absent[num_absent] = (uint16_t)i;
        num_unsettled += (is_other | !rows[i].weights) & !is_absent;
        num_absent += is_absent;
        self->found[i] = found[i] | -(uint32_t)is_absent;
    }
    self->num_absent = num_absent;
    return num_unsettled;
}

/* Does all for one id whose guess was wrong, or whose row has yet to get some state. */
static void settle(pskv_row_store *store, resolving *self, size_t i, bool needs_state)
{
    pskv_step_arrays *arrays = &self->rows[i];
    uint32_t row = self->found[i] = pskv_row_store_find(store, self->ids[i]);
    bool has_row =
        row != PSKV_NO_ROW && (!needs_state || pskv_row_store_state(store, row, arrays->slots));
    if (!has_row) {
        self->absent[self->num_absent++] = (uint16_t)i;
        return;
    }
    arrays->weights = arrays->new_weights = pskv_row_store_value(store, row);
    self->marks[i] = uses_of(store, row);
}

static size_t take_marks(const pskv_row_store *given, resolving *self, bool is_use, bool is_named,
                         uint64_t *expired)
{
    const pskv_row_store store = *given;
    const uint32_t ttl = (uint32_t)store.spec->ttl, now = (uint32_t)store.version;
    size_t count = self->count, num_expired = 0;
    row_mark spare = {0, now}; /* for ids with no row, which then need no branch */
    for (size_t each = 0; each < self->num_absent; each++)
        self->marks[self->absent[each]] = &spare.uses;
    for (size_t i = 0; ttl && i < count; i++) {
        row_mark *mark = (row_mark *)self->marks[i];
        if (now - mark->stamp <= ttl) {
            if (is_named)
                mark->stamp = now;
            continue;
        }
        if (expired)
            expired[num_expired] = self->ids[i];
        num_expired++;
        self->absent[self->num_absent++] = (uint16_t)i;
        self->marks[i] = &spare.uses;
    }
    for (size_t i = 0; is_use && i < count; i++)
        count_use(&store, self->marks[i]);
    return num_expired;
}

/* A table that does not evict needs uses only for a restore into less room, and each costs a cache
 * miss. So it counts them in its first updates, and then in a few. */
static bool is_sampled(uint64_t version)
{
    return version < COUNTED_UPDATES || pskv_mix(version) % COUNTED_ONE_IN == 0;
}

size_t pskv_rows_resolve(pskv_row_store *store, const uint64_t *ids, size_t count,
                         pskv_row_purpose purpose, pskv_step_arrays *rows, uint64_t *expired)
{
    for (size_t i = 0; store->count == 0 && i < count; i++)
        rows[i].weights = rows[i].new_weights = NULL;
    if (store->count == 0)
        return 0;
    bool is_named = purpose == PSKV_ROWS_TO_NAME || purpose == PSKV_ROWS_TO_UPDATE;
    bool is_use = store->most_rows ? is_named || purpose == PSKV_ROWS_TO_READ
                                   : is_named && is_sampled(store->version);
    bool needs_marks = is_use || store->spec->ttl;
    bool needs_state = purpose >= PSKV_ROWS_TO_UPDATE;
    resolving self;
    self.ids = ids;
    self.count = count;
    self.rows = rows;
    guess_rows(&store->index, ids, count, self.found);
    size_t num_unsettled;
    if (needs_state && store->slot_bytes[1] + store->slot_bytes[2] == 0)
        num_unsettled = needs_marks ? locate_guesses(store, &self, 1, true)
                                    : locate_guesses(store, &self, 1, false);
    else if (needs_state)
        num_unsettled = locate_guesses(store, &self, 3, needs_marks);
    else
        num_unsettled = needs_marks ? locate_guesses(store, &self, 0, true)
                                    : locate_guesses(store, &self, 0, false);
    for (size_t each = 0; each < num_unsettled; each++)
        settle(store, &self, self.unsettled[each], needs_state);
    if ((is_use || is_named) && is_watched(store))
        for (size_t i = 0; i < count; i++)
            before_change(store, self.found[i]);
    size_t num_expired = needs_marks ? take_marks(store, &self, is_use, is_named, expired) : 0;
    for (size_t each = 0; each < self.num_absent; each++)
        rows[self.absent[each]].weights = rows[self.absent[each]].new_weights = NULL;
    return num_expired;
}

void pskv_rows_prefetch(const pskv_row_store *store, uint64_t id, unsigned step)
{
    const pskv_index_slot *bucket = pskv_index_bucket(&store->index, tag_of(id), 0);
    uint32_t row = step > 0 ? pskv_index_guess(bucket, tag_of(id)) : PSKV_NO_ROW;
    if (row >= store->count) {
        __builtin_prefetch(bucket + (size_t)step * PSKV_BUCKET_SLOTS);
        return;
    }
    row_place place = place_of(store, row);
    __builtin_prefetch(&store->blocks[place.block]);
    if (step == 1)
        return;
    __builtin_prefetch(value_at(store, place));
    __builtin_prefetch(id_of(store, row));
    if (store->spec->ttl)
        __builtin_prefetch(mark_at(store, place));
}
