/* The sums of a dense key's update, and the replies that it writes. */
#include "tests/unit/support/terms.h"

#define LARGE_COUNT 16384 /* as in update.c */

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

/* Float32 keys are also pushed and pulled in 16 bits. */
static void compress(contributions *c, pskv_compression kind, uint64_t *seed)
{
    c->sum.coding.kind = kind;
    pskv_dtype dtype = pskv_coding_pull_dtype(c->sum.coding, PSKV_FLOAT32);
    for (size_t t = 0; t < c->sum.num_terms; t++)
        fill_wild(dtype, (void *)c->terms[t].data, c->sum.count, seed);
}

static void compare_replies(pskv_dtype dtype, pskv_compression kind, pskv_rule rule, size_t count,
                            uint64_t *seed)
{
    const pskv_optimizer o = rule ? defaults(rule) : (pskv_optimizer){0};
    size_t size = count * pskv_dtype_size(dtype);
    contributions c;
    contribute(&c, dtype, count, fill_wild, seed);
    if (kind)
        compress(&c, kind, seed);
    pskv_dtype pulled = pskv_coding_pull_dtype(c.sum.coding, dtype);
    void *value = odd_new(size, seed), *expected = odd_new(size, seed), *apart[MAX_TERMS];
    fill_wild(dtype, value, count, seed);
    pskv_update_state states[2] = {0};
    CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &states[0], value, expected));
    for (size_t t = 0; t < c.sum.num_terms; t++) {
        apart[t] = odd_new(size, seed);
        void *choices[] = {NULL, apart[t], (void *)c.terms[t].data};
        c.terms[t].reply = choices[pskv_random_below(seed, PSKV_COUNT(choices))];
    }
    CU_ASSERT(pskv_update_apply(&c.sum, c.total_weight, &o, &states[1], value, value));
    CU_ASSERT(memcmp(value, expected, size) == 0);
    for (size_t i = 0; kind && i < count; i++)
        element_set(pulled, expected, i, element_get(dtype, value, i));
    for (size_t t = 0; t < c.sum.num_terms; t++) {
        CU_ASSERT(!c.terms[t].reply ||
                  memcmp(c.terms[t].reply, expected, count * pskv_dtype_size(pulled)) == 0);
        odd_free(apart[t]);
    }
    pskv_update_state_clear(&states[0]);
    pskv_update_state_clear(&states[1]);
    odd_free(value);
    odd_free(expected);
    release(&c);
}

static void replies_hold_the_bits_of_a_plain_update(void)
{
    const pskv_rule rules[] = {PSKV_RULE_NONE, PSKV_RULE_ADD, PSKV_RULE_ADAM};
    const pskv_compression kinds[] = {PSKV_COMPRESSION_FLOAT16, PSKV_COMPRESSION_BFLOAT16};
    uint64_t seed = 5;
    for (size_t round = 0; round < 234; round++) {
        /* Large chunks are written past the cache, by other code. */
        size_t count = (round < 180 ? 1 : LARGE_COUNT) + pskv_random_below(&seed, 2500);
        size_t type = round / 3 % 6;
        compare_replies(type < 4 ? PSKV_FLOAT32 + type : PSKV_FLOAT32,
                        type < 4 ? PSKV_COMPRESSION_NONE : kinds[type - 4], rules[round % 3], count,
                        &seed);
    }
}

UNIT_CASES(UNIT_CASE(sums_are_exact_in_rank_order), UNIT_CASE(integers_wrap),
           UNIT_CASE(bits_do_not_depend_on_set_chunks_or_folds),
           UNIT_CASE(replies_hold_the_bits_of_a_plain_update))
