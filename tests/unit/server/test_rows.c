#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/stable_hash.h"
#include "server/table/initializer.h"
#include "server/table/life.h"
#include "server/table/pinned_rows.h"
#include "server/table/resolve.h"
#include "tests/unit/support/elements.h"
#include "tests/unit/support/heap.h"
#include "tests/unit/support/unit.h"

enum {
    DIM = 3,
    ROW_BYTES = DIM * sizeof(double),
    IDS = 3000
};

static const pskv_optimizer sgd = {.rule = PSKV_RULE_SGD, .rescale = 1};
static const pskv_optimizer adam = {.rule = PSKV_RULE_ADAM, .rescale = 1};
static const pskv_optimizer adagrad = {
    .rule = PSKV_RULE_ADAGRAD, .rescale = 1, .initial_accumulator_value = 7};

static pskv_key_spec table_of(pskv_optimizer optimizer, uint64_t max_bytes)
{
    static char name[] = "t";
    return (pskv_key_spec){.name = name,
                           .dtype = PSKV_FLOAT64,
                           .ndim = 1,
                           .count = DIM,
                           .table = true,
                           .optimizer = optimizer,
                           .max_bytes = max_bytes,
                           .min_count = 1,
                           .num_chunks = 1};
}

static pskv_row_store *open_store(const pskv_key_spec *spec)
{
    pskv_row_store *store = pskv_row_store_new(spec);
    store->allowance_bytes = UINT64_MAX / 2;
    return store;
}

/* As a pull does. */
static uint32_t use_row(pskv_row_store *store, uint64_t id)
{
    pskv_step_arrays row;
    pskv_rows_resolve(store, &id, 1, PSKV_ROWS_TO_READ, &row, NULL);
    return row.weights ||
                   pskv_life_admit(store, pskv_kernels_select("auto"), &id, 1, &(uint16_t){0})
               ? pskv_row_store_find(store, id)
               : PSKV_NO_ROW;
}

/* They differ only in their high bits, and the first is 2^64 - 1. */
static uint64_t id_of(size_t number)
{
    return ~((uint64_t)number << 50);
}

static double *value_of(const pskv_row_store *store, uint32_t row)
{
    return (void *)pskv_row_store_value(store, row);
}

static double *state_of(pskv_row_store *store, uint32_t row)
{
    void *slots[PSKV_STEP_SLOTS];
    CU_ASSERT_FATAL(pskv_row_store_state(store, row, slots));
    return slots[0];
}

static bool all_equal(const double *elements, double value)
{
    return elements[0] == value && elements[1] == value && elements[2] == value;
}

static void add_to(double *elements, double amount)
{
    for (size_t i = 0; i < DIM; i++)
        elements[i] += amount;
}

/* Which row is evicted is the store's choice, so the model learns that from it. */
typedef struct model {
    bool present[IDS];
    double value[IDS], state[IDS];
    uint64_t created;
} model;

static void use_one(pskv_row_store *store, model *expected, size_t number, double amount)
{
    if (pskv_row_store_find(store, id_of(number)) == PSKV_NO_ROW) {
        CU_ASSERT_FATAL(!expected->present[number] || store->most_rows);
        expected->present[number] = true;
        expected->value[number] = 0;
        expected->state[number] = store->optimizer.initial_accumulator_value;
        expected->created++;
    }
    uint32_t row = use_row(store, id_of(number));
    CU_ASSERT_FATAL(row < store->count);
    add_to(value_of(store, row), amount);
    expected->value[number] += amount;
    if (state_of(store, row)) {
        add_to(state_of(store, row), -amount);
        expected->state[number] -= amount;
    }
}

static void compare(pskv_row_store *store, const model *expected)
{
    uint64_t found = 0;
    for (size_t number = 0; number < IDS; number++) {
        uint32_t row = pskv_row_store_find(store, id_of(number));
        if (row == PSKV_NO_ROW)
            continue;
        found++;
        CU_ASSERT_FATAL(expected->present[number]);
        CU_ASSERT_FATAL(all_equal(value_of(store, row), expected->value[number]));
        const double *state = state_of(store, row);
        CU_ASSERT_FATAL(!state || all_equal(state, expected->state[number]));
    }
    CU_ASSERT_FATAL(found == store->count);
    CU_ASSERT_FATAL(found + store->dropped.evicted == expected->created);
    uint64_t max_bytes = store->spec->max_bytes;
    CU_ASSERT_FATAL(max_bytes ? found * pskv_row_store_cost(store, NULL) <= max_bytes
                              : store->dropped.evicted == 0);
}

static void compare_under_changing_rules(uint64_t max_bytes)
{
    pskv_optimizer amsgrad = adam;
    amsgrad.amsgrad = 1;
    const pskv_optimizer *rules[] = {&sgd, &adagrad, &adam, &amsgrad, &sgd, &amsgrad, &adam};
    pskv_key_spec spec = table_of(sgd, max_bytes);
    pskv_row_store *store = open_store(&spec);
    static model expected;
    expected = (model){0};
    uint64_t seed = 1;
    for (size_t phase = 0; phase < sizeof rules / sizeof(void *); phase++) {
        for (size_t i = 0; i < IDS && rules[phase]->rule != store->optimizer.rule; i++)
            expected.state[i] = rules[phase]->initial_accumulator_value;
        for (int update = 0; update < 20; update++) {
            pskv_row_store_begin_update(store, rules[phase]);
            pskv_life_fit(store);
            compare(store, &expected);
            for (int i = 1; i <= 100; i++)
                use_one(store, &expected, pskv_random_below(&seed, IDS), i);
        }
    }
    compare(store, &expected);
    CU_ASSERT(!max_bytes || store->dropped.evicted > IDS);
    pskv_row_store_free(store);
}

static void agrees_with_a_model(void)
{
    compare_under_changing_rules(0);
}

static void agrees_with_a_model_while_it_evicts(void)
{
    compare_under_changing_rules(200);
    compare_under_changing_rules(50000);
}

static void hot_rows_outlast_a_stream_of_cold_ones(void)
{
    pskv_key_spec spec = table_of(sgd, UINT64_C(1000) * (ROW_BYTES + PSKV_ROW_OVERHEAD_BYTES));
    pskv_row_store *store = open_store(&spec);
    uint64_t cold = 1000;
    for (int pass = 0; pass < 50; pass++) {
        for (uint64_t hot = 0; hot < 300; hot++)
            add_to(value_of(store, use_row(store, hot)), 1);
        for (int i = 0; i < 600; i++)
            use_row(store, cold++);
    }
    for (uint64_t hot = 0; hot < 300; hot++)
        CU_ASSERT_FATAL(all_equal(value_of(store, use_row(store, hot)), 50));
    CU_ASSERT_EQUAL(store->count, 1000);

    /* Rows that were hot once do not stay for ever. */
    for (int i = 0; i < 20000; i++)
        use_row(store, cold++);
    for (uint64_t hot = 0; hot < 300; hot++)
        CU_ASSERT_FATAL(pskv_row_store_find(store, hot) == PSKV_NO_ROW);
    pskv_row_store_free(store);
}

static void without_allowance_it_keeps_its_rows_and_makes_none(void)
{
    pskv_key_spec spec = table_of(sgd, 0);
    pskv_row_store *store = open_store(&spec);
    store->allowance_bytes = 2 * pskv_row_store_cost(store, NULL);
    CU_ASSERT_EQUAL(use_row(store, 10), 0);
    CU_ASSERT_EQUAL(use_row(store, 20), 1);
    CU_ASSERT_EQUAL(use_row(store, 10), 0);
    CU_ASSERT_FALSE(store->full);
    CU_ASSERT_EQUAL(use_row(store, 30), PSKV_NO_ROW);
    CU_ASSERT(store->full && store->count == 2);
    CU_ASSERT_EQUAL(pskv_row_store_find(store, 30), PSKV_NO_ROW);
    pskv_row_store_free(store);
}

static void all_rows_state_starts_as_at_the_first_update(void)
{
    pskv_key_spec spec = table_of(adagrad, 0);
    pskv_row_store *store = open_store(&spec);
    uint32_t early = use_row(store, 0);
    pskv_row_store_begin_update(store, &adagrad);
    CU_ASSERT(all_equal(state_of(store, early), 7));
    pskv_optimizer changed = adagrad;
    changed.initial_accumulator_value = 9;
    pskv_row_store_begin_update(store, &changed);
    for (uint64_t id = 0; id < 20000; id++)
        CU_ASSERT_FATAL(all_equal(state_of(store, use_row(store, id)), 7));
    pskv_row_store_free(store);
}

/* Pieces of an odd size start inside rows and elements, and end at blocks of every size. */
static void exports_the_rows_in_order_in_pieces_of_any_size(void)
{
    enum {
        ROWS = 600000,
        ROWS_AT_ONCE = 41
    };
    pskv_key_spec spec = table_of(adagrad, 0);
    pskv_row_store *store = open_store(&spec);
    pskv_row_store_begin_update(store, &adagrad);
    for (uint32_t row = 0; row < ROWS; row++) {
        CU_ASSERT_FATAL(use_row(store, row) == row);
        add_to(value_of(store, row), row);
        if (row % 50000 == 0) /* so that most blocks have no state yet */
            add_to(state_of(store, row), 1);
    }
    static double values[ROWS][DIM], states[ROWS][DIM];
    static uint64_t ids[ROWS];
    void *copies[] = {
        [PSKV_ARRAY_VALUE] = values, [PSKV_ARRAY_SLOT] = states, [PSKV_ARRAY_IDS] = ids};
    pskv_budget budget = {0};
    pskv_pinned_rows pinned;
    pskv_bits all = {0};
    pskv_pinned_rows_init(&pinned, store, &budget, false);
    pskv_bits_fill(&all, ROWS);
    for (pskv_array array = 0; array < PSKV_COUNT(copies); array++) {
        size_t unit_bytes = array == PSKV_ARRAY_IDS ? sizeof *ids : sizeof *values;
        for (uint64_t row = 0; copies[array] && row < ROWS;)
            pskv_pinned_rows_scan(&pinned, all, array, &row, PSKV_MIN(ROWS_AT_ONCE, ROWS - row),
                                  (uint8_t *)copies[array] + row * unit_bytes);
    }
    pskv_bits_clear(&all);
    pskv_pinned_rows_clear(&pinned);
    for (uint32_t row = 0; row < ROWS; row++)
        CU_ASSERT_FATAL(ids[row] == row && all_equal(values[row], row) &&
                        all_equal(states[row], row % 50000 ? 7 : 8));
    pskv_row_store_free(store);
}

/* It averages over several stores, because malloc counts the few freed pieces that it caches. */
static void compare_memory_with_charge(uint64_t dim, const pskv_optimizer *optimizer,
                                       pskv_dtype dtype)
{
    pskv_key_spec spec = table_of(*optimizer, 0);
    spec.dtype = dtype;
    spec.ttl = dtype == PSKV_BFLOAT16;
    spec.count = dim;
    pskv_row_store *stores[32];
    size_t before = heap_bytes();
    for (size_t i = 0; i < PSKV_COUNT(stores); i++) {
        stores[i] = open_store(&spec);
        pskv_row_store_begin_update(stores[i], optimizer);
    }
    for (uint64_t id = 0, charged = 0; charged < 600 << 10; id++) {
        for (size_t i = 0; i < PSKV_COUNT(stores); i++)
            state_of(stores[i], use_row(stores[i], id));
        charged = pskv_row_store_bytes(stores[0], NULL);
        if (id > 300 && id % 64 != 0)
            continue;
        size_t used = (PSKV_MAX(heap_bytes(), before) - before) / PSKV_COUNT(stores);
        size_t extra = charged < 512 << 10 ? charged / 8 : charged * 8 / 100;
        CU_ASSERT_FATAL(used <= PSKV_ROW_STORE_FIXED_BYTES + charged + extra);
    }
    for (size_t i = 0; i < PSKV_COUNT(stores); i++)
        pskv_row_store_free(stores[i]);
}

static void memory_follows_the_charge_at_every_size(void)
{
    pskv_optimizer amsgrad = adam;
    amsgrad.amsgrad = 1;
    const uint64_t dims[] = {1, 4, 16, 22, 47, 64, 128, 1000, 20000};
    for (size_t i = 0; i < PSKV_COUNT(dims); i++) {
        compare_memory_with_charge(dims[i], &sgd, PSKV_FLOAT32);
        compare_memory_with_charge(dims[i], &amsgrad, PSKV_FLOAT32);
        compare_memory_with_charge(dims[i], &sgd, PSKV_BFLOAT16);
    }
}

/* A restored table makes the rows that it never saw as the release that saved it would have. Each
 * of these rows starts at another place among the points that are drawn together. */
static void a_long_new_row_has_the_bits_of_every_release(void)
{
    double rows[3][131];
    void *const each[] = {rows[0], rows[1], rows[2]};
    const uint64_t ids[] = {2, 2, 2};
    pskv_key_spec spec = {.fill = PSKV_INIT_NORMAL, .std = 0.3, .count = PSKV_COUNT(rows[0])};
    const pskv_kernels *set;
    for (size_t cursor = 0; (set = next_set(&cursor));) {
        spec.dtype = PSKV_FLOAT32;
        pskv_fill_rows(&spec, set, 1, ids, each, PSKV_COUNT(ids));
        for (size_t i = 0; i < PSKV_COUNT(ids); i++)
            CU_ASSERT_EQUAL(pskv_hash(rows[i], sizeof rows[i] / 2), UINT64_C(0x572ac2c6a2dee353));
        spec.dtype = PSKV_FLOAT64;
        pskv_fill_rows(&spec, set, 1, ids, each, PSKV_COUNT(ids));
        for (size_t i = 0; i < PSKV_COUNT(ids); i++)
            CU_ASSERT_EQUAL(pskv_hash(rows[i], sizeof rows[i]), UINT64_C(0xb57c9bff9fa9db57));
    }
}

UNIT_CASES(UNIT_CASE(a_long_new_row_has_the_bits_of_every_release), UNIT_CASE(agrees_with_a_model),
           UNIT_CASE(agrees_with_a_model_while_it_evicts),
           UNIT_CASE(hot_rows_outlast_a_stream_of_cold_ones),
           UNIT_CASE(without_allowance_it_keeps_its_rows_and_makes_none),
           UNIT_CASE(all_rows_state_starts_as_at_the_first_update),
           UNIT_CASE(exports_the_rows_in_order_in_pieces_of_any_size),
           UNIT_CASE(memory_follows_the_charge_at_every_size))
