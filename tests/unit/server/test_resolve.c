/* Resolving ids in batches, against a store that takes them one at a time. */
#include "common/base/random.h"
#include "common/tensor/kernels.h"
#include "server/table/blocks.h"
#include "server/table/resolve.h"
#include "tests/unit/support/unit.h"

#define MOST_IDS 700

static const pskv_optimizer adam = {.rule = PSKV_RULE_ADAM, .amsgrad = 1, .rescale = 1};
static const pskv_optimizer rowwise = {.rule = PSKV_RULE_ROWWISE_ADAGRAD, .rescale = 1};

static pskv_key_spec table_of(const pskv_optimizer *optimizer, uint64_t most_rows)
{
    pskv_key_spec spec = {.name = "t", .dtype = PSKV_FLOAT32, .ndim = 1, .count = 3, .table = true};
    spec.optimizer = *optimizer;
    spec.num_chunks = 1;
    spec.max_bytes = most_rows * pskv_key_row_cost(&spec);
    return spec;
}

/* Another id with the same tag. */
static uint64_t twin_of(uint32_t id)
{
    uint64_t twin = UINT64_C(7) << 32 | (id ^ (uint32_t)pskv_mix(7));
    CU_ASSERT_FATAL(tag_of(twin) == tag_of(id));
    return twin;
}

static void expect_row(pskv_row_store *store, uint32_t row, uint64_t id, pskv_row_purpose purpose,
                       const pskv_step_arrays *got)
{
    CU_ASSERT_FATAL((row == PSKV_NO_ROW) == !got->weights);
    if (row == PSKV_NO_ROW)
        return;
    CU_ASSERT_FATAL(*id_of(store, row) == id); /* so no later id of the batch has evicted it */
    CU_ASSERT_FATAL(got->weights == pskv_row_store_value(store, row));
    void *slots[PSKV_STEP_SLOTS];
    CU_ASSERT_FATAL(purpose != PSKV_ROWS_TO_UPDATE || (pskv_row_store_state(store, row, slots) &&
                                                       !memcmp(slots, got->slots, sizeof slots)));
}

static void compare(pskv_row_store *batched, pskv_row_store *plain, const uint64_t *ids,
                    size_t count, pskv_row_purpose purpose)
{
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    for (size_t done; count > 0; count -= done, ids += done) {
        done = pskv_rows_resolve(batched, ids, count, purpose, rows);
        CU_ASSERT_FATAL(done > 0 && done <= count);
        for (size_t i = 0; i < done; i++) {
            uint32_t row = purpose == PSKV_ROWS_TO_PEEK ? pskv_row_store_find(plain, ids[i])
                                                        : pskv_row_store_use(plain, ids[i]);
            expect_row(batched, row, ids[i], purpose, &rows[i]);
        }
    }
    CU_ASSERT_FATAL(batched->count == plain->count && batched->evictions == plain->evictions);
    CU_ASSERT_EQUAL(batched->full, plain->full);
}

/* Wide ids are only looked for at first, and later get rows. */
static void run(uint64_t random, const pskv_optimizer *optimizer, uint64_t most_rows,
                uint64_t allowance)
{
    pskv_key_spec spec = table_of(optimizer, most_rows);
    pskv_row_store *batched = pskv_row_store_new(&spec), *plain = pskv_row_store_new(&spec);
    batched->allowance = plain->allowance = allowance;
    for (size_t call = 0; call < 120; call++) {
        pskv_row_purpose purpose = (pskv_row_purpose)pskv_random_below(&random, 3);
        bool has_twins = purpose == PSKV_ROWS_TO_PEEK || call > 80;
        uint64_t ids[MOST_IDS], count = pskv_random_below(&random, MOST_IDS);
        for (size_t i = 0; i < count; i++) {
            ids[i] = pskv_random_below(&random, 1 + pskv_random_below(&random, 20000));
            ids[i] = has_twins && i % 4 == 0 ? twin_of((uint32_t)ids[i]) : ids[i];
        }
        if (purpose == PSKV_ROWS_TO_UPDATE)
            CU_ASSERT(pskv_row_store_begin_update(batched, optimizer) &&
                      pskv_row_store_begin_update(plain, optimizer));
        compare(batched, plain, ids, count, purpose);
    }
    CU_ASSERT(most_rows ? plain->evictions > 0 : plain->count >= PSKV_MIN(allowance, 8000));
    pskv_row_store_free(batched);
    pskv_row_store_free(plain);
}

static void a_batch_finds_creates_and_evicts_as_single_ids_do(void)
{
    static const uint64_t limits[] = {0, 1, 50, 5000};
    for (size_t i = 0; i < 2 * PSKV_COUNT(limits); i++)
        run(i, i % 2 ? &adam : &rowwise, limits[i / 2], UINT64_MAX);
    run(9, &adam, 0, 1000);
    run(10, &rowwise, 0, 0);
}

static void a_copy_that_has_an_id_twice_gives_one_of_its_rows(void)
{
    pskv_key_spec spec = table_of(&rowwise, 0);
    pskv_row_store *store = pskv_row_store_new(&spec);
    const uint64_t ids[] = {9, 5, 8, 5, 7, 6, 4};
    for (uint32_t row = 0; row < PSKV_COUNT(ids); row++)
        CU_ASSERT_FATAL(pskv_row_store_claim(store, row, ids[row]));
    compare(store, store, ids, PSKV_COUNT(ids), PSKV_ROWS_TO_PEEK);
    pskv_row_store_free(store);
}

UNIT_CASES(UNIT_CASE(a_batch_finds_creates_and_evicts_as_single_ids_do),
           UNIT_CASE(a_copy_that_has_an_id_twice_gives_one_of_its_rows))
