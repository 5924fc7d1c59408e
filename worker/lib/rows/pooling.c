/* pskv_lookup_pool: from a lookup's distinct rows to a row for each bag. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "worker/lib/rows/terms.h"

static pskv_status check_offsets(const pskv_lookup_feature *feature, const pskv_bags *bags,
                                 pskv_error *error)
{
    const int64_t *offsets = bags->offsets;
    if (bags->count > 0 && offsets[0] != 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "offsets must start at 0, not at %" PRId64,
                         offsets[0]);
    for (size_t i = 1; i < bags->count; i++)
        if (offsets[i] < offsets[i - 1] || offsets[i] > feature->count)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "offsets must not fall, nor pass the %u ids, but offset %zu is "
                             "%" PRId64 " after %" PRId64,
                             feature->count, i, offsets[i], offsets[i - 1]);
    return PSKV_OK;
}

static pskv_status check_bags(const pskv_lookup_feature *feature, const pskv_bags *bags,
                              pskv_error *error)
{
    if (bags->pooling > PSKV_POOL_MAX)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "%u is no pooling", (unsigned)bags->pooling);
    if (bags->count > PSKV_MAX_IDS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a feature has at most 2^30 bags");
    if ((bags->count > 0 && !bags->out) ||
        (bags->stride > 0 && bags->stride < feature->table->spec->count))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "out is NULL, or its stride is less than dim");
    if (bags->weights && bags->pooling != PSKV_POOL_SUM)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "only a sum takes weights for its ids");
    if (bags->pooling == PSKV_POOL_NONE && (bags->offsets || bags->count != feature->count))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "without pooling there are no offsets, and a row for each of the %u ids",
                         feature->count);
    if (bags->offsets)
        return check_offsets(feature, bags, error);
    if (bags->count > 0 && feature->count % bags->count != 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%u ids do not make %" PRIu64 " bags of one length: give offsets",
                         feature->count, bags->count);
    return PSKV_OK;
}

/* False when memory is refused. */
static bool keep_bags(pskv_lookup_feature *feature, const pskv_bags *bags)
{
    const pskv_key_spec *spec = feature->table->spec;
    size_t weight_bytes = feature->count * pskv_dtype_size(spec->dtype);
    pskv_lookup_forget_bags(feature);
    if ((bags->offsets && !(feature->starts = malloc((bags->count + 1) * sizeof(uint32_t)))) ||
        (bags->weights && !(feature->weights = malloc(weight_bytes + 1))) ||
        (bags->pooling == PSKV_POOL_MAX &&
         !(feature->winners = calloc(bags->count * spec->count + 1, sizeof(uint32_t))))) {
        pskv_lookup_forget_bags(feature);
        return false;
    }
    feature->pooling = bags->pooling;
    feature->num_bags = (uint32_t)bags->count;
    for (size_t i = 0; bags->offsets && i <= bags->count; i++)
        feature->starts[i] = i < bags->count ? (uint32_t)bags->offsets[i] : feature->count;
    if (bags->weights)
        memcpy(feature->weights, bags->weights, weight_bytes);
    return true;
}

static void add_up(const pskv_lookup_feature *given, const pskv_kernels *kernels, uint8_t *out,
                   size_t stride_bytes)
{
    const pskv_lookup_feature feature = *given;
    const uint8_t *rows = feature.table->rows;
    size_t row_bytes = pskv_key_row_bytes(feature.table->spec);
    pskv_term_list list;
    pskv_term_list_start(&list, kernels, feature.table->spec);
    for (uint32_t bag = 0, i = 0; bag < feature.num_bags; bag++, out += stride_bytes) {
        uint32_t end = pskv_bag_start(&feature, bag + 1);
        bool has_begun = false;
        for (; i < end; i++) {
            if (feature.places[i] == PSKV_NO_PLACE)
                continue;
            pskv_term_list_add(&list, (pskv_row_term){out, rows + feature.places[i] * row_bytes,
                                                      pskv_id_weight(&feature, i),
                                                      .adds = has_begun});
            has_begun = true;
        }
        if (!has_begun)
            memset(out, 0, row_bytes);
    }
    pskv_term_list_flush(&list);
}

/* A mean is its sum divided, and so has the bits of PyTorch's. */
static void average(const pskv_lookup_feature *feature, const pskv_kernels *kernels, uint8_t *out,
                    size_t stride_bytes)
{
    const pskv_key_spec *spec = feature->table->spec;
    add_up(feature, kernels, out, stride_bytes);
    for (uint32_t bag = 0; bag < feature->num_bags; bag++, out += stride_bytes) {
        uint32_t divisor = pskv_bag_divisor(feature, pskv_bag_start(feature, bag),
                                            pskv_bag_start(feature, bag + 1));
        if (divisor > 1)
            pskv_kernels_divide(kernels, spec->dtype, out, out, divisor, spec->count);
    }
}

/* The kernel numbers its terms one after another, so padding ends a run of them. */
static void take_largest(const pskv_lookup_feature *feature, const pskv_kernels *kernels,
                         uint8_t *out, size_t stride_bytes)
{
    const pskv_key_spec *spec = feature->table->spec;
    size_t row_bytes = pskv_key_row_bytes(spec);
    pskv_row_term terms[PSKV_ROWS_AT_ONCE];
    for (uint32_t bag = 0, i = 0; bag < feature->num_bags; bag++, out += stride_bytes) {
        uint32_t end = pskv_bag_start(feature, bag + 1);
        bool has_begun = false;
        memset(out, 0, row_bytes);
        while (i < end) {
            uint32_t count = 0;
            for (; i < end && count < PSKV_ROWS_AT_ONCE && feature->places[i] != PSKV_NO_PLACE;
                 has_begun = true)
                terms[count++] = (pskv_row_term){
                    out, feature->table->rows + feature->places[i++] * row_bytes, .adds = has_begun};
            pskv_kernels_max_rows(kernels, spec->dtype, terms, count, spec->count,
                                  feature->winners + bag * spec->count, i - count);
            i += count == 0;
        }
    }
}

static void (*const poolers[])(const pskv_lookup_feature *, const pskv_kernels *, uint8_t *,
                               size_t) = {
    [PSKV_POOL_NONE] = add_up,
    [PSKV_POOL_SUM] = add_up,
    [PSKV_POOL_MEAN] = average,
    [PSKV_POOL_MAX] = take_largest,
};

pskv_status pskv_lookup_pool(pskv_lookup *lookup, const pskv_bags *bags, pskv_error *error)
{
    if (!lookup || (lookup->num_features > 0 && !bags))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the lookup or its bags are NULL");
    if (!lookup->was_pulled || lookup->num_owed > 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "the lookup has no rows yet: pull it, and wait for the ticket");
    for (size_t i = 0; i < lookup->num_features; i++) {
        if (check_bags(&lookup->features[i], &bags[i], error) == PSKV_OK)
            continue;
        pskv_error_prefix(error, "table %s",
                          pskv_quote(lookup->features[i].table->spec->name).text);
        return PSKV_ERR_ARGUMENT;
    }
    for (size_t i = 0; i < lookup->num_features; i++)
        if (!keep_bags(&lookup->features[i], &bags[i]))
            return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for %" PRIu64 " bags",
                             bags[i].count);
    for (size_t i = 0; i < lookup->num_features; i++) {
        const pskv_lookup_feature *feature = &lookup->features[i];
        const pskv_key_spec *spec = feature->table->spec;
        size_t stride = bags[i].stride ? bags[i].stride : spec->count;
        poolers[feature->pooling](feature, lookup->context.kernels, bags[i].out,
                                  stride * pskv_dtype_size(spec->dtype));
    }
    return PSKV_OK;
}
