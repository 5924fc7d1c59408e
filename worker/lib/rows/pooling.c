/* pskv_lookup_pool: from a lookup's distinct rows to a row for each bag. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "worker/lib/rows/wide_rows.h"

static pskv_status check_offsets(const pskv_lookup_feature *feature, const pskv_bags *bags,
                                 pskv_error *error)
{
    const int64_t *offsets = bags->offsets;
    if (bags->count > 0 && offsets[0] != 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "offsets must start at 0, not at %" PRId64,
                         offsets[0]);
    for (size_t i = 1; i < bags->count; i++)
        if (offsets[i] < offsets[i - 1] || offsets[i] > feature->bags.count)
            return pskv_fail(error, PSKV_ERR_ARGUMENT,
                             "offsets must not fall, nor pass the %u ids, but offset %zu is "
                             "%" PRId64 " after %" PRId64,
                             feature->bags.count, i, offsets[i], offsets[i - 1]);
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
    if (bags->pooling == PSKV_POOL_NONE && (bags->offsets || bags->count != feature->bags.count))
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "without pooling there are no offsets, and a row for each of the %u ids",
                         feature->bags.count);
    if (bags->offsets)
        return check_offsets(feature, bags, error);
    if (bags->count > 0 && feature->bags.count % bags->count != 0)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "%u ids do not make %" PRIu64 " bags of one length: give offsets",
                         feature->bags.count, bags->count);
    return PSKV_OK;
}

/* False when memory is refused. */
static bool keep_bags(pskv_lookup_feature *feature, const pskv_bags *bags)
{
    const pskv_key_spec *spec = feature->table->spec;
    size_t weight_bytes = feature->bags.count * pskv_dtype_size(pskv_dtype_wide(spec->dtype));
    pskv_lookup_forget_bags(&feature->bags);
    if ((bags->offsets && !(feature->bags.starts = malloc((bags->count + 1) * sizeof(uint32_t)))) ||
        (bags->weights && !(feature->bags.weights = malloc(weight_bytes + 1))) ||
        (bags->pooling == PSKV_POOL_MAX &&
         !(feature->bags.winners = calloc(bags->count * spec->count + 1, sizeof(uint32_t))))) {
        pskv_lookup_forget_bags(&feature->bags);
        return false;
    }
    feature->bags.pooling = bags->pooling;
    feature->bags.num_bags = (uint32_t)bags->count;
    for (size_t i = 0; bags->offsets && i <= bags->count; i++)
        feature->bags.starts[i] =
            i < bags->count ? (uint32_t)bags->offsets[i] : feature->bags.count;
    if (bags->weights)
        memcpy(feature->bags.weights, bags->weights, weight_bytes);
    return true;
}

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
        pskv_phrase name = pskv_quote(lookup->features[i].table->spec->name);
        if (lookup->num_features > 1)
            pskv_error_prefix(error, "feature %zu (from 0), of table %s", i, name.text);
        else
            pskv_error_prefix(error, "table %s", name.text);
        return PSKV_ERR_ARGUMENT;
    }
    for (size_t i = 0; i < lookup->num_features; i++)
        if (!keep_bags(&lookup->features[i], &bags[i]))
            return pskv_fail(error, PSKV_ERR_MEMORY, "no memory for %" PRIu64 " bags",
                             bags[i].count);
    pskv_wide_rows wide;
    if (pskv_wide_rows_init(&wide, lookup, error) != PSKV_OK)
        return PSKV_ERR_MEMORY;
    for (size_t i = 0; i < lookup->num_features; i++) {
        const pskv_lookup_feature *feature = &lookup->features[i];
        const pskv_key_spec *spec = feature->table->spec;
        size_t stride = bags[i].stride ? bags[i].stride : spec->count;
        const void *const *rows = pskv_wide_rows_of(&wide, feature->table);
        /* They are read at random, and come faster in order. */
        size_t num_pointers = PSKV_MIN(feature->table->count, feature->bags.count);
        pskv_memory_prefetch((const void *)rows, num_pointers * sizeof(void *));
        pskv_kernels_pool(lookup->context.kernels, pskv_dtype_wide(spec->dtype), &feature->bags,
                          rows, bags[i].out, stride, spec->count);
    }
    pskv_wide_rows_clear(&wide);
    return PSKV_OK;
}
