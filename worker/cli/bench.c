/* pskv-worker bench: times steps in which every worker sends a gradient and has the sum back, or
 * pushes rows of a table and pulls others. */
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/tensor/compression.h"
#include "worker/cli/bench/row_workload.h"
#include "worker/cli/bench/workload.h"
#include "worker/cli/commands.h"
#include "worker/cli/common/job.h"
#include "worker/cli/common/worker_group.h"

enum {
    SPARSE = PSKV_WORKLOAD_TINY + 1,
    SPARSE_DEFAULT_STEPS = 500,
    MAX_BLOCKS = 5,
    WARM_UP_STEPS = 3 /* each is checked; one untimed block follows */
};

typedef struct bench {
    int kind;                                               /* a pskv_workload_kind, or SPARSE */
    int64_t steps, keys, key_bytes, table_rows, row_floats; /* 0 unless given */
    pskv_compression compression;
    bool json, in_place, sit_out;
    pskv_workload workload; /* for SPARSE, only the name and sizes */
    pskv_row_workload rows;
    pskv_lookup *lookup; /* of the rows that the next step pushes */
    uint64_t next_step;
    uint32_t rank, num_workers, num_servers;
    size_t num_blocks;
    double ms_per_step[MAX_BLOCKS]; /* of the slowest worker */
    uint64_t began_us, ended_us;    /* of the latest block, on this worker */
    json_t *blocks_us;              /* began_us and ended_us of each timed block */
} bench;

static const pskv_option flags[] = {
    {.flag = "workload",
     .type = PSKV_OPTION_CHOICE,
     .offset = offsetof(bench, kind),
     .fallback = "big",
     .help = "One key of 64 MiB, ResNet-50's 161 keys, 1000 keys of 1 KiB, one float, or 4096 "
             "random rows of a table",
     .choices = PSKV_WORKLOAD_NAMES "|sparse"},
    {.flag = "steps",
     .type = PSKV_OPTION_INTEGER,
     .offset = offsetof(bench, steps),
     .help = "Steps to time (default: 20, 15, 500, 5000 or 500, by workload)",
     .min = 1,
     .max = 1e9},
    {.flag = "keys",
     .type = PSKV_OPTION_INTEGER,
     .offset = offsetof(bench, keys),
     .help = "Another number of keys for big, small or tiny",
     .min = 1,
     .max = 1e7},
    {.flag = "key-bytes",
     .type = PSKV_OPTION_BYTES,
     .offset = offsetof(bench, key_bytes),
     .help = "Another size for each of their keys",
     .min = sizeof(float),
     .max = 1e12},
    {.flag = "rows",
     .type = PSKV_OPTION_INTEGER,
     .offset = offsetof(bench, table_rows),
     .help = "Another number of rows for the table of sparse",
     .min = 1,
     .max = 1e10},
    {.flag = "row-floats",
     .type = PSKV_OPTION_INTEGER,
     .offset = offsetof(bench, row_floats),
     .help = "A shorter length for its rows",
     .min = 1,
     .max = PSKV_BENCH_ROW_FLOATS},
    {.flag = "compression",
     .type = PSKV_OPTION_CHOICE,
     .offset = offsetof(bench, compression),
     .fallback = "none",
     .help = "How the values of dense keys travel",
     .choices = PSKV_COMPRESSION_NAMES},
    {.flag = "in-place",
     .type = PSKV_OPTION_SWITCH,
     .offset = offsetof(bench, in_place),
     .help = "Keep dense keys in memory from pskv_shared_alloc, for servers on this host to sum in "
             "place"},
    {.flag = "sit-out",
     .type = PSKV_OPTION_SWITCH,
     .offset = offsetof(bench, sit_out),
     .help = "Have the last rank wait in a barrier while the others take the steps"},
    {.flag = "json",
     .type = PSKV_OPTION_SWITCH,
     .offset = offsetof(bench, json),
     .help = "Print the result as one JSON object"},
    {0},
};

static pskv_status init_keys(pskv_store *store, const bench *b, pskv_error *error)
{
    const pskv_workload *workload = &b->workload;
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.compression = b->compression;
    pskv_tensor *tensors = pskv_memory_new(workload->num_keys, sizeof *tensors);
    for (size_t i = 0; i < workload->num_keys; i++) {
        const pskv_workload_key *key = &workload->keys[i];
        tensors[i] =
            (pskv_tensor){key->name, PSKV_FLOAT32, key->ndim, key->shape, workload->items[i].out};
    }
    pskv_status status = pskv_init(store, tensors, workload->num_keys, &options, error);
    free(tensors);
    return status;
}

/* Pushes zeroes to this worker's share of the rows, so that no timed step creates a row or its
 * optimizer state. */
static pskv_status fill_table(pskv_store *store, bench *b, pskv_error *error)
{
    pskv_row_item item = b->rows.push;
    item.values = b->rows.rows;
    pskv_status status = PSKV_OK;
    for (uint64_t id = b->rank; id < b->rows.table_rows && status == PSKV_OK;) {
        for (item.count = 0; item.count < PSKV_BENCH_STEP_ROWS && id < b->rows.table_rows;
             id += b->num_workers)
            b->rows.ids[item.count++] = id;
        status = pskv_push_rows(store, &item, 1, NULL, error);
    }
    return status;
}

static pskv_status prepare_table(pskv_store *store, bench *b, pskv_error *error)
{
    pskv_row_workload_create(
        b->rank, b->table_rows ? (uint64_t)b->table_rows : PSKV_BENCH_TABLE_ROWS,
        b->row_floats ? (uint32_t)b->row_floats : PSKV_BENCH_ROW_FLOATS, &b->rows);
    b->workload = (pskv_workload){.name = "sparse",
                                  .default_steps = SPARSE_DEFAULT_STEPS,
                                  .num_keys = 1,
                                  .bytes = sizeof(float) * PSKV_BENCH_STEP_ROWS * b->rows.push.dim};
    pskv_optimizer adagrad = PSKV_OPTIMIZER_INIT;
    pskv_status status = pskv_optimizer_defaults(PSKV_RULE_ADAGRAD, &adagrad, error);
    adagrad.lr = PSKV_BENCH_ADAGRAD_LR;
    adagrad.eps = PSKV_BENCH_ADAGRAD_EPS;
    pskv_table_options options = PSKV_TABLE_OPTIONS_INIT;
    options.dim = b->rows.push.dim;
    options.optimizer = &adagrad;
    if (status == PSKV_OK)
        status = pskv_init_table(store, b->rows.push.key, &options, error);
    return status == PSKV_OK ? fill_table(store, b, error) : status;
}

static pskv_status prepare(pskv_store *store, bench *b, pskv_error *error)
{
    if (b->kind == SPARSE)
        return prepare_table(store, b, error);
    pskv_workload_size size = {(uint64_t)b->keys, (uint64_t)b->key_bytes / sizeof(float),
                               .coarse = b->compression, .store = b->in_place ? store : NULL};
    pskv_status status =
        pskv_workload_create((pskv_workload_kind)b->kind, size, b->rank, &b->workload, error);
    return status == PSKV_OK ? init_keys(store, b, error) : status;
}

static pskv_status look_up(pskv_store *store, const pskv_row_item *item, pskv_lookup **lookup,
                           pskv_error *error)
{
    pskv_feature feature = {item->key, item->count, .ids = item->ids};
    return pskv_lookup_create(store, &feature, 1, lookup, error);
}

/* As a model's: the push carries the pull of the next step's rows. */
static pskv_status step_on_rows(pskv_store *store, bench *b, pskv_error *error)
{
    pskv_row_workload_select(&b->rows, b->next_step++);
    pskv_gradient_item push = {b->rows.push.key, .scale = 1};
    pskv_bag_gradients given = {.values = b->rows.push.values};
    pskv_bags bags = {.count = b->rows.pull.count, .out = b->rows.pull.out};
    pskv_ticket ticket;
    pskv_status status = b->lookup ? PSKV_OK : look_up(store, &b->rows.push, &b->lookup, error);
    if (status == PSKV_OK)
        status = pskv_lookup_differentiate(b->lookup, &given, &push.gradient, error);
    pskv_lookup_free(b->lookup);
    b->lookup = NULL;
    if (status == PSKV_OK)
        status = look_up(store, &b->rows.pull, &b->lookup, error);
    if (status == PSKV_OK)
        status = pskv_exchange_rows_async(store, &push, 1, &b->lookup, 1, NULL, &ticket, error);
    pskv_gradient_free(push.gradient);
    if (status == PSKV_OK)
        status = pskv_wait(store, ticket, -1, error);
    return status == PSKV_OK ? pskv_lookup_pool(b->lookup, &bags, error) : status;
}

static pskv_status take_step(pskv_store *store, bench *b, pskv_error *error)
{
    if (b->kind == SPARSE)
        return step_on_rows(store, b, error);
    pskv_workload_select(&b->workload, b->next_step++);
    return pskv_pushpull(store, b->workload.items, b->workload.num_keys, NULL, error);
}

/* Those that were pulled, and also those that were pushed, as few are both. */
static pskv_status check_rows(pskv_store *store, bench *b, pskv_error *error)
{
    const pskv_row_workload *rows = &b->rows;
    uint64_t step = b->next_step - 1;
    pskv_status status = pskv_row_workload_check(rows, rows->next_ids, step, b->num_workers, error);
    if (status == PSKV_OK)
        status = pskv_pull_rows(store, &rows->push, 1, NULL, error);
    return status == PSKV_OK ? pskv_row_workload_check(rows, rows->ids, step, b->num_workers, error)
                             : status;
}

/* Times steps back to back, then checks the last. Barriers on both sides keep one worker's check
 * from taking the processor while another's clock runs. */
static pskv_status run_block(pskv_store *store, bench *b, uint64_t steps, double *ms_per_step,
                             pskv_error *error)
{
    uint32_t stepping = b->num_workers - b->sit_out;
    pskv_status status = pskv_barrier(store, error);
    b->began_us = pskv_clock_us();
    for (uint64_t i = 0; i < steps && b->rank < stepping && status == PSKV_OK; i++)
        status = take_step(store, b, error);
    b->ended_us = pskv_clock_us();
    *ms_per_step = (double)(b->ended_us - b->began_us) / PSKV_MS / (double)steps;
    pskv_worker_group group = {.store = store, .startup_ended = true};
    if (status == PSKV_OK)
        status = pskv_worker_group_max(&group, ms_per_step, 1, error);
    if (status != PSKV_OK || b->rank >= stepping)
        return status;
    if (b->kind == SPARSE)
        return check_rows(store, b, error);
    return pskv_workload_check(&b->workload, b->next_step - 1, stepping, error);
}

static pskv_status measure(pskv_store *store, void *context, pskv_error *error)
{
    bench *b = context;
    b->rank = pskv_rank(store);
    b->num_workers = pskv_num_workers(store);
    b->num_servers = pskv_num_servers(store);
    if (b->sit_out && b->num_workers < 2)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--sit-out needs two workers or more");
    pskv_status status = prepare(store, b, error);
    if (!b->steps)
        b->steps = (int64_t)b->workload.default_steps;
    uint64_t steps = (uint64_t)b->steps, blocks = PSKV_MIN(steps, (uint64_t)MAX_BLOCKS);
    b->num_blocks = blocks;
    double ignored;
    for (int i = 0; i <= WARM_UP_STEPS && status == PSKV_OK; i++)
        status = run_block(store, b, i < WARM_UP_STEPS ? 1 : steps / blocks, &ignored, error);
    for (uint64_t i = 0; i < blocks && status == PSKV_OK; i++) {
        status = run_block(store, b, (steps + i) / blocks, &b->ms_per_step[i], error);
        json_array_append_new(b->blocks_us,
                              json_pack("[II]", (json_int_t)b->began_us, (json_int_t)b->ended_us));
    }
    /* No result is printed unless every worker's last check has passed. */
    return status == PSKV_OK ? pskv_barrier(store, error) : status;
}

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void report(bench *b)
{
    double *ms = b->ms_per_step;
    size_t n = b->num_blocks;
    qsort(ms, n, sizeof *ms, compare_doubles);
    double median = (ms[(n - 1) / 2] + ms[n / 2]) / 2;
    const pskv_workload *workload = &b->workload;
    if (!b->json) {
        printf("%s: %.4g ms per step (%.4g to %.4g); keys %zu, size %s, workers %u, servers %u, "
               "steps %" PRId64 "; the results are right\n",
               workload->name, median, ms[0], ms[n - 1], workload->num_keys,
               pskv_phrase_bytes(workload->bytes).text, b->num_workers, b->num_servers, b->steps);
        return;
    }
    json_t *result =
        json_pack("{ss sf sf sf sI sI sI sI sI sO}", "workload", workload->name, "ms_per_step",
                  median, "min_ms_per_step", ms[0], "max_ms_per_step", ms[n - 1], "steps",
                  (json_int_t)b->steps, "num_keys", (json_int_t)workload->num_keys, "bytes",
                  (json_int_t)workload->bytes, "num_workers", (json_int_t)b->num_workers,
                  "num_servers", (json_int_t)b->num_servers, "blocks_us", b->blocks_us);
    PSKV_ASSERT(result);
    json_dumpf(result, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(result);
}

pskv_status pskv_command_bench(pskv_arguments *arguments, pskv_error *error)
{
    bench b = {0};
    pskv_options_default(flags, &b);
    pskv_status status = pskv_options_parse(flags, 0, arguments, &b, error);
    if (status != PSKV_OK)
        return status;
    if (arguments->help) {
        puts("usage: pskv-worker bench [FLAG...]\n\n"
             "Times steps of one pushpull of all keys, or one push and pull of rows, and checks\n"
             "the results. Start it with pskv-launch; rank 0 prints the result.\n");
        pskv_options_help(flags, 0, stdout);
        return PSKV_OK;
    }
    if (arguments->count)
        return pskv_fail(error, PSKV_ERR_CONFIG, "unexpected %s: name a workload with --workload",
                         pskv_quote(arguments->words[0]).text);
    if ((b.keys || b.key_bytes) && (b.kind == SPARSE || b.kind == PSKV_WORKLOAD_RESNET50))
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "--keys and --key-bytes are for big, small and tiny");
    if (b.in_place && b.kind == SPARSE)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--in-place is for dense workloads");
    if (b.sit_out && b.kind == SPARSE)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--sit-out is for dense workloads");
    if ((b.table_rows || b.row_floats) && b.kind != SPARSE)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "--rows and --row-floats are for --workload sparse");
    if (b.compression && b.kind == SPARSE)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--compression is not for tables");
    b.blocks_us = json_array();
    status = pskv_job_run(NULL, measure, &b, error);
    if (status == PSKV_OK && b.rank == 0)
        report(&b);
    json_decref(b.blocks_us);
    pskv_lookup_free(b.lookup);
    pskv_row_workload_free(&b.rows);
    pskv_workload_free(&b.workload);
    return status;
}
