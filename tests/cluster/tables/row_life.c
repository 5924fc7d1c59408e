/* A worker for test_table_commands.py: admits, sets, scans, deletes and expires bfloat16 rows. */
#include <pskv.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT 100
#define BATCH 7
#define REQUIRE(condition) require(condition, __LINE__)

static pskv_store *kv;
static pskv_error error;

static void require(int condition, int line)
{
    if (condition)
        return;
    fprintf(stderr, "line %d failed; the last error was: %s\n", line, error.message);
    exit(1);
}

static pskv_table_counts count_rows(void)
{
    pskv_table_counts counts = PSKV_TABLE_COUNTS_INIT;
    REQUIRE(pskv_table_stats(kv, "t", &counts, &error) == PSKV_OK);
    return counts;
}

static void create_table(void)
{
    pskv_table_options table = PSKV_TABLE_OPTIONS_INIT;
    table.dim = 1;
    table.dtype = PSKV_BFLOAT16;
    table.ttl = 2;
    table.min_count = PSKV_MAX_MIN_COUNT + 1;
    REQUIRE(pskv_init_table(kv, "t", &table, &error) == PSKV_ERR_ARGUMENT);
    table.min_count = 2;
    table.missing = (pskv_missing)2;
    REQUIRE(pskv_init_table(kv, "t", &table, &error) == PSKV_ERR_ARGUMENT);
    table.missing = PSKV_MISSING_ZEROS;
    REQUIRE(pskv_init_table(kv, "t", &table, &error) == PSKV_OK);
}

/* Each row holds its id, and every id below COUNT has a row. */
static void scan_all(void)
{
    uint64_t ids[BATCH];
    float rows[BATCH];
    int times_seen[COUNT] = {0};
    pskv_row_scan scan = PSKV_ROW_SCAN_INIT;
    scan.key = "t";
    scan.dtype = PSKV_FLOAT32;
    scan.dim = 1;
    scan.ids = ids;
    scan.out = rows;
    REQUIRE(pskv_scan_rows(kv, &scan, &error) == PSKV_ERR_ARGUMENT);
    scan.capacity = BATCH;
    do {
        REQUIRE(pskv_scan_rows(kv, &scan, &error) == PSKV_OK && scan.count <= BATCH);
        for (uint64_t i = 0; i < scan.count; i++) {
            REQUIRE(ids[i] < COUNT && rows[i] == (float)ids[i]);
            times_seen[ids[i]]++;
        }
    } while (scan.count > 0);
    for (int id = 0; id < COUNT; id++)
        REQUIRE(times_seen[id] == 1);
    REQUIRE(pskv_scan_rows(kv, &scan, &error) == PSKV_OK && scan.count == 0);
    scan.out = NULL;
    REQUIRE(pskv_scan_rows(kv, &scan, &error) == PSKV_ERR_ARGUMENT);
}

static void make_bad_calls(pskv_row_item rows)
{
    REQUIRE(pskv_set_rows(kv, NULL, &error) == PSKV_ERR_ARGUMENT);
    REQUIRE(pskv_scan_rows(kv, NULL, &error) == PSKV_ERR_ARGUMENT);
    REQUIRE(pskv_table_stats(kv, "t", NULL, &error) == PSKV_ERR_ARGUMENT);
    REQUIRE(pskv_table_stats(kv, "t", &(pskv_table_counts){0}, &error) == PSKV_ERR_ARGUMENT);
    REQUIRE(pskv_delete_rows(kv, NULL, rows.ids, 1, &error) == PSKV_ERR_ARGUMENT);
    REQUIRE(pskv_delete_rows(kv, "t", NULL, 1, &error) == PSKV_ERR_ARGUMENT);
    pskv_row_item bad[] = {rows, rows, rows, rows, rows};
    bad[0].key = NULL;
    bad[1].ids = NULL;
    bad[2].values = NULL;
    bad[3].dim = 2;
    bad[4].dtype = PSKV_FLOAT16;
    for (int i = 0; i < 5; i++)
        REQUIRE(pskv_set_rows(kv, &bad[i], &error) ==
                (i < 3 ? PSKV_ERR_ARGUMENT : PSKV_ERR_MISMATCH));
}

int main(void)
{
    uint64_t ids[COUNT];
    float values[COUNT];
    for (int id = 0; id < COUNT; id++)
        values[id] = (float)(ids[id] = (uint64_t)id);
    REQUIRE(pskv_open(NULL, &kv, &error) == PSKV_OK);
    create_table();

    pskv_row_item rows = {"t", PSKV_FLOAT32, 1, COUNT, ids, .values = values};
    REQUIRE(pskv_push_rows(kv, &rows, 1, NULL, &error) == PSKV_OK);
    make_bad_calls(rows);
    REQUIRE(count_rows().rows == 0 && count_rows().candidates == COUNT);
    rows.count = 10;
    REQUIRE(pskv_set_rows(kv, &rows, &error) == PSKV_OK);
    REQUIRE(count_rows().rows == 10 && count_rows().candidates == COUNT - 10);
    rows.count = COUNT;
    REQUIRE(pskv_push_rows(kv, &rows, 1, NULL, &error) == PSKV_OK);
    scan_all();

    REQUIRE(pskv_delete_rows(kv, "t", NULL, 0, &error) == PSKV_OK);
    REQUIRE(pskv_delete_rows(kv, "t", ids + 70, 30, &error) == PSKV_OK);
    rows.count = 20;
    for (int i = 0; i < 2; i++)
        REQUIRE(pskv_push_rows(kv, &rows, 1, NULL, &error) == PSKV_OK);
    pskv_table_counts counts = count_rows();
    REQUIRE(counts.rows == 20 && counts.expired == 50 && counts.deleted == 30);
    REQUIRE(pskv_close(kv, &error) == PSKV_OK);
    pskv_free(kv);
    return 0;
}
