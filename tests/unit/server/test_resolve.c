/* Resolving ids in batches, against finding them one at a time. */
#include "common/base/random.h"
#include "common/tensor/kernels.h"
#include "server/table/blocks.h"
#include "server/table/life.h"
#include "server/table/resolve.h"
#include "tests/unit/support/unit.h"

static const pskv_optimizer adam = {.rule = PSKV_RULE_ADAM, .amsgrad = 1, .rescale = 1};
static const pskv_optimizer rowwise = {.rule = PSKV_RULE_ROWWISE_ADAGRAD, .rescale = 1};

static pskv_key_spec table_of(const pskv_optimizer *optimizer, uint64_t most_rows)
{
    pskv_key_spec spec = {.name = "t", .dtype = PSKV_FLOAT32, .ndim = 1, .count = 3, .table = true};
    spec.optimizer = *optimizer;
    spec.num_chunks = spec.min_count = 1;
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
    CU_ASSERT_FATAL(*id_of(store, row) == id);
    CU_ASSERT_FATAL(got->weights == pskv_row_store_value(store, row));
    void *slots[PSKV_STEP_SLOTS];
    CU_ASSERT_FATAL(purpose < PSKV_ROWS_TO_UPDATE || (pskv_row_store_state(store, row, slots) &&
                                                      !memcmp(slots, got->slots, sizeof slots)));
}

static void compare(pskv_row_store *store, const uint64_t *ids, size_t count,
                    pskv_row_purpose purpose)
{
    pskv_step_arrays rows[PSKV_ROWS_AT_ONCE];
    uint64_t expired[PSKV_ROWS_AT_ONCE];
    size_t num_expired = pskv_rows_resolve(store, ids, count, purpose, rows, expired), seen = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t row = pskv_row_store_find(store, ids[i]);
        bool is_dead = row != PSKV_NO_ROW && has_expired(store, row);
        CU_ASSERT_FATAL(!is_dead || (seen < num_expired && expired[seen++] == ids[i]));
        expect_row(store, is_dead ? PSKV_NO_ROW : row, ids[i], purpose, &rows[i]);
    }
    CU_ASSERT_FATAL(seen == num_expired);
}

/* Wide ids are only looked for at first, and later get rows. */
static void run(uint64_t random, const pskv_optimizer *optimizer, uint64_t most_rows, uint64_t ttl)
{
    pskv_key_spec spec = table_of(optimizer, most_rows);
    spec.ttl = ttl;
    pskv_row_store *store = pskv_row_store_new(&spec);
    store->allowance_bytes = UINT64_MAX / 2;
    for (size_t call = 0; call < 160; call++, store->version++) {
        pskv_row_purpose purpose =
            (pskv_row_purpose)pskv_random_below(&random, PSKV_ROWS_TO_UPDATE_NEW + 1);
        bool has_twins = purpose == PSKV_ROWS_TO_PEEK || call > 100;
        uint64_t ids[PSKV_ROWS_AT_ONCE], count = pskv_random_below(&random, PSKV_ROWS_AT_ONCE + 1);
        for (size_t i = 0; i < count; i++) {
            ids[i] = pskv_random_below(&random, 1 + pskv_random_below(&random, 20000));
            ids[i] = has_twins && i % 4 == 0 ? twin_of((uint32_t)ids[i]) : ids[i];
        }
        CU_ASSERT(purpose < PSKV_ROWS_TO_UPDATE || pskv_row_store_begin_update(store, optimizer));
        compare(store, ids, count, purpose);
        for (size_t i = 0; i < count && purpose != PSKV_ROWS_TO_PEEK; i++) {
            if (i % 7 == 0)
                pskv_life_delete(store, ids[i]);
            else
                CU_ASSERT_FATAL(pskv_life_admit(store, pskv_kernels_select("auto"), &ids[i], 1,
                                                &(uint16_t){0}));
        }
    }
    CU_ASSERT(most_rows ? store->dropped.evicted + store->dropped.expired > 0
                        : store->count >= 8000);
    pskv_row_store_free(store);
}

static void a_batch_finds_what_single_ids_do_as_rows_come_and_go(void)
{
    static const uint64_t limits[] = {0, 1, 50, 5000};
    for (size_t i = 0; i < 4 * PSKV_COUNT(limits); i++)
        run(i, i % 2 ? &adam : &rowwise, limits[i / 4], i & 2 ? 20 : 0);
}

static void a_copy_that_has_an_id_twice_gives_one_of_its_rows(void)
{
    pskv_key_spec spec = table_of(&rowwise, 0);
    pskv_row_store *store = pskv_row_store_new(&spec);
    const uint64_t ids[] = {9, 5, 8, 5, 7, 6, 4};
    for (uint32_t row = 0; row < PSKV_COUNT(ids); row++)
        CU_ASSERT_FATAL(pskv_row_store_claim(store, row, ids[row]));
    store->may_share_tags = true; /* as reading the copy notes */
    compare(store, ids, PSKV_COUNT(ids), PSKV_ROWS_TO_PEEK);
    pskv_row_store_free(store);
}

UNIT_CASES(UNIT_CASE(a_batch_finds_what_single_ids_do_as_rows_come_and_go),
           UNIT_CASE(a_copy_that_has_an_id_twice_gives_one_of_its_rows))
