#include "server/table/update.h"

#include <math.h>
#include <stdalign.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "server/table/expiry.h"
#include "server/table/life.h"
#include "server/table/resolve.h"
#include "server/table/totals.h"

/* 16-bit rows are widened so many bytes at a time, which stay in the nearest cache. */
#define WIDENED_BYTES ((size_t)16 << 10)

/* Whether `prepare` or the rule writes to them. A record's bytes are not the server's to change. */
static bool changes_totals(const pskv_key_spec *spec, const pskv_update *update)
{
    const pskv_optimizer *optimizer = update->optimizer;
    return (spec->reduce == PSKV_MEAN && update->total_weight != 1) || optimizer->rescale != 1 ||
           optimizer->clip != 0 ||
           (optimizer->rule == PSKV_RULE_ROWWISE_ADAGRAD && optimizer->weight_decay != 0);
}

/* Returns whether rescaling overflowed. */
static bool prepare(const pskv_key_spec *spec, const pskv_kernels *kernels,
                    const pskv_update *update, void *slots, size_t elements)
{
    const pskv_optimizer *optimizer = update->optimizer;
    pskv_dtype dtype = pskv_dtype_wide(spec->dtype);
    if (spec->reduce == PSKV_MEAN && update->total_weight != 1)
        pskv_kernels_divide(kernels, dtype, slots, slots, update->total_weight, elements);
    bool overflowed = optimizer->rule != PSKV_RULE_NONE && optimizer->rescale != 1 &&
                      pskv_kernels_rescale(kernels, dtype, slots, optimizer->rescale, elements);
    if (optimizer->rule != PSKV_RULE_NONE && optimizer->clip != 0)
        pskv_kernels_clamp(kernels, dtype, slots, slots, optimizer->clip, elements);
    return overflowed;
}

typedef struct updating {
    pskv_row_store *store;
    const pskv_kernels *kernels;
    pskv_step step;
    void *scratch; /* a wide row */
    /* For a 16-bit table, room for `most_widened` wide rows. */
    uint8_t *widened;
    size_t most_widened;
} updating;

static bool assigns(const updating *self)
{
    pskv_rule rule = self->step.optimizer.rule;
    return rule == PSKV_RULE_NONE || rule == PSKV_RULE_ASSIGN;
}

static void step_rows(const updating *self, const pskv_step_arrays *rows, size_t count)
{
    const pskv_key_spec *spec = self->store->spec;
    pskv_dtype dtype = pskv_dtype_wide(spec->dtype);
    if (!assigns(self)) {
        self->store->overflowed |=
            pskv_kernels_step_rows(self->kernels, dtype, &self->step, rows, count, spec->count);
        return;
    }
    pskv_row_term copies[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        copies[i] = (pskv_row_term){rows[i].new_weights, .row = rows[i].gradient};
    pskv_kernels_copy_rows(self->kernels, dtype, copies, count, spec->count);
}

/* The rounding depends only on the table's name and seed, the id and the version. Stored rows rest
 * on that, so it must not change. */
static void step_16_bit_rows(const updating *self, pskv_step_arrays *rows, const uint64_t *ids,
                             size_t count)
{
    pskv_row_store *store = self->store;
    const pskv_key_spec *spec = store->spec;
    uint64_t salt = pskv_mix(store->salt + pskv_mix(store->version + 1));
    pskv_row_term there[PSKV_ROWS_AT_ONCE];
    void *back[PSKV_ROWS_AT_ONCE];
    size_t wide_bytes = pskv_key_wide_row_bytes(spec);
    for (size_t some; count > 0; count -= some, rows += some, ids += some) {
        some = PSKV_MIN(count, self->most_widened);
        for (size_t i = 0; i < some; i++) {
            void *wide = self->widened + i * wide_bytes;
            there[i] = (pskv_row_term){wide, .row = rows[i].weights};
            back[i] = rows[i].new_weights;
            rows[i].weights = rows[i].new_weights = wide;
        }
        pskv_kernels_widen_rows(self->kernels, spec->dtype, there, some, spec->count);
        step_rows(self, rows, some);
        store->overflowed |= pskv_kernels_round_rows(self->kernels, spec->dtype, back,
                                                     self->widened, salt, ids, some, spec->count);
    }
}

/* Updates the rows that the ids have. Moves the other ids and their totals to the front of both
 * lists, and returns their number. */
static size_t update_rows(const updating *self, uint64_t *ids, const void **totals, size_t count,
                          pskv_row_purpose purpose)
{
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    uint64_t found_ids[PSKV_ROWS_AT_ONCE], expired[PSKV_ROWS_AT_ONCE];
    size_t num_left = 0;
    for (size_t first = 0; first < count; first += PSKV_ROWS_AT_ONCE) {
        size_t some = PSKV_MIN(count - first, PSKV_ROWS_AT_ONCE), found = 0;
        size_t num_expired =
            pskv_rows_resolve(self->store, ids + first, some, purpose, rows, expired);
        /* Which ids have rows cannot be foreseen, so this takes no branch on it. */
        for (size_t i = 0; i < some; i++) {
            bool has_row = rows[i].weights;
            if (num_left > 0)
                rows[found] = rows[i];
            rows[found].scratch = self->scratch;
            rows[found].gradient = totals[num_left] = totals[first + i];
            found_ids[found] = ids[num_left] = ids[first + i];
            found += has_row;
            num_left += !has_row;
        }
        if (purpose != PSKV_ROWS_TO_NAME && self->widened)
            step_16_bit_rows(self, rows, found_ids, found);
        else if (purpose != PSKV_ROWS_TO_NAME)
            step_rows(self, rows, found);
        for (size_t i = 0; self->store->candidates.shards && i < num_expired; i++)
            pskv_life_delete(self->store, expired[i]);
    }
    return num_left;
}

/* For ids that have no row: counts them, and updates those that get one. */
static void admit_rows(const updating *self, uint64_t *ids, const void **totals, size_t count)
{
    pskv_life_make_way(self->store, count);
    for (size_t some; count > 0; count -= some, ids += some, totals += some) {
        some = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
        uint16_t places[PSKV_ROWS_AT_ONCE];
        size_t admitted = pskv_life_admit(self->store, self->kernels, ids, some, places);
        for (size_t i = 0; i < admitted; i++) {
            ids[i] = ids[places[i]];
            totals[i] = totals[places[i]];
        }
        update_rows(self, ids, totals, admitted, PSKV_ROWS_TO_UPDATE_NEW);
    }
}

/* The rows that are there come first, so that no new row evicts one that this update names. */
static void apply_totals(pskv_row_store *store, const pskv_kernels *kernels,
                         const pskv_optimizer *optimizer, const pskv_totals *all)
{
    const pskv_key_spec *spec = store->spec;
    size_t count = all->ids.count;
    updating self = {store, kernels, .scratch = all->buffer->data + count * all->stride};
    bool starts_momentum = store->optimizer.rule != optimizer->rule || !store->slot_bytes[0];
    if (!pskv_row_store_begin_update(store, optimizer)) {
        update_rows(&self, all->ids.ids, all->rows, count, PSKV_ROWS_TO_NAME);
        return;
    }
    pskv_life_fit(store);
    self.step = pskv_step_plan(optimizer, spec->dtype, store->steps, starts_momentum);
    /* As in PyTorch's SparseAdam, eps is added before the bias correction and not after it. */
    if (optimizer->rule == PSKV_RULE_ADAM || optimizer->rule == PSKV_RULE_ADAMW)
        self.step.optimizer.eps /= self.step.root_c2;
    alignas(PSKV_CACHE_LINE) uint8_t few[WIDENED_BYTES];
    if (pskv_key_has_16_bits(spec)) {
        self.most_widened = PSKV_MIN(PSKV_MAX(sizeof few / all->stride, 1), PSKV_ROWS_AT_ONCE);
        self.widened = all->stride <= sizeof few ? few : pskv_memory_new(1, all->stride);
    }
    count = update_rows(&self, all->ids.ids, all->rows, count, PSKV_ROWS_TO_UPDATE);
    admit_rows(&self, all->ids.ids, all->rows, count);
    if (self.widened != few)
        free(self.widened);
}

bool pskv_rows_update(pskv_row_store *store, const pskv_kernels *kernels, const pskv_update *update)
{
    const pskv_key_spec *spec = store->spec;
    pskv_totals all = {.stride = pskv_key_wide_row_bytes(spec),
                       .fills_slots = update->check_finite || changes_totals(spec, update)};
    bool has_memory = pskv_totals_make(&all, spec, kernels, &update->terms);
    bool finite = !has_memory || !update->check_finite ||
                  isfinite(pskv_kernels_max_abs(kernels, pskv_dtype_wide(spec->dtype),
                                                all.buffer->data, all.ids.count * spec->count));
    store->no_memory |= !has_memory;
    if (has_memory && finite) {
        store->overflowed =
            prepare(spec, kernels, update, all.buffer->data, all.ids.count * spec->count);
        apply_totals(store, kernels, update->optimizer, &all);
        pskv_expiry_advance(store, store->version + 1);
        pskv_expiry_keep_pace(store, all.ids.count);
    }
    pskv_totals_clear(&all);
    return finite;
}
