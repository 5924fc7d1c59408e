/* Random terms and optimizers for the update of a dense key. */
#pragma once

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "server/dense/update.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/unit.h"

#define MAX_TERMS 5

static inline double either(uint64_t *seed, double a, double b)
{
    return pskv_random_below(seed, 2) ? a : b;
}

static inline pskv_optimizer defaults(pskv_rule rule)
{
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    CU_ASSERT(pskv_optimizer_defaults(rule, &optimizer, NULL) == PSKV_OK);
    return optimizer;
}

static inline pskv_optimizer random_optimizer(pskv_rule rule, uint64_t *seed)
{
    pskv_optimizer o = defaults(rule);
    o.lr = pskv_random_below(seed, 8) ? 0.01 + 0.04 * pskv_random_unit(seed) : 0;
    o.weight_decay = either(seed, 0, 0.1);
    o.momentum = either(seed, 0, 0.8);
    o.dampening = either(seed, 0, 0.3);
    o.nesterov = o.momentum != 0 && o.dampening == 0 && pskv_random_below(seed, 2);
    o.amsgrad = (int)pskv_random_below(seed, 2);
    o.centered = (int)pskv_random_below(seed, 2);
    o.beta1 = either(seed, 0.9, 0.7);
    o.beta2 = either(seed, 0.999, 0.9);
    o.alpha = either(seed, 0.99, 0.9);
    o.eps = either(seed, 1e-3, 0.1);
    o.lr_decay = either(seed, 0, 0.05);
    o.initial_accumulator_value = either(seed, 0, 0.2);
    o.l1 = either(seed, 0, 0.5);
    o.beta = either(seed, 1, 0.3);
    o.rescale = either(seed, 1, -0.7);
    o.clip = either(seed, 0, 0.4);
    CU_ASSERT(pskv_optimizer_import(&o, &o, NULL) == PSKV_OK);
    return o;
}

typedef void filler(pskv_dtype dtype, void *array, size_t count, uint64_t *seed);

typedef struct contributions {
    pskv_term terms[MAX_TERMS];
    pskv_sum sum;
    double total_weight;
} contributions;

static inline void contribute(contributions *c, pskv_dtype dtype, size_t count, filler *fill,
                              uint64_t *seed)
{
    c->sum = (pskv_sum){.kernels = pskv_kernels_select("auto"), .dtype = dtype, .count = count};
    c->sum.weighted = pskv_dtype_is_float(dtype) && pskv_random_below(seed, 2);
    c->sum.terms = c->terms;
    c->sum.num_terms = 1 + pskv_random_below(seed, MAX_TERMS);
    c->total_weight = 0;
    for (size_t t = 0; t < c->sum.num_terms; t++) {
        void *data = odd_new(count * pskv_dtype_size(dtype), seed);
        fill(dtype, data, count, seed);
        c->terms[t] = (pskv_term){.data = data, .weight = 0.1 + 40 * pskv_random_unit(seed)};
        c->total_weight += c->terms[t].weight;
    }
}

static inline void release(contributions *c)
{
    for (size_t t = 0; t < c->sum.num_terms; t++)
        odd_free(c->terms[t].data);
}

/* For float32, one operation in double and then rounded gives the bits of the same in float. */
static inline double rounded(pskv_dtype wide, double x)
{
    return wide == PSKV_FLOAT32 ? (float)x : x;
}

static inline double reference_sum(const contributions *c, size_t index, pskv_dtype wide)
{
    double total = 0;
    for (size_t t = 0; t < c->sum.num_terms; t++) {
        double x = element_get(c->sum.dtype, c->terms[t].data, index);
        if (c->sum.weighted)
            x = rounded(wide, rounded(wide, c->terms[t].weight) * x);
        total = t == 0 ? x : rounded(wide, total + x);
    }
    return c->sum.weighted ? rounded(wide, total / rounded(wide, c->total_weight)) : total;
}

/* Updates a key of one element. */
static inline double push(pskv_dtype dtype, const pskv_optimizer *o, pskv_update_state *state,
                          double value, double gradient, double weight)
{
    any_element x, old, updated = {0};
    element_set(dtype, &x, 0, gradient);
    element_set(dtype, &old, 0, value);
    pskv_term term = {.data = &x, .weight = weight};
    pskv_sum sum = {pskv_kernels_select("auto"), dtype, .count = 1, true, NULL, &term, 1};
    CU_ASSERT(pskv_update_apply(&sum, weight, o, state, &old, &updated));
    return element_get(dtype, &updated, 0);
}
