/* The arithmetic of a dense key: combining pushes, and applying the result to a chunk. */
#pragma once

#include "server/store/store.h"

/* `partial`, then each term in order. The bits do not depend on how the terms were divided
 * between earlier folds and this sum. There is a partial sum, or at least one term. */
typedef struct pskv_sum {
    const pskv_kernels *kernels;
    pskv_dtype dtype;
    pskv_coding coding; /* of the terms */
    size_t count;       /* elements */
    bool weighted;
    const void *partial; /* from an earlier fold, in the wide dtype; or NULL */
    const pskv_term *terms;
    size_t num_terms;
} pskv_sum;

/* What a chunk's rule remembers between updates. Start from zeroes. */
typedef struct pskv_update_state {
    pskv_rule rule;
    uint64_t steps;               /* updates under this rule */
    void *master;                 /* float32 weights of a 16-bit key */
    void *slots[PSKV_STEP_SLOTS]; /* in the wide dtype, each allocated when first needed */
    size_t bytes;                 /* allocated for all of them */
    bool overflowed;              /* the last update left out an element, to keep it finite */
} pskv_update_state;

/* Writes the sum to `partial` in the wide dtype. It may be the sum's own partial. */
void pskv_update_fold(const pskv_sum *sum, void *partial);

/* Whether the terms are finite, and their sum is sure to be. */
bool pskv_update_is_finite(const pskv_sum *sum);

/* A reply has the size of its push, and 2-bit codes leave no room for the value. */
static inline bool pskv_update_writes_replies(const pskv_sum *sum)
{
    return sum->coding.kind != PSKV_COMPRESSION_2BIT;
}

/* Divides a weighted sum by `total_weight`, which is above 0, applies the rule to `value` and
 * writes the outcome to `new_value`, which may be the same memory as it or as a term, and to the
 * terms' replies. A rule other than the state's starts afresh, from the master weights if both keep
 * them. Returns false, with value and state unchanged, when memory for the state is refused. */
bool pskv_update_apply(const pskv_sum *sum, double total_weight, const pskv_optimizer *optimizer,
                       pskv_update_state *state, const void *value, void *new_value);

/* Frees the arrays and leaves zeroes. Needed too when the value is replaced from outside, since the
 * master weights would otherwise override it. */
void pskv_update_state_clear(pskv_update_state *state);
