/* pskv: a batch's features, from their ids to their gradients. Include pskv.h, which includes this
 * file and states the conventions.
 *
 * A lookup makes the ids of many tables distinct, once. It is pulled, pooled into the model's
 * input, and turns that input's gradient into a gradient for each table. One exchange pushes those
 * and pulls the next lookup. Lookups and gradients may be freed at any time, even after their
 * store; no call may overlap one that changes or frees the same object.
 */
#ifndef PSKV_LOOKUP_H
#define PSKV_LOOKUP_H

#ifndef PSKV_H
#error "include pskv.h rather than pskv_lookup.h"
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pskv_lookup pskv_lookup;
typedef struct pskv_gradient pskv_gradient;

/* What becomes of a feature's padding id. */
typedef enum pskv_padding {
    PSKV_PADDING_NONE = 0,
    PSKV_PADDING_SKIPPED = 1, /* it is in no bag, and by itself reads as zeros */
    PSKV_PADDING_FROZEN = 2   /* it is read like any other, but gets no gradient */
} pskv_padding;

/* Ids in any order, repeated or none. Features may share a table. */
typedef struct pskv_feature {
    const char *key;
    uint64_t count;
    const uint64_t *ids;
    pskv_padding padding;
    uint64_t padding_id;
    int no_create; /* as in pskv_call_options, if all the table's features say so */
} pskv_feature;

/* Keeps nothing of `features`. A table takes at most 2^30 ids. */
PSKV_API pskv_status pskv_lookup_create(pskv_store *store, const pskv_feature *features,
                                        uint64_t num_features, pskv_lookup **lookup,
                                        pskv_error *error);
/* Whether it was made of these keys, ids and paddings. */
PSKV_API int pskv_lookup_matches(const pskv_lookup *lookup, const pskv_feature *features,
                                 uint64_t num_features);
/* The elements in a row of a feature's table; 0 if there is no such feature. `*dtype` is that of
 * its results, weights and gradients: the table's, or float32 if that has 16 bits. */
PSKV_API uint32_t pskv_lookup_dim(const pskv_lookup *lookup, uint64_t feature, pskv_dtype *dtype);
/* Does nothing for NULL. A pull that is under way goes on. */
PSKV_API void pskv_lookup_free(pskv_lookup *lookup);

typedef enum pskv_pooling {
    PSKV_POOL_NONE = 0, /* each id has a row of the result */
    PSKV_POOL_SUM = 1,
    PSKV_POOL_MEAN = 2,
    PSKV_POOL_MAX = 3
} pskv_pooling;

/* How one feature's rows become its result, whose dtype and dim are pskv_lookup_dim's. A bag is a
 * run of the feature's ids, and an empty one gives zeros. */
typedef struct pskv_bags {
    pskv_pooling pooling;
    uint64_t count;         /* of bags, or without pooling of ids: the rows of the result */
    const int64_t *offsets; /* where each bag starts, from 0; NULL if all are equally long */
    const void *weights;    /* one for each id of a sum; or NULL */
    void *out;
    uint64_t stride; /* elements from one row of `out` to the next; 0 is dim */
} pskv_bags;

/* Takes bags for each feature, once the lookup's pull is done. It keeps a copy of their offsets and
 * weights. Nothing is written if any is refused. */
PSKV_API pskv_status pskv_lookup_pool(pskv_lookup *lookup, const pskv_bags *bags,
                                      pskv_error *error);

/* The gradient of one feature's result. */
typedef struct pskv_bag_gradients {
    const void *values; /* NULL if there is none: the feature then names no rows */
    uint64_t stride;
    void *weights_out; /* gets the gradient of each of the bags' weights; or NULL */
} pskv_bag_gradients;

/* Takes an entry for each feature, as they were last pooled; or if never, a row for each id. Each
 * table's gradient, which the caller frees, goes to the place in `gradients` of its first feature.
 * The other places get NULL, as does that of a table none of whose features has values. */
PSKV_API pskv_status pskv_lookup_differentiate(const pskv_lookup *lookup,
                                               const pskv_bag_gradients *given,
                                               pskv_gradient **gradients, pskv_error *error);
PSKV_API int pskv_gradient_is_finite(const pskv_gradient *gradient);
/* Does nothing for NULL. A push that is under way goes on. */
PSKV_API void pskv_gradient_free(pskv_gradient *gradient);

/* Neighbours with one key are summed, and are one push. */
typedef struct pskv_gradient_item {
    const char *key;
    pskv_gradient *gradient; /* NULL for no rows. It can be pushed only once */
    double scale;            /* multiplies it; 0 is refused */
} pskv_gradient_item;

/* Like pskv_push_rows_async and then pskv_pull_rows_async, with one ticket. Either list may be
 * empty. A table's push carries its first pull, whose rows come back with the push's answer. */
PSKV_API pskv_status pskv_exchange_rows_async(pskv_store *store, const pskv_gradient_item *pushes,
                                              uint64_t num_pushes, pskv_lookup *const *pulls,
                                              uint64_t num_pulls, const pskv_call_options *options,
                                              pskv_ticket *ticket, pskv_error *error);

#ifdef __cplusplus
}
#endif

#endif
