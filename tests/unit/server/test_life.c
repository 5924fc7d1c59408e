/* A chunk whose rows come and go: the pace of expiry, scans, copies for a backup, and views. */
#include "common/model/optimizer.h"
#include "server/store/copying.h"
#include "server/table/blocks.h"
#include "server/table/chunk.h"
#include "server/table/expiry.h"
#include "server/table/life.h"
#include "server/table/pinned_candidates.h"
#include "server/table/pinned_rows.h"
#include "server/table/read.h"
#include "server/table/store.h"
#include "server/table/update.h"
#include "tests/unit/support/heap.h"
#include "tests/unit/support/store_bytes.h"
#include "tests/unit/support/unit.h"

enum {
    DIM = 2,
    MOST_IDS = 200
};

static pskv_key_spec table_of(uint32_t min_count, uint64_t ttl, uint64_t max_bytes)
{
    return (pskv_key_spec){.name = "t",
                           .dtype = PSKV_FLOAT32,
                           .ndim = 1,
                           .count = DIM,
                           .table = true,
                           .optimizer = {.rule = PSKV_RULE_ADAGRAD, .lr = 1, .rescale = 1},
                           .min_count = min_count,
                           .ttl = ttl,
                           .max_bytes = max_bytes,
                           .num_chunks = 1,
                           .chunk_elements = 1000};
}

static pskv_row_store *open_store(const pskv_key_spec *spec)
{
    pskv_row_store *store = pskv_row_store_new(spec);
    store->allowance_bytes = UINT64_MAX / 2;
    return store;
}

static void push(pskv_row_store *store, const uint64_t *ids, size_t count)
{
    struct {
        uint64_t id;
        float row[DIM];
    } records[MOST_IDS];
    for (size_t i = 0; i < count; i++) {
        records[i].id = ids[i];
        records[i].row[0] = records[i].row[1] = (float)(1 + i % 3);
    }
    pskv_term term = {records, 1, .size = count * sizeof *records};
    pskv_update update = {{.list = &term, .count = 1}, 1, .optimizer = &store->spec->optimizer};
    CU_ASSERT_FATAL(pskv_rows_update(store, pskv_kernels_select("auto"), &update));
}

static void set(pskv_row_store *store, uint64_t id)
{
    pskv_life_set(store, id, &id);
}

static pskv_count_cursor count(const pskv_row_store *store)
{
    pskv_count_cursor cursor = {0};
    while (!cursor.is_done)
        pskv_expiry_count(store, NULL, &cursor);
    return cursor;
}

static void what_expires_at_once_is_removed_in_small_steps_and_counted_at_once(void)
{
    enum {
        MANY = 1200000,
        TTL = 3
    };
    pskv_key_spec spec = table_of(3, TTL, 0);
    size_t before = heap_bytes();
    pskv_row_store *store = open_store(&spec);
    for (uint64_t id = 1; id <= MANY; id++) {
        set(store, id);
        pskv_life_add_candidate(store, (pskv_saved_candidate){~id, .count = 1});
    }
    size_t most_bytes = heap_bytes() - before;
    for (int updates = 1; store->count > 1 || store->candidates.count > 0; updates++) {
        uint64_t rows = store->count, candidates = store->candidates.count;
        push(store, &(uint64_t){1}, 1);
        CU_ASSERT_FATAL(rows - store->count <= 2100 && updates < 1000);
        CU_ASSERT_FATAL(candidates - store->candidates.count <= MANY / 50);
        if (updates > TTL + 1 && updates % 100 != 0)
            continue;
        pskv_count_cursor counted = count(store);
        bool live = updates <= TTL;
        CU_ASSERT_FATAL(counted.rows == (live ? MANY : 1) &&
                        counted.candidates == (live ? MANY : 0));
        CU_ASSERT_FATAL(counted.dropped.expired == (live ? 0 : MANY - 1));
    }
    CU_ASSERT(PSKV_MAX(heap_bytes(), before) - before <= most_bytes / 100);
    pskv_row_store_free(store);
}

/* Every id is new, so at most `ttl` updates' ids are alive. */
static void expiry_keeps_pace_with_a_stream(void)
{
    static const uint64_t ttls[] = {1, 8, 64, 500};
    for (size_t i = 0; i < 2 * PSKV_COUNT(ttls); i++) {
        pskv_key_spec spec = table_of(i % 2 ? 3 : 1, ttls[i / 2], 0);
        pskv_row_store *store = open_store(&spec);
        for (uint64_t next = 0, ids[MOST_IDS]; store->version < 4 * spec.ttl + 10;) {
            for (size_t each = 0; each < MOST_IDS; each++)
                ids[each] = next++;
            push(store, ids, MOST_IDS);
            CU_ASSERT_FATAL(store->count + store->candidates.count <=
                            (spec.ttl + spec.ttl / 8 + 1) * MOST_IDS);
        }
        pskv_count_cursor counted = count(store);
        CU_ASSERT(counted.rows + counted.candidates == spec.ttl * MOST_IDS);
        pskv_row_store_free(store);
    }
}

static void a_table_with_a_little_room_beside_its_living_rows_evicts_none(void)
{
    pskv_key_spec spec = table_of(1, 400, 0);
    spec.max_bytes = 41000 * pskv_key_row_cost(&spec);
    pskv_row_store *store = open_store(&spec);
    for (uint64_t next = 0, ids[100]; store->version < 2000;) {
        for (size_t each = 0; each < PSKV_COUNT(ids); each++)
            ids[each] = next++;
        push(store, ids, PSKV_COUNT(ids));
    }
    CU_ASSERT(store->dropped.evicted == 0 && count(store).rows == 40000);
    pskv_row_store_free(store);
}

/* Ids with an odd number have the tag of the one before. */
static uint64_t twin_id(uint32_t number)
{
    uint64_t id = number / 2;
    return number % 2 ? UINT64_C(7) << 32 | (id ^ (uint32_t)pskv_mix(7)) : id;
}

/* Between its steps, other rows come and go so that the index splits, grows and shrinks. */
static void scan_while_it_changes(uint32_t staying, uint64_t at_once)
{
    const uint64_t first_other = UINT64_C(1) << 50;
    pskv_key_spec spec = table_of(1, 0, 0);
    pskv_row_store *store = open_store(&spec);
    uint8_t *times = pskv_memory_new(staying, 1);
    for (uint32_t number = 0; number < staying; number++) {
        set(store, ~(uint64_t)number);
        pskv_life_set(store, twin_id(number), &(uint64_t){number});
    }
    uint64_t others = 0, step = 0;
    for (pskv_scan_cursor cursor = {0}; cursor.order < PSKV_SCAN_END; step++) {
        cursor.count = at_once;
        pskv_buffer *answer = pskv_rows_scan(store, NULL, pskv_kernels_select("auto"), cursor);
        memcpy(&cursor, answer->data, sizeof cursor);
        CU_ASSERT_FATAL(cursor.count <= at_once);
        const uint64_t *ids = (const uint64_t *)(answer->data + sizeof cursor),
                       *rows = ids + cursor.count;
        for (size_t i = 0; i < cursor.count; i++) {
            CU_ASSERT_FATAL(ids[i] ==
                            (ids[i] < first_other ? twin_id((uint32_t)rows[i]) : rows[i]));
            if (ids[i] < first_other)
                times[rows[i]]++;
        }
        pskv_buffer_unref(answer);
        pskv_life_delete(store, ~step);
        for (uint64_t wanted = step % 64 < 32 ? step % 64 * 300 : 0; others != wanted;) {
            if (others < wanted)
                set(store, first_other + others++);
            else
                pskv_life_delete(store, first_other + --others);
        }
    }
    for (uint32_t number = 0; number < staying; number++)
        CU_ASSERT_FATAL(times[number] == 1);
    free(times);
    pskv_row_store_free(store);
}

static void a_scan_gives_once_each_row_that_stays(void)
{
    scan_while_it_changes(0, 10);
    scan_while_it_changes(100, 1);
    scan_while_it_changes(1000, 7);
    scan_while_it_changes(50000, 1000);
}

static void change(pskv_row_store *store, uint64_t random)
{
    uint64_t ids[MOST_IDS] = {0}, some = pskv_random_below(&random, MOST_IDS);
    for (size_t i = 0; i < some; i++)
        ids[i] = pskv_random_below(&random, 1 + pskv_random_below(&random, 8000));
    push(store, ids, some);
    for (size_t i = 0; i < some / 8; i++)
        (i % 2 ? set : pskv_life_delete)(store, pskv_random_below(&random, 8000));
}

static void new_candidates_keep_to_max_bytes_and_to_the_servers_room(void)
{
    const uint64_t room = 20000;
    for (int evicts = 0; evicts < 2; evicts++) {
        pskv_key_spec spec = table_of(3, 0, evicts ? room : 0);
        pskv_row_store *store = open_store(&spec);
        store->allowance_bytes = evicts ? 2 * room : room;
        for (uint64_t next = 0; next < room;) {
            uint64_t ids[MOST_IDS];
            for (size_t i = 0; i < MOST_IDS; i++)
                ids[i] = next++;
            push(store, ids, MOST_IDS);
            CU_ASSERT_FATAL(store->candidates.count == PSKV_MIN(next, room / PSKV_CANDIDATE_BYTES));
        }
        CU_ASSERT(store->full == !evicts);
        pskv_row_store_free(store);
    }
}

static void expect_same(pskv_row_store *const *stores)
{
    size_t rows = stores[0]->count, candidates = stores[0]->candidates.count;
    CU_ASSERT_FATAL(rows > 0 && rows == stores[1]->count &&
                    candidates == stores[1]->candidates.count);
    size_t sizes[2];
    uint8_t *bytes[] = {store_bytes(stores[0], &sizes[0]), store_bytes(stores[1], &sizes[1])};
    CU_ASSERT_FATAL(sizes[0] == sizes[1] && memcmp(bytes[0], bytes[1], sizes[0]) == 0);
    free(bytes[0]);
    free(bytes[1]);
}

static void change_rule_at_times(pskv_key_spec *spec, uint64_t *random, uint64_t once_in)
{
    static const pskv_rule rules[] = {PSKV_RULE_ADAGRAD, PSKV_RULE_ADAM, PSKV_RULE_SGD,
                                      PSKV_RULE_ROWWISE_ADAGRAD};
    if (pskv_random_below(random, once_in) == 0)
        pskv_optimizer_defaults(rules[pskv_random_below(random, PSKV_COUNT(rules))],
                                &spec->optimizer, NULL);
}

/* As in a server, a store that outruns its copy waits for it. A save's view comes and goes beside
 * the copy's. */
static void copy_in_steps(table *chunks, pskv_key_spec *spec, uint64_t random)
{
    pskv_copying copying = {0};
    pskv_chunk_view *saved = NULL;
    for (bool has_more = true; has_more;) {
        change_rule_at_times(spec, &random, 40);
        if (!copying.is_outrun)
            change(chunks[0].rows, pskv_random_next(&random));
        if (pskv_random_below(&random, 20) == 0)
            pskv_copying_pause(&copying);
        if (pskv_random_below(&random, 5) == 0) {
            if (saved)
                pskv_chunk_view_free(saved);
            saved = saved ? NULL : pskv_chunk_view_new(&chunks[0].store, 0, 0);
        }
        pskv_codec codec;
        pskv_codec_write(&codec, 0);
        has_more = pskv_copying_step(&copying, &chunks[0].store, &codec);
        pskv_slice step = pskv_codec_output(&codec);
        pskv_codec_read(&codec, step);
        pskv_table_store.take_copy(&chunks[1].store, &codec);
        CU_ASSERT_FATAL(pskv_codec_done(&codec));
        pskv_slice_drop(&step);
    }
    if (saved)
        pskv_chunk_view_free(saved);
}

static void copy_while_it_changes(uint64_t random, pskv_key_spec spec)
{
    spec.chunk_elements = 100 + (uint32_t)pskv_random_below(&random, 1000);
    pskv_optimizer_defaults(PSKV_RULE_ADAGRAD, &spec.optimizer, NULL);
    pskv_budget budget = {0};
    pskv_account account = {.budget = &budget};
    pskv_chunk_store store = {&pskv_table_store, &spec, .account = &account};
    table chunks[] = {{store, .rows = open_store(&spec)}, {.store = store}};
    for (int i = 0; i < 100; i++)
        change(chunks[0].rows, pskv_random_next(&random));
    pskv_table_count_bytes(&chunks[0]);
    copy_in_steps(chunks, &spec, pskv_random_next(&random));
    CU_ASSERT_EQUAL(budget.pinned_bytes, 0);
    pskv_row_store *stores[] = {chunks[0].rows, chunks[1].rows};
    stores[1]->allowance_bytes = stores[0]->allowance_bytes;
    expect_same(stores);
    for (int i = 0; i < 100; i++) {
        uint64_t seed = pskv_random_next(&random);
        change(stores[0], seed);
        change(stores[1], seed);
    }
    expect_same(stores);
    CU_ASSERT(!spec.max_bytes || pskv_row_store_bytes(stores[0], NULL) <= spec.max_bytes);
    pskv_row_store_free(stores[0]);
    pskv_row_store_free(stores[1]);
}

static void a_copy_that_was_made_under_changes_goes_on_as_its_original_does(void)
{
    for (uint64_t i = 0; i < 96; i++)
        copy_while_it_changes(i, table_of(i & 1 ? 3 : 1, i & 2 ? 10 + i : 0, i & 4 ? 30000 : 0));
}

/* `records` has the rows as they were. */
static void expect_rows(const pskv_pinned_rows *pinned, const uint8_t *records)
{
    const pskv_row_store *rows = &pinned->rows;
    pskv_bits all = {0};
    pskv_bits_fill(&all, rows->count);
    uint8_t *column = pskv_memory_new(rows->count, pskv_record_bytes(rows));
    for (pskv_array array = 0; array < PSKV_ARRAY_CANDIDATES; array++) {
        size_t bytes = array == PSKV_ARRAY_MASTER ? 0 : pskv_record_field_bytes(rows, array);
        if (bytes == 0)
            continue;
        pskv_pinned_rows_scan(pinned, all, array, &(uint64_t){0}, rows->count, column);
        const uint8_t *field = records + pskv_record_offset(rows, array);
        for (size_t row = 0; row < rows->count; row++, field += pskv_record_bytes(rows))
            CU_ASSERT_FATAL(memcmp(column + row * bytes, field, bytes) == 0);
    }
    free(column);
    pskv_bits_clear(&all);
}

/* `saved` has them as they were, and those that had expired with no count. */
static void expect_candidates(const pskv_pinned_candidates *pinned, const uint8_t *saved,
                              size_t count)
{
    pskv_saved_candidate before, scanned;
    for (uint64_t i = 0, position = 0; i < count; i++) {
        memcpy(&before, saved + i * sizeof before, sizeof before);
        if (before.count == 0)
            continue;
        pskv_pinned_candidates_scan(pinned, UINT64_MAX, &position, 1, (uint8_t *)&scanned);
        CU_ASSERT_FATAL(scanned.id == before.id && scanned.count == before.count &&
                        scanned.age == (pinned->candidates->spec->ttl ? before.age : 0));
    }
}

static void pin_while_it_changes(uint64_t random, pskv_key_spec spec)
{
    pskv_row_store *store = open_store(&spec);
    for (int i = 0; i < 100; i++)
        change(store, pskv_random_next(&random));
    size_t size, num_candidates = store->candidates.count;
    uint8_t *before = store_bytes(store, &size);
    pskv_budget budget = {0};
    pskv_pinned_rows rows;
    pskv_pinned_candidates candidates;
    pskv_pinned_rows_init(&rows, store, &budget, false);
    pskv_pinned_candidates_init(&candidates, &store->candidates, &budget, store->version);
    for (int i = 0; i < 60; i++) {
        change_rule_at_times(&spec, &random, 10);
        change(store, pskv_random_next(&random));
        expect_rows(&rows, before);
        expect_candidates(&candidates, before + rows.rows.count * pskv_record_bytes(&rows.rows),
                          num_candidates);
    }
    CU_ASSERT(budget.pinned_bytes > 0);
    pskv_pinned_candidates_clear(&candidates);
    pskv_pinned_rows_clear(&rows);
    CU_ASSERT_EQUAL(budget.pinned_bytes, 0);
    free(before);
    pskv_row_store_free(store);
}

static void a_view_keeps_its_instant_through_changes_of_rows_and_of_the_rule(void)
{
    for (uint64_t i = 0; i < 48; i++)
        pin_while_it_changes(i, table_of(i & 1 ? 3 : 1, i & 2 ? 10 + i : 0, i & 4 ? 30000 : 0));
}

UNIT_CASES(UNIT_CASE(what_expires_at_once_is_removed_in_small_steps_and_counted_at_once),
           UNIT_CASE(expiry_keeps_pace_with_a_stream),
           UNIT_CASE(a_table_with_a_little_room_beside_its_living_rows_evicts_none),
           UNIT_CASE(new_candidates_keep_to_max_bytes_and_to_the_servers_room),
           UNIT_CASE(a_scan_gives_once_each_row_that_stays),
           UNIT_CASE(a_copy_that_was_made_under_changes_goes_on_as_its_original_does),
           UNIT_CASE(a_view_keeps_its_instant_through_changes_of_rows_and_of_the_rule))
