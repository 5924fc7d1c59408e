/* A dense key's update with extreme numbers, with no elements, and with no memory. */
#include "tests/unit/support/terms.h"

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

UNIT_CASES(UNIT_CASE(finite_pushes_leave_weights_and_state_finite),
           UNIT_CASE(degenerate_settings_give_no_nan), UNIT_CASE(an_empty_key_needs_no_memory),
           UNIT_CASE(refused_memory_changes_nothing))
