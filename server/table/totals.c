#include "server/table/totals.h"

#include "common/base/memory.h"

/* With `index` 0 the partial sum, which may be empty, and then each of the list. */
static pskv_term term_at(const pskv_terms *terms, size_t index)
{
    return index ? terms->list[index - 1]
                 : (pskv_term){terms->partial.data, .weight = 1, .size = terms->partial.size};
}

static pskv_id_layout layout_at(const pskv_key_spec *spec, size_t index)
{
    return index ? pskv_key_records(spec) : pskv_key_wide_records(spec);
}

void pskv_totals_clear(pskv_totals *self)
{
    pskv_buffer_unref(self->buffer);
}

/* Lists the additions for `count` records, and returns their number. Whether an id has come before
 * cannot be foreseen, so this takes no branch on it. */
static size_t list_sums(pskv_totals *self, const pskv_key_spec *spec, const uint8_t *record,
                        pskv_id_layout layout, size_t count, double weight, pskv_row_term *sums)
{
    uint32_t numbers[PSKV_ROWS_AT_ONCE], known = self->ids.count;
    pskv_id_set_add_all(&self->ids, record, layout, count, numbers);
    const size_t stride = self->stride;
    uint8_t *slots = self->buffer->data + stride - pskv_key_wide_row_bytes(spec);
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

static void add_term(pskv_totals *self, const pskv_key_spec *spec, const pskv_kernels *kernels,
                     const pskv_terms *terms, size_t index)
{
    pskv_term term = term_at(terms, index);
    pskv_id_layout layout = layout_at(spec, index);
    double weight = spec->reduce == PSKV_MEAN ? term.weight : 1;
    pskv_row_term sums[2 * PSKV_ROWS_AT_ONCE];
    const uint8_t *record = term.data;
    for (size_t left = term.size / layout.stride, count; left > 0; left -= count) {
        count = PSKV_MIN(left, PSKV_ROWS_AT_ONCE);
        size_t num_sums = list_sums(self, spec, record, layout, count, weight, sums);
        if (index > 0 && pskv_key_has_16_bits(spec))
            pskv_kernels_add_packed_rows(kernels, spec->dtype, sums, num_sums, spec->count);
        else
            pskv_kernels_add_rows(kernels, pskv_dtype_wide(spec->dtype), sums, num_sums,
                                  spec->count);
        record += count * layout.stride;
    }
}

bool pskv_totals_make(pskv_totals *self, const pskv_key_spec *spec, const pskv_kernels *kernels,
                      const pskv_terms *terms)
{
    size_t most = 0;
    for (size_t i = 0; i <= terms->count; i++)
        most += term_at(terms, i).size / layout_at(spec, i).stride;
    /* All is in one allocation, as a server's threads wait for each other at malloc's lock. */
    size_t slots_bytes = ((most + 1) * self->stride + sizeof(uint64_t)) & -sizeof(uint64_t);
    size_t rows_bytes = (most + 1) * sizeof(uint64_t);
    if (most > PSKV_MAX_IDS ||
        !(self->buffer = pskv_buffer_new(slots_bytes + rows_bytes + pskv_id_set_bytes(most))))
        return false;
    self->rows = (const void **)(self->buffer->data + slots_bytes);
    pskv_id_set_init_in(&self->ids, self->buffer->data + slots_bytes + rows_bytes, most);
    self->fills_slots |= pskv_key_has_16_bits(spec);
    for (size_t i = 0; i <= terms->count; i++)
        add_term(self, spec, kernels, terms, i);
    return true;
}

pskv_slice pskv_totals_partial_sum(const pskv_key_spec *spec, const pskv_kernels *kernels,
                                   const pskv_terms *terms)
{
    pskv_id_layout layout = pskv_key_wide_records(spec);
    pskv_totals all = {.stride = layout.stride, .fills_slots = true};
    pskv_slice sum = {0};
    if (pskv_totals_make(&all, spec, kernels, terms)) {
        for (size_t i = 0; i < all.ids.count; i++)
            pskv_id_put(all.buffer->data, layout, i, all.ids.ids[i]);
        sum =
            (pskv_slice){pskv_buffer_ref(all.buffer), all.buffer->data, all.ids.count * all.stride};
    }
    pskv_totals_clear(&all);
    return sum;
}
