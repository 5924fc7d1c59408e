#include "worker/lib/rows/gradient.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/rows/wide_rows.h"

/* Whether a feature that has a gradient names a place, which then gets a record. */
enum {
    UNNAMED,
    NAMED
};

typedef struct scattering {
    const pskv_lookup *lookup;
    const pskv_bag_source *sources;
    uint8_t **rows_of; /* for each place of the current table, where its sum is made */
    /* A 16-bit table's sums are made here, in the order of its records, and then packed. */
    pskv_buffer *wide;
    bool are_gradients;
} scattering;

static size_t index_of(const pskv_lookup *lookup, const pskv_lookup_feature *feature)
{
    return (size_t)(feature - lookup->features);
}

pskv_gradient *pskv_gradient_new(const pskv_key_spec *spec, const pskv_row_context *context,
                                 size_t record_bytes)
{
    pskv_gradient *gradient =
        pskv_memory_new(1, sizeof *gradient + spec->num_chunks * sizeof(pskv_chunk_records));
    gradient->spec = spec;
    gradient->context = *context;
    gradient->record_bytes = record_bytes;
    return gradient;
}

static bool gets_gradient(const pskv_lookup_feature *feature, uint32_t place)
{
    return place != PSKV_NO_PLACE && place != feature->bags.frozen_place;
}

/* Even a gradient of zeros would let weight decay move a row, so only those that are named get one.
 * Returns the table's gradient with its counts, or NULL if it has none. */
static pskv_gradient *name_places(const scattering *self, const pskv_lookup_table *table,
                                  uint8_t *states)
{
    bool names_any = false, names_all = true;
    for (const pskv_lookup_feature *each = table->features; each; each = each->next) {
        bool names = self->sources[index_of(self->lookup, each)].values;
        names_any |= names;
        names_all &= names && each->bags.frozen_place == PSKV_NO_PLACE && each->bags.num_bags > 0;
    }
    if (!names_any)
        return NULL;
    memset(states, names_all ? NAMED : UNNAMED, table->count);
    for (const pskv_lookup_feature *each = table->features; each && !names_all; each = each->next)
        if (self->sources[index_of(self->lookup, each)].values && each->bags.num_bags > 0)
            for (size_t i = 0; i < each->bags.count; i++)
                if (gets_gradient(each, each->bags.places[i]))
                    states[each->bags.places[i]] = NAMED;
    pskv_gradient *gradient =
        pskv_gradient_new(table->spec, &self->lookup->context, pskv_key_record_bytes(table->spec));
    for (uint32_t chunk = 0; chunk < table->spec->num_chunks; chunk++) {
        uint32_t start = table->starts[chunk], end = table->starts[chunk + 1], count = end - start;
        for (uint32_t place = start; !names_all && place < end; place++)
            count -= states[place] == UNNAMED;
        gradient->chunks[chunk].count = count;
    }
    return gradient;
}

/* Gives records to gradients that have their counts; any may be NULL. False when memory is refused.
 */
static bool lay_out(const pskv_row_context *context, pskv_gradient *const *gradients, size_t count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pskv_gradient_bytes(gradients[i]);
    pskv_buffer *buffer = pskv_pool_take(context->pool, bytes);
    if (!buffer)
        return false;
    uint8_t *next = buffer->data;
    for (uint32_t partition = 0; partition < context->num_partitions; partition++) {
        for (pskv_gradient *const *each = gradients; each < gradients + count; each++) {
            if (!*each)
                continue;
            const pskv_key_spec *spec = (*each)->spec;
            uint32_t chunk = pskv_key_first_chunk(spec, partition, context->num_partitions);
            for (; chunk < spec->num_chunks; chunk += spec->spread) {
                (*each)->chunks[chunk].data = next;
                next += (*each)->chunks[chunk].count * (*each)->record_bytes;
            }
        }
    }
    for (size_t i = 0; i < count; i++)
        if (gradients[i])
            gradients[i]->buffer = pskv_buffer_ref(buffer);
    pskv_buffer_unref(buffer);
    return true;
}

static void start_records(const scattering *self, const pskv_lookup_table *table,
                          const pskv_gradient *gradient, const uint8_t *states)
{
    pskv_id_layout layout = pskv_key_records(table->spec), query = pskv_key_query(table->spec);
    uint8_t **rows_of = self->rows_of;
    uint8_t *wide = pskv_key_has_16_bits(table->spec) ? self->wide->data : NULL;
    size_t wide_bytes = pskv_key_wide_row_bytes(table->spec), made = 0;
    for (uint32_t chunk = 0, place = 0; chunk < table->spec->num_chunks; chunk++) {
        uint8_t *record = gradient->chunks[chunk].data;
        for (uint32_t end = table->starts[chunk + 1]; place < end; place++) {
            if (states[place] == UNNAMED)
                continue;
            pskv_memory_prefetch_next_page(record);
            pskv_id_put(record, layout, 0, pskv_id_at(table->ids, query, place));
            rows_of[place] = wide ? wide + made++ * wide_bytes : record + layout.id_bytes;
            record += layout.stride;
        }
    }
}

static void pack(const scattering *self, const pskv_gradient *gradient)
{
    const pskv_key_spec *spec = gradient->spec;
    const uint8_t *wide = self->wide->data;
    for (uint32_t chunk = 0; chunk < spec->num_chunks; chunk++) {
        pskv_chunk_records records = gradient->chunks[chunk];
        pskv_kernels_pack_rows(gradient->context.kernels, spec->dtype,
                               records.data + pskv_key_id_bytes(spec), gradient->record_bytes, wide,
                               records.count, spec->count, self->are_gradients);
        wide += records.count * pskv_key_wide_row_bytes(spec);
    }
}

static void fill(const scattering *self, const pskv_lookup_table *table, pskv_gradient *gradient,
                 uint8_t *states)
{
    const pskv_key_spec *spec = table->spec;
    start_records(self, table, gradient, states);
    pskv_bag_sums sums = {self->rows_of, .begun = memset(states, 0, table->count)};
    for (const pskv_lookup_feature *each = table->features; each; each = each->next) {
        const pskv_bag_source *source = &self->sources[index_of(self->lookup, each)];
        if (!source->values)
            continue;
        sums.scratch =
            each->bags.winners ? pskv_memory_new(1, pskv_key_wide_row_bytes(spec)) : NULL;
        double largest =
            pskv_kernels_scatter(self->lookup->context.kernels, pskv_dtype_wide(spec->dtype),
                                 &each->bags, &sums, source, spec->count);
        gradient->largest = fmax(gradient->largest, largest);
        free(sums.scratch);
    }
    if (pskv_key_has_16_bits(spec))
        pack(self, gradient);
}

pskv_status pskv_gradients_new(const pskv_lookup *lookup, const pskv_bag_source *sources,
                               bool are_gradients, pskv_gradient **gradients, pskv_error *error)
{
    const pskv_lookup_table *end = lookup->tables + lookup->num_tables, *table;
    size_t num_places = 0, most_places = 0, wide_bytes = 0;
    for (table = lookup->tables; table < end; table++) {
        num_places += table->count;
        most_places = PSKV_MAX(most_places, table->count);
        if (pskv_key_has_16_bits(table->spec))
            wide_bytes = PSKV_MAX(wide_bytes, table->count * pskv_key_wide_row_bytes(table->spec));
    }
    pskv_gradient **made = pskv_memory_new(lookup->num_features, sizeof(pskv_gradient *));
    scattering self = {lookup, sources, .wide = pskv_buffer_new(wide_bytes), are_gradients};
    self.rows_of = (uint8_t **)malloc(most_places * sizeof(uint8_t *) + num_places + 1);
    uint8_t *first = self.rows_of ? (uint8_t *)(self.rows_of + most_places) : NULL, *states = first;
    for (table = lookup->tables; first && table < end; states += table++->count)
        made[index_of(lookup, table->features)] = name_places(&self, table, states);
    bool has_room = first && self.wide && lay_out(&lookup->context, made, lookup->num_features);
    for (table = lookup->tables, states = first; has_room && table < end; states += table++->count)
        if (made[index_of(lookup, table->features)])
            fill(&self, table, made[index_of(lookup, table->features)], states);
    for (size_t i = 0; i < lookup->num_features; i++) {
        if (has_room)
            gradients[i] = made[i];
        else
            pskv_gradient_free(made[i]);
    }
    pskv_buffer_unref(self.wide);
    free((void *)self.rows_of);
    free((void *)made);
    return has_room ? PSKV_OK
                    : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the gradients of %zu rows",
                                num_places);
}

static pskv_status differentiate_weights(const pskv_lookup *lookup, const pskv_bag_gradients *given,
                                         const pskv_bag_source *sources, pskv_error *error)
{
    pskv_wide_rows wide = {0};
    for (size_t i = 0; i < lookup->num_features; i++) {
        const pskv_lookup_table *table = lookup->features[i].table;
        if (!given[i].weights_out)
            continue;
        if (!wide.lookup && pskv_wide_rows_init(&wide, lookup, error) != PSKV_OK)
            return PSKV_ERR_MEMORY;
        pskv_kernels_dot_bags(lookup->context.kernels, pskv_dtype_wide(table->spec->dtype),
                              &lookup->features[i].bags, pskv_wide_rows_of(&wide, table),
                              &sources[i], given[i].weights_out, table->spec->count);
    }
    pskv_wide_rows_clear(&wide);
    return PSKV_OK;
}

pskv_status pskv_lookup_differentiate(const pskv_lookup *lookup, const pskv_bag_gradients *given,
                                      pskv_gradient **gradients, pskv_error *error)
{
    if (!lookup || (lookup->num_features > 0 && (!given || !gradients)))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the lookup or a list of gradients is NULL");
    pskv_bag_source *sources = pskv_memory_new(lookup->num_features, sizeof *sources);
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < lookup->num_features && status == PSKV_OK; i++) {
        const pskv_key_spec *spec = lookup->features[i].table->spec;
        size_t stride = given[i].stride ? given[i].stride : spec->count;
        sources[i] = (pskv_bag_source){given[i].values,
                                       stride * pskv_dtype_size(pskv_dtype_wide(spec->dtype)), 1};
        if (given[i].weights_out &&
            (!given[i].values || !lookup->features[i].bags.weights || lookup->num_owed > 0))
            status = pskv_fail(error, PSKV_ERR_ARGUMENT,
                               "table %s: a gradient of weights needs values, and the weights and "
                               "rows that were pooled",
                               pskv_quote(spec->name).text);
    }
    if (status == PSKV_OK)
        status = differentiate_weights(lookup, given, sources, error);
    if (status == PSKV_OK)
        status = pskv_gradients_new(lookup, sources, true, gradients, error);
    free(sources);
    return status;
}
