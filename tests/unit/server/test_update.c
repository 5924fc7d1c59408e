#include <stdio.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "server/dense/update.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/unit.h"

#define MAX_TERMS 5

/* ---- The optimizers for one element, in double ---- */

typedef struct reference {
    double w, t;
    double buffer, m, v, v_max, z;
    bool has_buffer;
} reference;

static void reference_sgd(reference *r, const pskv_optimizer *o, double g)
{
    if (o->momentum != 0) {
        r->buffer = r->has_buffer ? o->momentum * r->buffer + (1 - o->dampening) * g : g;
        r->has_buffer = true;
        g = o->nesterov ? g + o->momentum * r->buffer : r->buffer;
    }
    r->w -= o->lr * g;
}

static void reference_adam(reference *r, const pskv_optimizer *o, double g)
{
    r->m += (1 - o->beta1) * (g - r->m);
    r->v += (1 - o->beta2) * (g * g - r->v);
    if (o->amsgrad)
        r->v_max = fmax(r->v_max, r->v);
    double m_hat = r->m / (1 - pow(o->beta1, r->t));
    double v_hat = (o->amsgrad ? r->v_max : r->v) / (1 - pow(o->beta2, r->t));
    r->w -= o->lr * m_hat / (sqrt(v_hat) + o->eps);
}

static void reference_rmsprop(reference *r, const pskv_optimizer *o, double g)
{
    r->v += (1 - o->alpha) * (g * g - r->v);
    if (o->centered)
        r->m += (1 - o->alpha) * (g - r->m);
    double change = g / (sqrt(o->centered ? r->v - r->m * r->m : r->v) + o->eps);
    if (o->momentum != 0)
        change = r->buffer = o->momentum * r->buffer + change;
    r->w -= o->lr * change;
}

static void reference_ftrl(reference *r, const pskv_optimizer *o, double g)
{
    if (o->lr == 0)
        return;
    r->z += g - (sqrt(r->v + g * g) - sqrt(r->v)) / o->lr * r->w;
    r->v += g * g;
    r->w = -copysign(fmax(fabs(r->z) - o->l1, 0), r->z) /
           ((o->beta + sqrt(r->v)) / o->lr + o->weight_decay);
}

static void reference_step(reference *r, const pskv_optimizer *o, double g)
{
    r->t++;
    if (o->rule != PSKV_RULE_NONE)
        g *= o->rescale;
    if (o->clip != 0)
        g = fmin(fmax(g, -o->clip), o->clip);
    if (o->rule == PSKV_RULE_ADAMW)
        r->w *= 1 - o->lr * o->weight_decay;
    else if (o->rule != PSKV_RULE_FTRL)
        g += o->weight_decay * r->w;
    switch (o->rule) {
    case PSKV_RULE_SGD:
        reference_sgd(r, o, g);
        break;
    case PSKV_RULE_ADAM:
    case PSKV_RULE_ADAMW:
        reference_adam(r, o, g);
        break;
    case PSKV_RULE_ADAGRAD:
        r->v += g * g + (r->t == 1 ? o->initial_accumulator_value : 0);
        r->w -= o->lr / (1 + (r->t - 1) * o->lr_decay) * g / (sqrt(r->v) + o->eps);
        break;
    case PSKV_RULE_RMSPROP:
        reference_rmsprop(r, o, g);
        break;
    case PSKV_RULE_FTRL:
        reference_ftrl(r, o, g);
        break;
    default:
        r->w = o->rule == PSKV_RULE_ADD ? r->w + g : g;
    }
}

/* ---- Random cases ---- */

static double either(uint64_t *seed, double a, double b)
{
    return pskv_random_below(seed, 2) ? a : b;
}

static pskv_optimizer defaults(pskv_rule rule)
{
    pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
    CU_ASSERT(pskv_optimizer_defaults(rule, &optimizer, NULL) == PSKV_OK);
    return optimizer;
}

static pskv_optimizer random_optimizer(pskv_rule rule, uint64_t *seed)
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

static void contribute(contributions *c, pskv_dtype dtype, size_t count, filler *fill,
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

static void release(contributions *c)
{
    for (size_t t = 0; t < c->sum.num_terms; t++)
        odd_free(c->terms[t].data);
}

/* For float32, one operation in double and then rounded gives the bits of the same in float. */
static double rounded(pskv_dtype wide, double x)
{
    return wide == PSKV_FLOAT32 ? (float)x : x;
}

static double reference_sum(const contributions *c, size_t index, pskv_dtype wide)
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

/* ---- Cases ---- */

static void sums_are_exact_in_rank_order(void)
{
    const pskv_optimizer none = {0};
    uint64_t seed = 1;
    for (size_t round = 0; round < 300; round++) {
        pskv_dtype dtype = PSKV_FLOAT32 + round % 4;
        size_t count = round < 240 ? round / 4 : pskv_random_below(&seed, 2500);
        size_t size = count * pskv_dtype_size(dtype);
        contributions c;
        contribute(&c, dtype, count, fill_wild, &seed);
        void *expected = odd_new(size, &seed), *got = odd_new(size, &seed);
        for (size_t i = 0; i < count; i++) {
            double total = reference_sum(&c, i, pskv_dtype_wide(dtype));
            element_set(dtype, expected, i, isnan(total) ? NAN : total);
        }
        pskv_update_state state = {0};
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &none, &state, got, got));
        CU_ASSERT(memcmp(got, expected, size) == 0 && state.bytes == 0);
        void *term = (void *)c.terms[pskv_random_below(&seed, c.sum.num_terms)].data;
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &none, &state, got, term));
        CU_ASSERT(memcmp(term, expected, size) == 0);
        odd_free(expected);
        odd_free(got);
        release(&c);
    }
}

static uint64_t integer_at(const void *array, size_t index, size_t size)
{
    uint64_t x = 0;
    memcpy(&x, (const char *)array + index * size, size);
    return x;
}

static void integers_wrap(void)
{
    uint64_t seed = 2;
    for (size_t round = 0; round < 60; round++) {
        pskv_dtype dtype = round % 2 ? PSKV_INT32 : PSKV_INT64;
        pskv_optimizer rule = defaults(round % 3);
        size_t count = pskv_random_below(&seed, 1500), size = pskv_dtype_size(dtype);
        contributions c;
        contribute(&c, dtype, count, fill_wild, &seed);
        void *value = odd_new(count * size, &seed), *got = odd_new(count * size, &seed);
        fill_wild(dtype, value, count, &seed);
        pskv_update_state state = {0};
        CU_ASSERT(pskv_update_apply(&c.sum, 0, &rule, &state, value, got));
        for (size_t i = 0; i < count; i++) {
            uint64_t total = rule.rule == PSKV_RULE_ADD ? integer_at(value, i, size) : 0;
            for (size_t t = 0; t < c.sum.num_terms; t++)
                total += integer_at(c.terms[t].data, i, size);
            CU_ASSERT_FATAL(integer_at(got, i, size) == (size == 4 ? (uint32_t)total : total));
        }
        odd_free(value);
        odd_free(got);
        release(&c);
    }
}

/* The worst error over 50 steps, during which the hyperparameters change every `period`. */
static double error_of_training(pskv_dtype dtype, pskv_rule rule, int period, uint64_t *seed)
{
    enum {
        COUNT = 37
    };
    double value[COUNT], worst = 0;
    reference expected[COUNT];
    fill_ordinary(dtype, value, COUNT, seed);
    for (size_t i = 0; i < COUNT; i++)
        expected[i] = (reference){.w = element_get(dtype, value, i)};
    pskv_update_state state = {0};
    pskv_optimizer o = random_optimizer(rule, seed);
    for (int step = 1; step <= 50; step++) {
        o.lr *= 0.98;
        if (step % period == 0)
            o = random_optimizer(rule, seed);
        contributions c;
        contribute(&c, dtype, COUNT, fill_ordinary, seed);
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &state, value, value));
        for (size_t i = 0; i < COUNT; i++) {
            reference_step(&expected[i], &o, reference_sum(&c, i, PSKV_FLOAT64));
            double got = element_get(dtype, value, i);
            if (state.master) {
                double master = element_get(PSKV_FLOAT32, state.master, i);
                CU_ASSERT(got == half_decode(dtype, half_encode(dtype, master)));
                got = master;
            }
            double error = fabs(got - expected[i].w) / (1 + fabs(expected[i].w));
            worst = fmax(worst, isnan(error) ? INFINITY : error);
        }
        release(&c);
    }
    CU_ASSERT(state.steps == 50 && !state.overflowed);
    pskv_update_state_clear(&state);
    return worst;
}

static void rules_follow_their_formulas(void)
{
    uint64_t seed = 3;
    for (pskv_dtype dtype = PSKV_FLOAT32; dtype <= PSKV_BFLOAT16; dtype++) {
        bool is_half = pskv_dtype_size(dtype) == 2;
        for (pskv_rule rule = is_half ? PSKV_RULE_ADD : PSKV_RULE_NONE; rule <= PSKV_RULE_FTRL;
             rule++) {
            double worst = 0;
            for (int trial = 0; trial < (is_half ? 4 : 24); trial++)
                worst = fmax(worst, error_of_training(dtype, rule, trial % 2 ? 7 : 99, &seed));
            bool close = worst < (dtype == PSKV_FLOAT64 ? 1e-13 : 2e-5);
            if (!close)
                printf("%s, %s: %g\n", pskv_dtype_name(dtype), pskv_rule_name(rule), worst);
            CU_ASSERT(close);
        }
    }
}

/* One way to run a key: cut into two chunks, with random folds. */
typedef struct variant {
    const pskv_kernels *kernels;
    size_t cut;
    pskv_update_state states[2];
    char *value;
} variant;

static void apply_to_range(const variant *v, pskv_update_state *state, const contributions *c,
                           const pskv_optimizer *o, size_t first, size_t count, uint64_t *seed)
{
    size_t size = pskv_dtype_size(c->sum.dtype), left = c->sum.num_terms;
    pskv_term terms[MAX_TERMS];
    for (size_t t = 0; t < left; t++)
        terms[t] = (pskv_term){.data = (const char *)c->terms[t].data + first * size,
                               .weight = c->terms[t].weight};
    pskv_sum sum = {v->kernels, c->sum.dtype, .count = count, c->sum.weighted, NULL, terms, 0};
    void *partial = odd_new(count * pskv_dtype_size(pskv_dtype_wide(sum.dtype)), seed);
    while (left > 0 && pskv_random_below(seed, 3)) {
        sum.num_terms = 1 + pskv_random_below(seed, left);
        pskv_update_fold(&sum, partial);
        sum.partial = partial;
        sum.terms += sum.num_terms;
        left -= sum.num_terms;
    }
    sum.num_terms = left;
    char *value = v->value + first * size, *fresh = odd_new(count * size, seed);
    char *new_value = pskv_random_below(seed, 2) ? value : fresh;
    CU_ASSERT(pskv_update_apply(&sum, c->total_weight, o, state, value, new_value));
    memmove(value, new_value, count * size);
    odd_free(fresh);
    odd_free(partial);
}

static bool is_joined(const char *whole, const void *head, const void *tail, size_t cut_bytes,
                      size_t size)
{
    return !whole || ((cut_bytes == 0 || memcmp(whole, head, cut_bytes) == 0) &&
                      memcmp(whole + cut_bytes, tail, size - cut_bytes) == 0);
}

static void compare_with_plain_run(const pskv_kernels *set, pskv_dtype dtype, pskv_rule rule,
                                   uint64_t *seed)
{
    size_t count = 1 + pskv_random_below(seed, 1200), size = count * pskv_dtype_size(dtype);
    size_t wide_size = pskv_dtype_size(pskv_dtype_wide(dtype));
    variant v = {set, pskv_random_below(seed, count), .value = odd_new(size, seed)};
    void *value = odd_new(size, seed);
    fill_wild(dtype, value, count, seed);
    memcpy(v.value, value, size);
    pskv_update_state state = {0};
    for (int step = 0; step < 4; step++) {
        pskv_optimizer o =
            pskv_dtype_is_float(dtype) ? random_optimizer(rule, seed) : defaults(rule);
        contributions c;
        contribute(&c, dtype, count, fill_wild, seed);
        c.sum.kernels = pskv_kernels_select("portable");
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &state, value, value));
        apply_to_range(&v, &v.states[0], &c, &o, 0, v.cut, seed);
        apply_to_range(&v, &v.states[1], &c, &o, v.cut, count - v.cut, seed);
        CU_ASSERT(memcmp(value, v.value, size) == 0);
        CU_ASSERT(is_joined(state.master, v.states[0].master, v.states[1].master, v.cut * wide_size,
                            count * wide_size));
        for (size_t s = 0; s < PSKV_STEP_SLOTS; s++)
            CU_ASSERT(is_joined(state.slots[s], v.states[0].slots[s], v.states[1].slots[s],
                                v.cut * wide_size, count * wide_size));
        CU_ASSERT(step > 0 || state.bytes == count * pskv_optimizer_state_bytes(&o, dtype));
        release(&c);
    }
    pskv_update_state_clear(&state);
    pskv_update_state_clear(&v.states[0]);
    pskv_update_state_clear(&v.states[1]);
    odd_free(value);
    odd_free(v.value);
}

static void echoes_hold_the_bits_of_a_plain_update(void)
{
    const pskv_rule rules[] = {PSKV_RULE_NONE, PSKV_RULE_ADD, PSKV_RULE_ADAM};
    uint64_t seed = 5;
    for (size_t round = 0; round < 120; round++) {
        pskv_dtype dtype = PSKV_FLOAT32 + round % 4;
        size_t count = 1 + pskv_random_below(&seed, 2500), size = count * pskv_dtype_size(dtype);
        const pskv_optimizer o = round % 3 ? defaults(rules[round % 3]) : (pskv_optimizer){0};
        contributions c;
        contribute(&c, dtype, count, fill_wild, &seed);
        void *value = odd_new(size, &seed), *expected = odd_new(size, &seed);
        fill_wild(dtype, value, count, &seed);
        pskv_update_state states[2] = {0};
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &states[0], value, expected));
        pskv_buffer echoes[MAX_TERMS];
        void *rooms[MAX_TERMS];
        for (size_t t = 0; t < c.sum.num_terms; t++) {
            echoes[t] = (pskv_buffer){.data = (uint8_t *)c.terms[t].data, .size = size};
            rooms[t] = odd_new(size, &seed);
            echoes[t].room = pskv_random_below(&seed, 2) ? rooms[t] : echoes[t].data;
            c.terms[t].echo = pskv_random_below(&seed, 2) ? &echoes[t] : NULL;
        }
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &states[1], value, value));
        CU_ASSERT(memcmp(value, expected, size) == 0);
        for (size_t t = 0; t < c.sum.num_terms; t++) {
            CU_ASSERT(!c.terms[t].echo || memcmp(echoes[t].room, expected, size) == 0);
            odd_free(rooms[t]);
        }
        pskv_update_state_clear(&states[0]);
        pskv_update_state_clear(&states[1]);
        odd_free(value);
        odd_free(expected);
        release(&c);
    }
}

static void bits_do_not_depend_on_set_chunks_or_folds(void)
{
    uint64_t seed = 4;
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));)
        for (pskv_dtype dtype = PSKV_FLOAT32; dtype <= PSKV_INT64; dtype++) {
            pskv_rule last = pskv_dtype_is_float(dtype) ? PSKV_RULE_FTRL : PSKV_RULE_ADD;
            for (pskv_rule rule = PSKV_RULE_NONE; rule <= last; rule++)
                for (int trial = 0; trial < (pskv_dtype_size(dtype) == 2 ? 1 : 8); trial++)
                    compare_with_plain_run(set, dtype, rule, &seed);
        }
}

/* Finite numbers of every size that leaves room for a weighted sum of them, as workers ensure. */
static void fill_finite(pskv_dtype dtype, void *array, size_t count, uint64_t *seed)
{
    int most = dtype == PSKV_FLOAT64 ? 1014 : dtype == PSKV_FLOAT16 ? 15 : 118;
    for (size_t i = 0; i < count; i++) {
        int exponent = (int)pskv_random_below(seed, 2 * (uint64_t)most) - most;
        element_set(dtype, array, i,
                    ldexp(either(seed, 1.9, -1.9) * pskv_random_unit(seed),
                          pskv_random_below(seed, 4) ? exponent : most));
    }
}

static bool are_finite(pskv_dtype dtype, const void *array, size_t count)
{
    for (size_t i = 0; array && i < count; i++)
        if (!isfinite(element_get(dtype, array, i)))
            return false;
    return true;
}

/* Returns how many of the updates overflowed. */
static int train_on_extremes(const pskv_kernels *set, pskv_dtype dtype, pskv_rule rule,
                             uint64_t *seed)
{
    enum {
        COUNT = 70
    };
    double value[COUNT];
    fill_finite(dtype, value, COUNT, seed);
    pskv_update_state state = {0};
    int overflows = 0;
    for (int step = 0; step < 12; step++) {
        pskv_optimizer o = random_optimizer(rule, seed);
        o.lr *= either(seed, 1, 1e30);
        o.eps *= either(seed, 1, 0);
        o.rescale *= either(seed, 1, 1e20);
        contributions c;
        contribute(&c, dtype, COUNT, fill_finite, seed);
        c.sum.kernels = set;
        CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &state, value, value));
        overflows += state.overflowed;
        CU_ASSERT(are_finite(dtype, value, COUNT));
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
            CU_ASSERT(are_finite(pskv_dtype_wide(dtype), state.slots[slot], COUNT));
        release(&c);
    }
    pskv_update_state_clear(&state);
    return overflows;
}

static void finite_pushes_leave_weights_and_state_finite(void)
{
    uint64_t seed = 6;
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));)
        for (pskv_dtype dtype = PSKV_FLOAT32; dtype <= PSKV_BFLOAT16; dtype++)
            for (pskv_rule rule = PSKV_RULE_ASSIGN; rule <= PSKV_RULE_FTRL; rule++) {
                int overflows = 0;
                for (int trial = 0; trial < 4; trial++)
                    overflows += train_on_extremes(set, dtype, rule, &seed);
                CU_ASSERT(overflows > 0);
            }
}

/* Updates a key of one element. */
static double push(pskv_dtype dtype, const pskv_optimizer *o, pskv_update_state *state,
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

static void master_weights_gather_small_updates_across_rules(void)
{
    pskv_optimizer add = defaults(PSKV_RULE_ADD), sgd = defaults(PSKV_RULE_SGD);
    pskv_optimizer assign = defaults(PSKV_RULE_ASSIGN);
    sgd.lr = 1;
    pskv_update_state state = {0};
    double value = 256; /* the next bfloat16 is 258 */
    for (int i = 0; i < 4; i++) {
        value = push(PSKV_BFLOAT16, &add, &state, value, 0.5, 1);
        value = push(PSKV_BFLOAT16, &sgd, &state, value, -0.5, 1);
    }
    CU_ASSERT(value == 260 && state.steps == 1 && state.bytes == 4);
    value = push(PSKV_BFLOAT16, &assign, &state, value, 3, 1);
    CU_ASSERT(value == 3 && !state.master && state.bytes == 0);
    CU_ASSERT(push(PSKV_BFLOAT16, &add, &state, value, 1, 1) == 4);
    pskv_update_state_clear(&state);
}

static void a_new_rule_starts_afresh(void)
{
    pskv_optimizer adam = defaults(PSKV_RULE_ADAM), sgd = defaults(PSKV_RULE_SGD);
    sgd.lr = 1;
    sgd.momentum = sgd.dampening = 0.5;
    pskv_update_state state = {0};
    push(PSKV_FLOAT32, &adam, &state, 0, 100, 1);
    CU_ASSERT(push(PSKV_FLOAT32, &sgd, &state, 10, 4, 1) == 6);
    CU_ASSERT(state.rule == PSKV_RULE_SGD && state.steps == 1 && state.bytes == 4);
    pskv_update_state_clear(&state);
    CU_ASSERT(!state.slots[0] && state.steps == 0 && state.bytes == 0);
}

static void no_weight_changes_nothing(void)
{
    pskv_optimizer adam = defaults(PSKV_RULE_ADAM);
    pskv_update_state state = {0};
    CU_ASSERT(push(PSKV_FLOAT32, &adam, &state, 7, 1, 0) == 7 && state.steps == 0);
}

static void degenerate_settings_give_no_nan(void)
{
    pskv_optimizer ftrl = defaults(PSKV_RULE_FTRL), rmsprop = defaults(PSKV_RULE_RMSPROP);
    pskv_update_state state = {0};
    ftrl.lr = 0;
    CU_ASSERT(push(PSKV_FLOAT32, &ftrl, &state, 7, 1, 1) == 7);
    ftrl.lr = 1;
    ftrl.beta = ftrl.l1 = 0;
    CU_ASSERT(push(PSKV_FLOAT32, &ftrl, &state, 7, 0, 1) == 0);
    CU_ASSERT(push(PSKV_FLOAT32, &ftrl, &state, 0, 2, 1) == -1);
    rmsprop.centered = 1;
    rmsprop.alpha = 0.7;
    for (int tenths = 1; tenths < 20; tenths++) {
        pskv_update_state_clear(&state);
        for (int step = 0; step < 100; step++)
            CU_ASSERT(isfinite(push(PSKV_FLOAT32, &rmsprop, &state, 0, tenths / 10.0, 1)));
    }
    pskv_update_state_clear(&state);
}

static void an_empty_key_needs_no_memory(void)
{
    pskv_term term = {.data = NULL, .weight = 1};
    pskv_sum sum = {pskv_kernels_select("auto"), PSKV_FLOAT16, .count = 0, true, NULL, &term, 1};
    pskv_optimizer adam = defaults(PSKV_RULE_ADAM);
    pskv_update_state state = {0};
    pskv_update_fold(&sum, NULL);
    CU_ASSERT(pskv_update_apply(&sum, 1, &adam, &state, NULL, NULL));
    CU_ASSERT(state.steps == 1 && state.bytes == 0);
}

static void refused_memory_changes_nothing(void)
{
    pskv_optimizer adagrad = defaults(PSKV_RULE_ADAGRAD), adam = defaults(PSKV_RULE_ADAM);
    pskv_update_state state = {0};
    float value = (float)push(PSKV_FLOAT32, &adagrad, &state, 1, 3, 1), before = value;
    pskv_term term = {.data = &before, .weight = 1};
    pskv_sum vast = {
        pskv_kernels_select("auto"), PSKV_FLOAT32, .count = SIZE_MAX / 16, false, NULL, &term, 1};
    CU_ASSERT(!pskv_update_apply(&vast, 1, &adam, &state, &value, &value));
    CU_ASSERT(value == before && state.rule == PSKV_RULE_ADAGRAD && state.steps == 1);
    CU_ASSERT(element_get(PSKV_FLOAT32, state.slots[0], 0) == 9);
    pskv_update_state_clear(&state);
}

/* Sanitizers end a program that asks for too much memory, unless it says that it can cope. */
#define SANITIZER_OPTIONS(name)                                                                    \
    __attribute__((visibility("default"))) const char *name(void);                                 \
    const char *name(void)                                                                         \
    {                                                                                              \
        return "allocator_may_return_null=1";                                                      \
    }
SANITIZER_OPTIONS(__asan_default_options)
SANITIZER_OPTIONS(__tsan_default_options)

UNIT_CASES(UNIT_CASE(sums_are_exact_in_rank_order), UNIT_CASE(integers_wrap),
           UNIT_CASE(rules_follow_their_formulas),
           UNIT_CASE(echoes_hold_the_bits_of_a_plain_update),
           UNIT_CASE(bits_do_not_depend_on_set_chunks_or_folds),
           UNIT_CASE(finite_pushes_leave_weights_and_state_finite),
           UNIT_CASE(master_weights_gather_small_updates_across_rules),
           UNIT_CASE(a_new_rule_starts_afresh), UNIT_CASE(no_weight_changes_nothing),
           UNIT_CASE(degenerate_settings_give_no_nan), UNIT_CASE(an_empty_key_needs_no_memory),
           UNIT_CASE(refused_memory_changes_nothing))
