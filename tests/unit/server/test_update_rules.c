/* The rules of a dense key's update, against their formulas for one element in double. */
#include <stdio.h>

#include "tests/unit/support/terms.h"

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

UNIT_CASES(UNIT_CASE(rules_follow_their_formulas),
           UNIT_CASE(master_weights_gather_small_updates_across_rules),
           UNIT_CASE(a_new_rule_starts_afresh))
