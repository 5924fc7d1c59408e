#include "server/table/sparse.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/id_set.h"
#include "common/tensor/dtype.h"
#include "server/table/initializer.h"

static uint64_t id_at(const void *ids, size_t index, size_t stride)
{
    uint64_t id;
    memcpy(&id, (const uint8_t *)ids + index * stride, sizeof id);
    return id;
}

static void look_ahead(const pskv_row_store *store, const void *ids, size_t index, size_t count,
                       bool with_state)
{
    if (index % PSKV_PREFETCH_ROWS == 0)
        pskv_row_store_prefetch(store, (const uint8_t *)ids + index * sizeof(uint64_t),
                                PSKV_MIN(count - index, PSKV_PREFETCH_ROWS), with_state);
}

void pskv_sparse_read(pskv_row_store *store, const uint8_t *ids, size_t count, bool create,
                      uint8_t *rows)
{
    for (size_t i = 0; i < count; i++, rows += store->row_bytes) {
        look_ahead(store, ids, i, count, false);
        uint64_t id = id_at(ids, i, sizeof id);
        uint32_t row = create ? pskv_row_store_use(store, id) : pskv_row_store_find(store, id);
        if (row == PSKV_NO_ROW)
            pskv_fill_row(store->spec, store->salt, id, rows);
        else
            memcpy(rows, pskv_row_store_value(store, row), store->row_bytes);
    }
}

void pskv_sparse_set(pskv_row_store *store, const uint8_t *records, size_t count)
{
    size_t record_bytes = pskv_key_record_bytes(store->spec);
    for (size_t i = 0; i < count; i++, records += record_bytes) {
        uint32_t row = pskv_row_store_use(store, id_at(records, 0, 0));
        if (row != PSKV_NO_ROW)
            memcpy(pskv_row_store_value(store, row), records + sizeof(uint64_t), store->row_bytes);
    }
}

size_t pskv_sparse_count(const pskv_terms *terms, size_t stride)
{
    size_t bytes = 0;
    for (size_t i = 0; i <= terms->count; i++)
        bytes += pskv_sparse_term(terms, i).size;
    return bytes / stride;
}

/* Leaves the total of id number n at `totals + n * stride`. */
static void combine(const pskv_key_spec *spec, const pskv_kernels *kernels, const pskv_terms *terms,
                    pskv_id_set *ids, uint8_t *totals, size_t stride)
{
    size_t record_bytes = pskv_key_record_bytes(spec);
    for (size_t i = 0; i <= terms->count; i++) {
        pskv_term term = pskv_sparse_term(terms, i);
        double weight = spec->reduce == PSKV_MEAN ? term.weight : 1;
        for (size_t offset = 0; offset < term.size; offset += record_bytes) {
            const uint8_t *record = (const uint8_t *)term.data + offset;
            const uint8_t *row = record + sizeof(uint64_t);
            uint32_t known = ids->count, number = pskv_id_set_add(ids, id_at(record, 0, 0));
            uint8_t *total = totals + number * stride;
            if (number == known)
                pskv_kernels_scale(kernels, spec->dtype, total, weight, row, spec->count);
            else
                pskv_kernels_combine(kernels, spec->dtype, total, 1, total, weight, row,
                                     spec->count);
        }
    }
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
        combine(spec, kernels, terms, &ids, records->data + sizeof(uint64_t), record_bytes);
        for (size_t i = 0; i < ids.count; i++)
            memcpy(records->data + i * record_bytes, &ids.ids[i], sizeof(uint64_t));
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

/* One accumulator for the whole row: the mean of its gradient's squares. `descent` is plain SGD,
 * and gets the row's rate. Returns whether the row overflowed, as pskv_kernels_step does. */
static bool step_rowwise(const pskv_key_spec *spec, const pskv_kernels *kernels,
                         const pskv_step *step, pskv_step *descent, const pskv_step_arrays *arrays,
                         void *gradient)
{
    void *accumulator = arrays->slots[0];
    const pskv_optimizer *optimizer = &step->optimizer;
    bool wide = spec->dtype == PSKV_FLOAT64;
    if (optimizer->weight_decay != 0)
        pskv_kernels_combine(kernels, spec->dtype, gradient, 1, gradient, optimizer->weight_decay,
                             arrays->weights, spec->count);
    double squares = 0;
    for (size_t i = 0; i < spec->count; i++) {
        double element = wide ? ((double *)gradient)[i] : ((float *)gradient)[i];
        squares += element * element;
    }
    double mean = squares / (double)spec->count;
    double total = wide ? (*(double *)accumulator += mean) : (*(float *)accumulator += (float)mean);
    if (!isfinite(total)) {
        memset(accumulator, 0, pskv_dtype_size(spec->dtype));
        return true;
    }
    double denominator = sqrt(total) + optimizer->eps;
    if (denominator == 0)
        return false;
    descent->rate = step->rate / denominator;
    return pskv_kernels_step(kernels, spec->dtype, descent, arrays, spec->count);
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
    pskv_step descent = {.optimizer.rule = PSKV_RULE_SGD, .largest = step.largest};
    pskv_step_arrays arrays = {.scratch = scratch};
    for (size_t i = 0; i < ids->count; i++) {
        look_ahead(store, ids->ids, i, ids->count, true);
        uint32_t row = pskv_row_store_use(store, ids->ids[i]);
        if (row == PSKV_NO_ROW || !pskv_row_store_state(store, row, arrays.slots))
            continue;
        void *gradient = gradients + i * store->row_bytes;
        arrays.gradient = gradient;
        arrays.weights = arrays.new_weights = pskv_row_store_value(store, row);
        if (optimizer->rule == PSKV_RULE_NONE || optimizer->rule == PSKV_RULE_ASSIGN)
            memcpy(arrays.new_weights, gradient, store->row_bytes);
        else if (optimizer->rule == PSKV_RULE_ROWWISE_ADAGRAD)
            store->overflowed |= step_rowwise(spec, kernels, &step, &descent, &arrays, gradient);
        else
            store->overflowed |=
                pskv_kernels_step(kernels, spec->dtype, &step, &arrays, spec->count);
    }
}

bool pskv_sparse_update(pskv_row_store *store, const pskv_kernels *kernels,
                        const pskv_update *update)
{
    const pskv_key_spec *spec = store->spec;
    size_t records = pskv_sparse_count(&update->terms, pskv_key_record_bytes(spec));
    pskv_id_set ids;
    /* The last row is scratch space. */
    uint8_t *totals =
        pskv_id_set_init(&ids, records) ? malloc((records + 1) * store->row_bytes) : NULL;
    bool finite = true;
    store->no_memory |= !totals;
    if (totals) {
        combine(spec, kernels, &update->terms, &ids, totals, store->row_bytes);
        size_t elements = ids.count * spec->count;
        finite = !update->check_finite ||
                 isfinite(pskv_kernels_max_abs(kernels, spec->dtype, totals, elements));
        if (finite) {
            store->overflowed = prepare(spec, kernels, update, totals, elements);
            update_rows(store, kernels, update->optimizer, &ids, totals,
                        totals + records * store->row_bytes);
        }
    }
    free(totals);
    pskv_id_set_clear(&ids);
    return finite;
}
