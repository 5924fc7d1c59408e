#include "server/table/sparse.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/tensor/dtype.h"
#include "server/table/initializer.h"
#include "server/table/resolve.h"

void pskv_sparse_read(pskv_row_store *store, const pskv_kernels *kernels, const uint8_t *ids,
                      size_t count, bool create, uint8_t *out)
{
    const pskv_key_spec *spec = store->spec;
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    pskv_row_term copies[PSKV_ROWS_AT_ONCE];
    pskv_id_layout query = pskv_key_query(spec);
    uint64_t some[PSKV_ROWS_AT_ONCE];
    for (size_t done; count > 0; count -= done, ids += done * query.stride) {
        done = PSKV_MIN(count, PSKV_ROWS_AT_ONCE);
        for (size_t i = 0; i < done; i++)
            some[i] = pskv_id_at(ids, query, i);
        done = pskv_rows_resolve(store, some, done, create ? PSKV_ROWS_TO_READ : PSKV_ROWS_TO_PEEK,
                                 rows);
        size_t found = 0;
        for (size_t i = 0; i < done; i++, out += store->row_bytes) {
            if (rows[i].weights)
                copies[found++] = (pskv_row_term){out, .row = rows[i].weights};
            else
                pskv_fill_row(spec, store->salt, pskv_id_at(ids, query, i), out);
        }
        pskv_kernels_copy_rows(kernels, spec->dtype, copies, found, spec->count);
    }
}

void pskv_sparse_set(pskv_row_store *store, const uint8_t *records, size_t count)
{
    pskv_id_layout layout = pskv_key_records(store->spec);
    for (size_t i = 0; i < count; i++, records += layout.stride) {
        uint32_t row = pskv_row_store_use(store, pskv_id_at(records, layout, 0));
        if (row != PSKV_NO_ROW)
            memcpy(pskv_row_store_value(store, row), records + layout.id_bytes, store->row_bytes);
    }
}

size_t pskv_sparse_count(const pskv_terms *terms, size_t stride)
{
    size_t bytes = 0;
    for (size_t i = 0; i <= terms->count; i++)
        bytes += pskv_sparse_term(terms, i).size;
    return bytes / stride;
}

/* The total of each distinct id of some terms. */
typedef struct totals {
    pskv_id_set ids;
    pskv_buffer *buffer; /* with a slot for each id by its number, of `stride` bytes, and a spare */
    size_t stride;
    const void **rows; /* where each total is: in its slot, or in its only record */
    bool fills_slots;  /* even for an id with one record */
} totals;

/* False when memory is refused. Either way, call clear_totals. */
static bool start_totals(totals *self, const pskv_key_spec *spec, const pskv_terms *terms)
{
    size_t most = pskv_sparse_count(terms, pskv_key_record_bytes(spec));
    if (pskv_id_set_init(&self->ids, most) &&
        (self->rows = (const void **)malloc((most + 1) * sizeof *self->rows)))
        self->buffer = pskv_buffer_new((most + 1) * self->stride);
    return self->buffer;
}

static void clear_totals(totals *self)
{
    pskv_id_set_clear(&self->ids);
    pskv_buffer_unref(self->buffer);
    free((void *)self->rows);
}

/* Lists the additions for `count` records, and returns their number. Whether an id has come before
 * cannot be foreseen, so this takes no branch on it. */
static size_t list_sums(totals *self, const pskv_key_spec *spec, const uint8_t *record,
                        size_t count, double weight, pskv_row_term *sums)
{
    pskv_id_layout layout = pskv_key_records(spec);
    uint32_t numbers[PSKV_ROWS_AT_ONCE], known = self->ids.count;
    pskv_id_set_add_all(&self->ids, record, layout, count, numbers);
    const size_t stride = self->stride;
    uint8_t *slots = self->buffer->data + stride - pskv_key_row_bytes(spec);
    bool may_stay = !self->fills_slots && weight == 1;
    pskv_row_term *next = sums;
    for (size_t i = 0; i < count; i++, record += layout.stride) {
        const void **total = &self->rows[numbers[i]], *row = record + layout.id_bytes;
        void *slot = slots + numbers[i] * stride;
        bool adds = numbers[i] < known;
        self->rows[known] = may_stay ? row : slot;
        known += !adds;
        *next = (pskv_row_term){slot, *total, 1, .adds = false};
        next += adds & (*total != slot);
        *next = (pskv_row_term){slot, row, weight, adds};
        next += adds | !may_stay;
        *total = (const void *[]){*total, slot}[adds];
    }
    return (size_t)(next - sums);
}

/* Returns whether all that it has put in slots is finite. */
static bool combine(totals *self, const pskv_key_spec *spec, const pskv_kernels *kernels,
                    const pskv_terms *terms)
{
    size_t record_bytes = pskv_key_record_bytes(spec);
    pskv_row_term sums[2 * PSKV_ROWS_AT_ONCE];
    bool finite = true;
    for (size_t t = 0; t <= terms->count; t++) {
        pskv_term term = pskv_sparse_term(terms, t);
        double weight = spec->reduce == PSKV_MEAN ? term.weight : 1;
        const uint8_t *record = term.data;
        for (size_t left = term.size / record_bytes, count; left > 0; left -= count) {
            count = PSKV_MIN(left, PSKV_ROWS_AT_ONCE);
            size_t num_sums = list_sums(self, spec, record, count, weight, sums);
            if (isinf(pskv_kernels_add_rows(kernels, spec->dtype, sums, num_sums, spec->count)))
                finite = false;
            record += count * record_bytes;
        }
    }
    return finite;
}

pskv_slice pskv_sparse_sum(const pskv_key_spec *spec, const pskv_kernels *kernels,
                           const pskv_terms *terms)
{
    totals all = {.stride = pskv_key_record_bytes(spec), .fills_slots = true};
    pskv_slice sum = {0};
    if (start_totals(&all, spec, terms)) {
        combine(&all, spec, kernels, terms);
        for (size_t i = 0; i < all.ids.count; i++)
            pskv_id_put(all.buffer->data, pskv_key_records(spec), i, all.ids.ids[i]);
        sum =
            (pskv_slice){pskv_buffer_ref(all.buffer), all.buffer->data, all.ids.count * all.stride};
    }
    clear_totals(&all);
    return sum;
}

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
    if (spec->reduce == PSKV_MEAN && update->total_weight != 1)
        pskv_kernels_divide(kernels, spec->dtype, slots, slots, update->total_weight, elements);
    bool overflowed =
        optimizer->rule != PSKV_RULE_NONE && optimizer->rescale != 1 &&
        pskv_kernels_rescale(kernels, spec->dtype, slots, optimizer->rescale, elements);
    if (optimizer->rule != PSKV_RULE_NONE && optimizer->clip != 0)
        pskv_kernels_clamp(kernels, spec->dtype, slots, slots, optimizer->clip, elements);
    return overflowed;
}

static void assign_rows(const pskv_key_spec *spec, const pskv_kernels *kernels,
                        const pskv_step_arrays *rows, size_t count)
{
    pskv_row_term copies[PSKV_ROWS_AT_ONCE];
    for (size_t i = 0; i < count; i++)
        copies[i] = (pskv_row_term){rows[i].new_weights, .row = rows[i].gradient};
    pskv_kernels_copy_rows(kernels, spec->dtype, copies, count, spec->count);
}

static void update_rows(pskv_row_store *store, const pskv_kernels *kernels,
                        const pskv_optimizer *optimizer, const totals *all)
{
    const pskv_id_set *ids = &all->ids;
    void *scratch = all->buffer->data + ids->count * all->stride;
    const pskv_key_spec *spec = store->spec;
    bool starts_momentum = store->optimizer.rule != optimizer->rule || !store->slot_bytes[0];
    if (!pskv_row_store_begin_update(store, optimizer))
        return;
    pskv_step step = pskv_step_plan(optimizer, spec->dtype, store->steps, starts_momentum);
    /* As in PyTorch's SparseAdam, eps is added before the bias correction and not after it. */
    if (optimizer->rule == PSKV_RULE_ADAM || optimizer->rule == PSKV_RULE_ADAMW)
        step.optimizer.eps /= step.root_c2;
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    for (size_t first = 0, done; first < ids->count; first += done) {
        done = pskv_rows_resolve(store, ids->ids + first, ids->count - first, PSKV_ROWS_TO_UPDATE,
                                 rows);
        size_t found = 0;
        for (size_t i = 0; i < done; i++) {
            if (!rows[i].weights)
                continue;
            if (found < i)
                rows[found] = rows[i];
            rows[found].gradient = all->rows[first + i];
            rows[found++].scratch = scratch;
        }
        if (optimizer->rule == PSKV_RULE_NONE || optimizer->rule == PSKV_RULE_ASSIGN)
            assign_rows(spec, kernels, rows, found);
        else
            store->overflowed |=
                pskv_kernels_step_rows(kernels, spec->dtype, &step, rows, found, spec->count);
    }
}

bool pskv_sparse_update(pskv_row_store *store, const pskv_kernels *kernels,
                        const pskv_update *update)
{
    const pskv_key_spec *spec = store->spec;
    totals all = {.stride = store->row_bytes,
                  .fills_slots = update->check_finite || changes_totals(spec, update)};
    bool has_memory = start_totals(&all, spec, &update->terms);
    bool finite =
        !has_memory || combine(&all, spec, kernels, &update->terms) || !update->check_finite;
    store->no_memory |= !has_memory;
    if (has_memory && finite) {
        store->overflowed =
            prepare(spec, kernels, update, all.buffer->data, all.ids.count * spec->count);
        update_rows(store, kernels, update->optimizer, &all);
    }
    clear_totals(&all);
    return finite;
}
