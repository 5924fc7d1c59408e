#include "worker/lib/rows/gradient.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/rows/terms.h"

/* What is known of each place. */
enum {
    UNNAMED,
    NAMED, /* by a feature that has a gradient, so it gets a record */
    BEGUN  /* and that has its first term */
};

typedef struct scattering {
    const pskv_lookup *lookup;
    const pskv_gradient_source *sources;
    uint8_t **rows_of; /* for each place of the current table, its row in its record */
    pskv_term_list list;
} scattering;

static size_t index_of(const pskv_lookup *lookup, const pskv_lookup_feature *feature)
{
    return (size_t)(feature - lookup->features);
}

static size_t bytes_of_gradient(const pskv_key_spec *spec)
{
    return sizeof(pskv_gradient) + spec->num_chunks * sizeof(pskv_chunk_records);
}

static bool gets_gradient(const pskv_lookup_feature *feature, uint32_t place)
{
    return place != PSKV_NO_PLACE && place != feature->padding_place;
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
        names_all &= names && each->padding_place == PSKV_NO_PLACE && each->num_bags > 0;
    }
    if (!names_any)
        return NULL;
    memset(states, names_all ? NAMED : UNNAMED, table->count);
    for (const pskv_lookup_feature *each = table->features; each && !names_all; each = each->next)
        if (self->sources[index_of(self->lookup, each)].values && each->num_bags > 0)
            for (size_t i = 0; i < each->count; i++)
                if (gets_gradient(each, each->places[i]))
                    states[each->places[i]] = NAMED;
    pskv_gradient *gradient = pskv_memory_new(1, bytes_of_gradient(table->spec));
    gradient->spec = table->spec;
    gradient->context = self->lookup->context;
    for (uint32_t chunk = 0; chunk < table->spec->num_chunks; chunk++) {
        uint32_t start = table->starts[chunk], end = table->starts[chunk + 1], count = end - start;
        for (uint32_t place = start; !names_all && place < end; place++)
            count -= states[place] == UNNAMED;
        gradient->chunks[chunk].count = count;
    }
    return gradient;
}

/* False when memory is refused. */
static bool lay_out(const pskv_lookup *lookup, pskv_gradient *const *gradients)
{
    uint32_t num_partitions = lookup->context.num_partitions;
    size_t bytes = 0;
    for (size_t i = 0; i < lookup->num_features; i++)
        bytes += pskv_gradient_bytes(gradients[i]);
    pskv_buffer *buffer = pskv_pool_take(lookup->context.pool, bytes);
    if (!buffer)
        return false;
    uint8_t *next = buffer->data;
    for (uint32_t partition = 0; partition < num_partitions; partition++) {
        for (size_t i = 0; i < lookup->num_features; i++) {
            const pskv_key_spec *spec = lookup->features[i].table->spec;
            uint32_t chunk = pskv_key_first_chunk(spec, partition, num_partitions);
            for (; gradients[i] && chunk < spec->num_chunks; chunk += spec->spread) {
                gradients[i]->chunks[chunk].data = next;
                next += gradients[i]->chunks[chunk].count * pskv_key_record_bytes(spec);
            }
        }
    }
    for (size_t i = 0; i < lookup->num_features; i++)
        if (gradients[i])
            gradients[i]->buffer = pskv_buffer_ref(buffer);
    pskv_buffer_unref(buffer);
    return true;
}

static void start_records(const pskv_lookup_table *table, const pskv_gradient *gradient,
                          const uint8_t *states, uint8_t **rows_of)
{
    size_t record_bytes = pskv_key_record_bytes(table->spec);
    for (uint32_t chunk = 0, place = 0; chunk < table->spec->num_chunks; chunk++) {
        uint8_t *record = gradient->chunks[chunk].data;
        for (uint32_t end = table->starts[chunk + 1]; place < end; place++) {
            if (states[place] == UNNAMED)
                continue;
            memcpy(record, &table->ids[place], sizeof(uint64_t));
            rows_of[place] = record + sizeof(uint64_t);
            record += record_bytes;
        }
    }
}

static void add_term(scattering *self, uint8_t *states, uint32_t place, const void *row,
                     double weight)
{
    pskv_row_term term = {self->rows_of[place], row, weight, .adds = states[place] == BEGUN};
    states[place] = BEGUN;
    pskv_term_list_add(&self->list, term);
}

/* The gradients of a repeated id are summed in the caller's order. */
static void scatter(scattering *self, const pskv_lookup_feature *given, uint8_t *states)
{
    const pskv_lookup_feature feature = *given;
    pskv_gradient_source source = self->sources[index_of(self->lookup, given)];
    for (uint32_t bag = 0, i = 0; bag < feature.num_bags; bag++) {
        uint32_t end = pskv_bag_start(&feature, bag + 1);
        uint32_t divisor = pskv_bag_divisor(&feature, i, end);
        double scale = divisor > 1 ? source.scale / divisor : source.scale;
        for (; i < end; i++)
            if (gets_gradient(&feature, feature.places[i]))
                add_term(self, states, feature.places[i], source.values + bag * source.stride_bytes,
                         scale * pskv_id_weight(&feature, i));
    }
}

/* Each id gets its bag's gradient where it gave the maximum, and zeros elsewhere. `masked` has room
 * for `most` rows. */
static void scatter_to_winners(scattering *self, const pskv_lookup_feature *feature,
                               uint8_t *states, uint8_t *masked, size_t most)
{
    const pskv_key_spec *spec = feature->table->spec;
    pskv_gradient_source source = self->sources[index_of(self->lookup, feature)];
    size_t used = 0, row_bytes = pskv_key_row_bytes(spec);
    for (uint32_t bag = 0, i = 0; bag < feature->num_bags; bag++) {
        for (uint32_t end = pskv_bag_start(feature, bag + 1); i < end; i++) {
            if (!gets_gradient(feature, feature->places[i]))
                continue;
            uint8_t *row = masked + used * row_bytes;
            pskv_kernels_mask(self->list.kernels, spec->dtype, row,
                              source.values + bag * source.stride_bytes,
                              feature->winners + bag * spec->count, i, spec->count);
            add_term(self, states, feature->places[i], row, source.scale);
            used = (used + 1) % most;
            if (used == 0)
                pskv_term_list_flush(&self->list);
        }
    }
    pskv_term_list_flush(&self->list);
}

static void fill(scattering *self, const pskv_lookup_table *table, pskv_gradient *gradient,
                 uint8_t *states)
{
    size_t row_bytes = pskv_key_row_bytes(table->spec), most = (16 << 10) / row_bytes + 1;
    start_records(table, gradient, states, self->rows_of);
    pskv_term_list_start(&self->list, self->lookup->context.kernels, table->spec);
    for (const pskv_lookup_feature *each = table->features; each; each = each->next) {
        if (!self->sources[index_of(self->lookup, each)].values)
            continue;
        uint8_t *masked = each->winners ? pskv_memory_new(most, row_bytes) : NULL;
        if (masked)
            scatter_to_winners(self, each, states, masked, most);
        else
            scatter(self, each, states);
        free(masked);
    }
    pskv_term_list_flush(&self->list);
    gradient->largest = self->list.largest;
}

pskv_status pskv_gradients_new(const pskv_lookup *lookup, const pskv_gradient_source *sources,
                               pskv_gradient **gradients, pskv_error *error)
{
    const pskv_lookup_table *end = lookup->tables + lookup->num_tables, *table;
    size_t num_places = 0, most_places = 0;
    for (table = lookup->tables; table < end; table++) {
        num_places += table->count;
        most_places = PSKV_MAX(most_places, table->count);
    }
    pskv_gradient **made = pskv_memory_new(lookup->num_features, sizeof(pskv_gradient *));
    scattering self;
    self.lookup = lookup;
    self.sources = sources;
    self.rows_of = (uint8_t **)malloc(most_places * sizeof(uint8_t *) + num_places + 1);
    uint8_t *first = self.rows_of ? (uint8_t *)(self.rows_of + most_places) : NULL, *states = first;
    for (table = lookup->tables; first && table < end; states += table++->count)
        made[index_of(lookup, table->features)] = name_places(&self, table, states);
    bool has_room = first && lay_out(lookup, made);
    for (table = lookup->tables, states = first; has_room && table < end; states += table++->count)
        if (made[index_of(lookup, table->features)])
            fill(&self, table, made[index_of(lookup, table->features)], states);
    for (size_t i = 0; i < lookup->num_features; i++) {
        if (has_room)
            gradients[i] = made[i];
        else
            pskv_gradient_free(made[i]);
    }
    free((void *)self.rows_of);
    free((void *)made);
    return has_room ? PSKV_OK
                    : pskv_fail(error, PSKV_ERR_MEMORY, "no memory for the gradients of %zu rows",
                                num_places);
}

/* A weight's gradient is its id's row times the gradient of its bag. */
static void differentiate_weights(const pskv_lookup_feature *feature, const pskv_kernels *kernels,
                                  const pskv_gradient_source *source, uint8_t *out)
{
    const pskv_key_spec *spec = feature->table->spec;
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (uint32_t first = 0, bag = 0, count; first < feature->count; first += count) {
        count = PSKV_MIN(feature->count - first, PSKV_ROWS_AT_ONCE);
        for (uint32_t i = first; i < first + count; i++) {
            while (bag < feature->num_bags && i >= pskv_bag_start(feature, bag + 1))
                bag++;
            terms[i - first] = (pskv_row_term){0};
            if (bag < feature->num_bags && feature->places[i] != PSKV_NO_PLACE)
                terms[i - first] = (pskv_row_term){
                    feature->table->rows + feature->places[i] * pskv_key_row_bytes(spec),
                    source->values + bag * source->stride_bytes, .adds = true};
        }
        pskv_kernels_dot_rows(kernels, spec->dtype, out + first * pskv_dtype_size(spec->dtype),
                              terms, count, spec->count);
    }
}

pskv_status pskv_lookup_differentiate(const pskv_lookup *lookup, const pskv_bag_gradients *given,
                                      pskv_gradient **gradients, pskv_error *error)
{
    if (!lookup || (lookup->num_features > 0 && (!given || !gradients)))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the lookup or a list of gradients is NULL");
    pskv_gradient_source *sources = pskv_memory_new(lookup->num_features, sizeof *sources);
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < lookup->num_features && status == PSKV_OK; i++) {
        const pskv_key_spec *spec = lookup->features[i].table->spec;
        size_t stride = given[i].stride ? given[i].stride : spec->count;
        sources[i] =
            (pskv_gradient_source){given[i].values, stride * pskv_dtype_size(spec->dtype), 1};
        if (given[i].weights_out &&
            (!given[i].values || !lookup->features[i].weights || lookup->num_owed > 0))
            status = pskv_fail(error, PSKV_ERR_ARGUMENT,
                               "table %s: a gradient of weights needs values, and the weights and "
                               "rows that were pooled",
                               pskv_quote(spec->name).text);
    }
    if (status == PSKV_OK)
        status = pskv_gradients_new(lookup, sources, gradients, error);
    for (size_t i = 0; i < lookup->num_features && status == PSKV_OK; i++)
        if (given[i].weights_out)
            differentiate_weights(&lookup->features[i], lookup->context.kernels, &sources[i],
                                  given[i].weights_out);
    free(sources);
    return status;
}
