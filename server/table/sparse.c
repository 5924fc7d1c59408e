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

/* Leaves the total of id number n at `totals + n * stride`. Returns whether all are finite. */
static bool combine(const pskv_key_spec *spec, const pskv_kernels *kernels, const pskv_terms *terms,
                    pskv_id_set *ids, uint8_t *totals, size_t stride)
{
    pskv_id_layout layout = pskv_key_records(spec);
    uint32_t numbers[PSKV_ROWS_AT_ONCE];
    pskv_row_term sums[PSKV_ROWS_AT_ONCE];
    bool finite = true;
    for (size_t t = 0; t <= terms->count; t++) {
        pskv_term term = pskv_sparse_term(terms, t);
        double weight = spec->reduce == PSKV_MEAN ? term.weight : 1;
        const uint8_t *record = term.data;
        for (size_t left = term.size / layout.stride, count; left > 0; left -= count) {
            uint32_t known = ids->count;
            count = PSKV_MIN(left, PSKV_ROWS_AT_ONCE);
            pskv_id_set_add_all(ids, record, layout, count, numbers);
            for (size_t i = 0; i < count; i++, record += layout.stride) {
                sums[i] = (pskv_row_term){totals + numbers[i] * stride, record + layout.id_bytes,
                                          weight, .adds = numbers[i] < known};
                known += !sums[i].adds;
            }
            if (isinf(pskv_kernels_add_rows(kernels, spec->dtype, sums, count, spec->count)))
                finite = false;
        }
    }
    return finite;
}

pskv_slice pskv_sparse_sum(const pskv_key_spec *spec, const pskv_kernels *kernels,
                           const pskv_terms *terms)
{
    size_t record_bytes = pskv_key_record_bytes(spec);
    size_t most = pskv_sparse_count(terms, record_bytes);
    pskv_id_set ids;
    pskv_buffer *records =
        pskv_id_set_init(&ids, most) ? pskv_buffer_new(most * record_bytes) : NULL;
    pskv_slice sum = {0};
    if (records) {
        combine(spec, kernels, terms, &ids, records->data + pskv_key_id_bytes(spec), record_bytes);
        for (size_t i = 0; i < ids.count; i++)
            pskv_id_put(records->data, pskv_key_records(spec), i, ids.ids[i]);
        sum = (pskv_slice){records, records->data, ids.count * record_bytes};
    }
    pskv_id_set_clear(&ids);
    return sum;
}

/* Returns whether rescaling overflowed. */
static bool prepare(const pskv_key_spec *spec, const pskv_kernels *kernels,
                    const pskv_update *update, void *totals, size_t elements)
{
    const pskv_optimizer *optimizer = update->optimizer;
    if (spec->reduce == PSKV_MEAN && update->total_weight != 1)
        pskv_kernels_divide(kernels, spec->dtype, totals, totals, update->total_weight, elements);
    bool overflowed =
        optimizer->rule != PSKV_RULE_NONE && optimizer->rescale != 1 &&
        pskv_kernels_rescale(kernels, spec->dtype, totals, optimizer->rescale, elements);
    if (optimizer->rule != PSKV_RULE_NONE && optimizer->clip != 0)
        pskv_kernels_clamp(kernels, spec->dtype, totals, totals, optimizer->clip, elements);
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
                        const pskv_optimizer *optimizer, const pskv_id_set *ids, uint8_t *gradients,
                        void *scratch)
{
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
            if (found < i)
                rows[found] = rows[i];
            rows[found].gradient = gradients + (first + i) * store->row_bytes;
            rows[found].scratch = scratch;
            found += rows[found].weights != NULL;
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
    size_t records = pskv_sparse_count(&update->terms, pskv_key_record_bytes(spec));
    pskv_id_set ids;
    /* The last row is scratch space. */
    pskv_buffer *totals =
        pskv_id_set_init(&ids, records) ? pskv_buffer_new((records + 1) * store->row_bytes) : NULL;
    bool finite = true;
    store->no_memory |= !totals;
    if (totals) {
        finite = combine(spec, kernels, &update->terms, &ids, totals->data, store->row_bytes) ||
                 !update->check_finite;
    }
    if (totals && finite) {
        store->overflowed = prepare(spec, kernels, update, totals->data, ids.count * spec->count);
        update_rows(store, kernels, update->optimizer, &ids, totals->data,
                    totals->data + records * store->row_bytes);
    }
    pskv_buffer_unref(totals);
    pskv_id_set_clear(&ids);
    return finite;
}
