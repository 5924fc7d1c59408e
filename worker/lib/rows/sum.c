/* What is done with gradients once they are made: scaling and summing them for a push. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/rows/gradient.h"

uint64_t pskv_gradient_bytes(const pskv_gradient *gradient)
{
    uint64_t count = 0;
    for (uint32_t chunk = 0; gradient && chunk < gradient->spec->num_chunks; chunk++)
        count += gradient->chunks[chunk].count;
    return gradient ? count * gradient->record_bytes : 0;
}

int pskv_gradient_is_finite(const pskv_gradient *gradient)
{
    return !gradient || isfinite(gradient->largest);
}

void pskv_gradient_free(pskv_gradient *gradient)
{
    if (gradient)
        pskv_buffer_unref(gradient->buffer);
    free(gradient);
}

/* Returns the largest magnitude. */
static double scale_chunk(const pskv_gradient *gradient, uint32_t chunk, double scale)
{
    const pskv_key_spec *spec = gradient->spec;
    pskv_chunk_records records = gradient->chunks[chunk];
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    double largest = 0;
    for (size_t done = 0, count; done < records.count; done += count) {
        count = PSKV_MIN(records.count - done, PSKV_ROWS_AT_ONCE);
        for (size_t i = 0; i < count; i++) {
            uint8_t *row =
                records.data + (done + i) * gradient->record_bytes + pskv_key_id_bytes(spec);
            terms[i] = (pskv_row_term){row, row, .weight = scale};
        }
        largest = fmax(largest, pskv_kernels_add_rows(gradient->context.kernels, spec->dtype, terms,
                                                      count, spec->count));
    }
    return largest;
}

/* Takes over the records of the item's gradient, and scales them where they are. */
static pskv_gradient *take_scaled(const pskv_gradient_item *item)
{
    const pskv_key_spec *spec = item->gradient->spec;
    size_t bytes = sizeof(pskv_gradient) + spec->num_chunks * sizeof(pskv_chunk_records);
    pskv_gradient *taken = memcpy(pskv_memory_new(1, bytes), item->gradient, bytes);
    item->gradient->buffer = NULL;
    if (item->scale == 1)
        return taken;
    taken->largest = 0;
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++)
        taken->largest = fmax(taken->largest, scale_chunk(taken, chunk, item->scale));
    return taken;
}

/* Writes the rows of a 16-bit table's records as float32, and returns where they end. */
static uint8_t *unpack(const pskv_gradient *gradient, pskv_chunk_records records, uint8_t *to)
{
    const pskv_key_spec *spec = gradient->spec;
    const uint8_t *row = records.data + pskv_key_id_bytes(spec);
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (size_t left = records.count, count; left > 0; left -= count) {
        count = PSKV_MIN(left, PSKV_ROWS_AT_ONCE);
        for (size_t i = 0; i < count;
             i++, row += gradient->record_bytes, to += pskv_key_wide_row_bytes(spec))
            terms[i] = (pskv_row_term){to, row, .weight = 1};
        pskv_kernels_add_packed_rows(gradient->context.kernels, spec->dtype, terms, count,
                                     spec->count);
    }
    return to;
}

/* Each chunk of each gradient is a feature of a new lookup, whose gradient is the sum. */
static pskv_status add_up(const pskv_gradient_item *items, size_t count, const pskv_gradient *any,
                          pskv_gradient **sum, pskv_error *error)
{
    const pskv_key_spec *spec = any->spec;
    size_t record_bytes = any->record_bytes, most = count * spec->num_chunks, used = 0;
    size_t row_bytes = pskv_key_wide_row_bytes(spec), wide_bytes = 0;
    for (size_t i = 0; pskv_key_has_16_bits(spec) && i < count; i++)
        wide_bytes += pskv_gradient_bytes(items[i].gradient) / record_bytes * row_bytes;
    pskv_buffer *wide = pskv_buffer_new(wide_bytes);
    if (!wide)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to sum the gradients of table %s",
                         pskv_quote(spec->name).text);
    uint8_t *next = wide->data;
    pskv_id_list *lists = pskv_memory_new(most, sizeof *lists);
    pskv_bag_source *sources = pskv_memory_new(most, sizeof *sources);
    pskv_gradient **made = pskv_memory_new(most, sizeof(pskv_gradient *));
    for (const pskv_gradient_item *item = items; item < items + count; item++) {
        for (uint32_t chunk = 0; item->gradient && chunk < spec->num_chunks; chunk++, used++) {
            pskv_chunk_records own = item->gradient->chunks[chunk];
            lists[used] =
                (pskv_id_list){spec, 0, own.data, pskv_key_records(spec), .count = own.count};
            sources[used] =
                (pskv_bag_source){own.data + pskv_key_id_bytes(spec), record_bytes, item->scale};
            if (!pskv_key_has_16_bits(spec))
                continue;
            sources[used] = (pskv_bag_source){next, row_bytes, item->scale};
            next = unpack(item->gradient, own, next);
        }
    }
    pskv_lookup *lookup = NULL;
    pskv_status status = pskv_lookup_new(&any->context, lists, used, &lookup, error);
    if (status == PSKV_OK)
        status = pskv_gradients_new(lookup, sources, true, made, error);
    *sum = made[0];
    pskv_lookup_free(lookup);
    pskv_buffer_unref(wide);
    free((void *)made);
    free(sources);
    free(lists);
    return status;
}

pskv_status pskv_gradients_take_sum(const pskv_gradient_item *items, size_t count,
                                    pskv_gradient **sum, pskv_error *error)
{
    const pskv_gradient_item *last = NULL;
    size_t num_given = 0;
    for (size_t i = 0; i < count; i++) {
        num_given += items[i].gradient != NULL;
        last = items[i].gradient ? &items[i] : last;
    }
    if (!last ||
        (num_given == 1 && (last->scale == 1 || !pskv_key_has_16_bits(last->gradient->spec)))) {
        *sum = last ? take_scaled(last) : NULL;
        return PSKV_OK;
    }
    pskv_status status = add_up(items, count, last->gradient, sum, error);
    for (size_t i = 0; i < count && status == PSKV_OK; i++) {
        if (items[i].gradient) {
            pskv_buffer_unref(items[i].gradient->buffer);
            items[i].gradient->buffer = NULL;
        }
    }
    return status;
}
