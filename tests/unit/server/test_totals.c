/* An update reads a row's only gradient where it lies, unless it has to check or change it. */
#include <stdlib.h>

#include "common/base/random.h"
#include "server/table/update.h"
#include "tests/unit/support/unit.h"

enum {
    DIM = 19,
    IDS = 1500,
    WORKERS = 3
};

typedef struct __attribute__((packed)) record {
    uint64_t id;
    float row[DIM];
} record;

static record records[WORKERS][IDS], before[WORKERS][IDS];

static pskv_update draw_update(uint64_t *random, pskv_term *terms, const pskv_optimizer *optimizer)
{
    pskv_update update = {{.list = terms, .count = 1 + pskv_random_below(random, WORKERS)},
                          .optimizer = optimizer};
    for (size_t worker = 0; worker < update.terms.count; worker++) {
        record *next = records[worker];
        for (uint64_t id = 0; id < IDS; id++) {
            next->id = id;
            for (size_t i = 0; i < DIM; i++)
                next->row[i] = i == 0 ? -0.0F : (float)pskv_random_unit(random) - 0.5F;
            next += pskv_random_below(random, 2);
        }
        terms[worker] = (pskv_term){records[worker], pskv_random_below(random, 2) ? 1 : 0.5,
                                    .size = (size_t)(next - records[worker]) * sizeof(record)};
        update.total_weight += terms[worker].weight;
    }
    return update;
}

static void compare(uint64_t random, pskv_reduce reduce, const pskv_optimizer *optimizer)
{
    const pskv_kernels *kernels = pskv_kernels_select("auto");
    pskv_key_spec spec = {.name = "t",
                          .min_count = 1,
                          .dtype = PSKV_FLOAT32,
                          .ndim = 1,
                          .count = DIM,
                          .table = true,
                          .reduce = reduce,
                          .optimizer = *optimizer,
                          .num_chunks = 1};
    pskv_row_store *stores[] = {pskv_row_store_new(&spec), pskv_row_store_new(&spec)};
    for (size_t step = 0; step < 12; step++) {
        pskv_term terms[WORKERS];
        pskv_update update = draw_update(&random, terms, optimizer);
        memcpy(before, records, sizeof before);
        for (size_t i = 0; i < 2; i++) {
            stores[i]->allowance_bytes = UINT32_MAX;
            update.check_finite = i == 1;
            CU_ASSERT_FATAL(pskv_rows_update(stores[i], kernels, &update));
        }
        CU_ASSERT_FATAL(memcmp((uint8_t *)before, (uint8_t *)records, sizeof before) == 0);
    }
    CU_ASSERT_FATAL(stores[0]->count > IDS / 2 && stores[0]->count == stores[1]->count);
    for (uint32_t row = 0; row < stores[0]->count; row++)
        CU_ASSERT_FATAL(memcmp(pskv_row_store_value(stores[0], row),
                               pskv_row_store_value(stores[1], row), stores[0]->row_bytes) == 0);
    pskv_row_store_free(stores[0]);
    pskv_row_store_free(stores[1]);
}

static void every_rule_gives_the_same_bits_either_way_and_leaves_the_records_alone(void)
{
    uint64_t seed = 0;
    for (pskv_rule rule = PSKV_RULE_ASSIGN; rule <= PSKV_RULE_ROWWISE_ADAGRAD; rule++) {
        for (size_t option = 0; option < 4; option++) {
            pskv_optimizer optimizer = PSKV_OPTIMIZER_INIT;
            CU_ASSERT_FATAL(pskv_optimizer_defaults(rule, &optimizer, NULL) == PSKV_OK);
            optimizer.rescale = option == 1 ? 0.3 : 1;
            optimizer.clip = option == 2 ? 0.2 : 0;
            optimizer.weight_decay = option == 3 ? 0.1 : 0;
            compare(seed++, PSKV_SUM, &optimizer);
            compare(seed++, PSKV_MEAN, &optimizer);
        }
    }
}

UNIT_CASES(UNIT_CASE(every_rule_gives_the_same_bits_either_way_and_leaves_the_records_alone))
