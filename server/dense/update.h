/* The arithmetic of a round: combining contributions, and applying the result to a chunk. These
 * functions touch only their arguments, so any thread may run them. */
#pragma once

#include <stdbool.h>

#include "common/base/buffer.h"
#include "common/tensor/compression.h"

typedef struct pskv_term {
    const void *data; /* in the key's dtype or codes; need not be aligned */
    double weight;    /* ignored unless the sum is weighted */
    size_t size;      /* of a table's records, in bytes */
    /* The buffer that `data` fills, if an update is to leave the new value in its room; or NULL. */
    pskv_buffer *echo;
} pskv_term;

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
    bool lent; /* a term lies in its worker's own memory, and so is not in the cache */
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

/* Divides a weighted sum by `total_weight`, applies the rule to `value` and writes the outcome to
 * `new_value`, which may be the same memory as it or as a term. A total weight of 0 only copies the
 * value, and takes no echo. A rule other than the state's starts afresh, from the master weights if
 * both keep them. Returns false, with value and state unchanged, when memory for the state is
 * refused. */
bool pskv_update_apply(const pskv_sum *sum, double total_weight, const pskv_optimizer *optimizer,
                       pskv_update_state *state, const void *value, void *new_value);

/* Frees the arrays and leaves zeroes. Needed too when the value is replaced from outside, since the
 * master weights would otherwise override it. */
void pskv_update_state_clear(pskv_update_state *state);
