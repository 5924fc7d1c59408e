/* pskv_lookup.h, in a one-process store. What pooling computes is tested with the kernels. */
#include "pskv.h"
#include "tests/unit/support/unit.h"
#include "worker/lib/rows/lookup.h"

#define REFUSED(call, text)                                                                        \
    do {                                                                                           \
        CU_ASSERT_EQUAL(call, PSKV_ERR_ARGUMENT);                                                  \
        ASSERT_CONTAINS(error.message, text);                                                      \
    } while (0)

static pskv_error error;
static const uint64_t ids[] = {2, 0, 2, 3};
static const pskv_feature features[] = {
    {"a", 4, .ids = ids}, {"b", 1, .ids = ids}, {"a", 2, .ids = ids}};

/* Row r of both tables starts as (r, 10 r), and pushes are added. */
static pskv_store *open_store(void)
{
    pskv_options options = PSKV_OPTIONS_INIT;
    options.local = 1;
    pskv_store *store;
    CU_ASSERT_FATAL(pskv_open(&options, &store, &error) == PSKV_OK);
    pskv_optimizer add = PSKV_OPTIMIZER_INIT;
    pskv_optimizer_defaults(PSKV_RULE_ADD, &add, NULL);
    pskv_table_options table = PSKV_TABLE_OPTIONS_INIT;
    table.dim = 2;
    table.rows = table.num_values = 4;
    table.values = (float[]){0, 0, 1, 10, 2, 20, 3, 30};
    table.optimizer = &add;
    CU_ASSERT_FATAL(pskv_init_table(store, "a", &table, &error) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_init_table(store, "b", &table, &error) == PSKV_OK);
    return store;
}

static void close_store(pskv_store *store)
{
    CU_ASSERT(pskv_close(store, &error) == PSKV_OK);
    pskv_free(store);
}

static pskv_lookup *look_up(pskv_store *store, uint64_t count)
{
    pskv_lookup *lookup = NULL;
    CU_ASSERT_FATAL(pskv_lookup_create(store, features, count, &lookup, &error) == PSKV_OK);
    return lookup;
}

static pskv_status exchange(pskv_store *store, const pskv_gradient_item *pushes, uint64_t count,
                            pskv_lookup *pull)
{
    pskv_ticket ticket;
    pskv_status status =
        pskv_exchange_rows_async(store, pushes, count, &pull, pull != NULL, NULL, &ticket, &error);
    return status == PSKV_OK ? pskv_wait(store, ticket, -1, &error) : status;
}

static pskv_gradient *ones(const pskv_lookup *lookup)
{
    pskv_bag_gradients given = {.values = (float[]){1, 1, 1, 1, 1, 1, 1, 1}};
    pskv_gradient *gradient = NULL;
    CU_ASSERT_FATAL(pskv_lookup_differentiate(lookup, &given, &gradient, &error) == PSKV_OK);
    return gradient;
}

static void a_step_pools_shared_tables_and_its_push_carries_the_next_pull(void)
{
    pskv_store *store = open_store();
    pskv_lookup *lookup = look_up(store, 3), *next = look_up(store, 1);
    float out[2][6] = {0}, weights_out[4];
    const pskv_bags bags[] = {
        {PSKV_POOL_SUM, 2, (int64_t[]){0, 3}, (float[]){1, 1, 2, 4}, out[0], 6},
        {PSKV_POOL_MAX, 2, (int64_t[]){0, 0}, NULL, out[0] + 2, 6},
        {PSKV_POOL_MEAN, 1, NULL, NULL, out[0] + 4, 6},
    };
    CU_ASSERT_FATAL(exchange(store, NULL, 0, lookup) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_lookup_pool(lookup, bags, &error) == PSKV_OK);
    const float pooled[] = {6, 60, 0, 0, 1, 10, 12, 120, 2, 20, 0, 0};
    for (size_t i = 0; i < 12; i++)
        CU_ASSERT_EQUAL(out[i / 6][i % 6], pooled[i]);

    const pskv_bag_gradients given[] = {
        {(float[]){1, 0, 0, 1}, 0, weights_out}, {0}, {.values = (float[]){2, 2}}};
    pskv_gradient *made[3];
    CU_ASSERT_FATAL(pskv_lookup_differentiate(lookup, given, made, &error) == PSKV_OK);
    CU_ASSERT(made[0] && !made[1] && !made[2] && pskv_gradient_is_finite(made[0]));
    CU_ASSERT(weights_out[0] == 2 && weights_out[1] == 0 && weights_out[3] == 30);
    pskv_gradient_item pushes[] = {{"a", made[0], 1}, {"a", ones(next), 100}, {"b", NULL, 1}};
    CU_ASSERT_FATAL(exchange(store, pushes, 3, next) == PSKV_OK);
    CU_ASSERT_FATAL(pskv_lookup_pool(next, &(pskv_bags){.count = 4, .out = out}, &error) ==
                    PSKV_OK);
    const float stepped[] = {206, 221, 102, 101, 206, 221, 103, 134};
    for (size_t i = 0; i < 8; i++)
        CU_ASSERT_EQUAL(out[i / 6][i % 6], stepped[i]);
    uint64_t version;
    for (size_t i = 0; i < 2; i++)
        CU_ASSERT(pskv_version(store, features[i].key, &version, &error) == PSKV_OK &&
                  version == 1);

    close_store(store);
    pskv_gradient_free(pushes[0].gradient);
    pskv_gradient_free(pushes[1].gradient);
    pskv_lookup_free(lookup);
    pskv_lookup_free(next);
}

static void a_lookup_matches_only_its_own_features(void)
{
    pskv_store *store = open_store();
    pskv_lookup *lookup = look_up(store, 1);
    pskv_feature others[] = {{"b", 4, .ids = ids},
                             {"a", 3, .ids = ids},
                             {"a", 4, .ids = (uint64_t[]){2, 0, 3, 2}},
                             {"a", 4, ids, .padding = PSKV_PADDING_SKIPPED}};
    CU_ASSERT(pskv_lookup_matches(lookup, features, 1) &&
              !pskv_lookup_matches(lookup, features, 2));
    for (size_t i = 0; i < 4; i++)
        CU_ASSERT_FALSE(pskv_lookup_matches(lookup, &others[i], 1));
    pskv_dtype dtype;
    CU_ASSERT(pskv_lookup_dim(lookup, 0, &dtype) == 2 && dtype == PSKV_FLOAT32);
    CU_ASSERT_EQUAL(pskv_lookup_dim(lookup, 1, NULL), 0);
    pskv_lookup_free(lookup);
    close_store(store);
}

static void wrong_features_and_bags_are_refused_and_nothing_is_written(void)
{
    pskv_store *store = open_store();
    pskv_lookup *lookup = NULL;
    pskv_feature past = {"a", 2, .ids = (uint64_t[]){1, 4}}, null = {"a", .count = 1};
    REFUSED(pskv_lookup_create(store, &past, 1, &lookup, &error), "id 4 (at position 1)");
    REFUSED(pskv_lookup_create(store, &null, 1, &lookup, &error), "ids are NULL");
    CU_ASSERT(pskv_lookup_create(store, &(pskv_feature){.key = "c"}, 1, &lookup, &error) ==
              PSKV_ERR_NO_KEY);
    lookup = look_up(store, 2);
    float first[8] = {7}, out[4];
    pskv_bags bags[] = {{.count = 4, .out = first}, {.count = 1, .out = out}};
    REFUSED(pskv_lookup_pool(lookup, bags, &error), "no rows yet");
    CU_ASSERT_FATAL(exchange(store, NULL, 0, lookup) == PSKV_OK);
    const struct {
        pskv_bags bags;
        const char *why;
    } wrong[] = {
        {{PSKV_POOL_NONE, 2, .out = out}, "a row for each of the 1 ids"},
        {{PSKV_POOL_SUM, 2, .out = out}, "do not make 2 bags"},
        {{PSKV_POOL_SUM, 2, (int64_t[]){1, 1}, .out = out}, "must start at 0"},
        {{PSKV_POOL_SUM, 2, (int64_t[]){0, 2}, .out = out}, "offset 1 is 2"},
        {{PSKV_POOL_SUM, 2, (int64_t[]){0, -1}, .out = out}, "offset 1 is -1"},
        {{PSKV_POOL_MEAN, 1, NULL, out, .out = out}, "only a sum takes weights"},
        {{PSKV_POOL_SUM, 1, .out = out, .stride = 1}, "less than dim"},
        {{PSKV_POOL_SUM, .count = 1}, "out is NULL"},
        {{(pskv_pooling)4, 1, .out = out}, "no pooling"},
    };
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        bags[1] = wrong[i].bags;
        REFUSED(pskv_lookup_pool(lookup, bags, &error), wrong[i].why);
        ASSERT_CONTAINS(error.message, "table \"b\"");
    }
    CU_ASSERT_EQUAL(first[0], 7);
    pskv_lookup_free(lookup);
    close_store(store);
}

static void a_refused_exchange_spends_no_gradient(void)
{
    pskv_store *store = open_store(), *other = open_store();
    pskv_lookup *lookup = look_up(store, 1), *foreign = look_up(other, 1);
    pskv_gradient_item twice[] = {{"a", ones(lookup), 1}, {"a", NULL, 1}};
    twice[1].gradient = twice[0].gradient;
    REFUSED(exchange(store, twice, 2, NULL), "one gradient twice");
    REFUSED(exchange(store, &(pskv_gradient_item){"b", twice->gradient, 1}, 1, NULL),
            "another table's");
    REFUSED(exchange(store, &(pskv_gradient_item){"a", .gradient = twice->gradient}, 1, NULL),
            "scale of 0");
    REFUSED(exchange(other, twice, 1, NULL), "another table's");
    REFUSED(exchange(store, twice, 1, foreign), "of another store");
    CU_ASSERT_FATAL(exchange(store, twice, 1, lookup) == PSKV_OK);
    REFUSED(exchange(store, twice, 1, NULL), "pushed already");
    float rows[8];
    CU_ASSERT(pskv_lookup_pool(lookup, &(pskv_bags){.count = 4, .out = rows}, &error) == PSKV_OK);
    CU_ASSERT(rows[0] == 4 && rows[2] == 1 && rows[7] == 31);
    pskv_gradient_free(twice->gradient);
    pskv_lookup_free(lookup);
    pskv_lookup_free(foreign);
    close_store(store);
    close_store(other);
}

static void rows_stay_in_their_message_until_the_next_pull_or_the_end(void)
{
    pskv_store *store = open_store();
    pskv_lookup *lookup = look_up(store, 1);
    const pskv_lookup_table *table = lookup->tables;
    pskv_buffer *message = pskv_buffer_copy((float[]){7, 7, 7, 7, 7, 7}, 6 * sizeof(float));
    float out[8];
    for (int pulls = 0; pulls < 2; pulls++) {
        CU_ASSERT_FATAL(exchange(store, NULL, 0, lookup) == PSKV_OK);
        CU_ASSERT_FALSE(pskv_buffer_is_shared(message));
        CU_ASSERT(pskv_lookup_pool(lookup, &(pskv_bags){.count = 4, .out = out}, NULL) == PSKV_OK);
        CU_ASSERT(out[1] == 20 && out[3] == 0 && out[7] == 30);
        for (uint32_t chunk = 0; chunk < table->num_chunks; chunk++)
            if (table->starts[chunk] < table->starts[chunk + 1])
                pskv_lookup_keep_rows(table, chunk, pskv_slice_of(message));
        CU_ASSERT(pskv_lookup_pool(lookup, &(pskv_bags){.count = 4, .out = out}, NULL) == PSKV_OK);
        CU_ASSERT(out[1] == 7 && out[3] == 7 && out[7] == 7);
    }
    close_store(store);
    pskv_lookup_free(lookup);
    CU_ASSERT_FALSE(pskv_buffer_is_shared(message));
    pskv_buffer_unref(message);
}

UNIT_CASES(UNIT_CASE(rows_stay_in_their_message_until_the_next_pull_or_the_end),
           UNIT_CASE(a_step_pools_shared_tables_and_its_push_carries_the_next_pull),
           UNIT_CASE(a_lookup_matches_only_its_own_features),
           UNIT_CASE(wrong_features_and_bags_are_refused_and_nothing_is_written),
           UNIT_CASE(a_refused_exchange_spends_no_gradient))
