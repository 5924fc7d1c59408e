/* The benchmark's check must pass right sums, and fail each kind of wrong one. */
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "tests/unit/support/unit.h"
#include "worker/cli/bench/row_workload.h"
#include "worker/cli/bench/workload.h"

static pskv_workload workers[3];

/* What a store would put in worker 0's buffers, if it took `ranks` for the three workers. */
static void add_up(uint64_t step, const int ranks[3])
{
    for (int i = 0; i < 3; i++)
        pskv_workload_select(&workers[i], step);
    for (size_t key = 0; key < workers[0].num_keys; key++) {
        float *out = workers[0].items[key].out;
        memset(out, 0, workers[0].items[key].count * sizeof *out);
        for (int i = 0; i < 3; i++)
            for (uint64_t j = 0; j < workers[0].items[key].count; j++)
                out[j] += ((const float *)workers[ranks[i]].items[key].value)[j];
    }
}

static void only_the_right_sums_pass(void)
{
    for (uint32_t rank = 0; rank < 3; rank++)
        CU_ASSERT_FATAL(pskv_workload_create(PSKV_WORKLOAD_SMALL, (pskv_workload_size){0}, rank,
                                             &workers[rank], NULL) == PSKV_OK);
    pskv_error error;
    float stale[256], *out = workers[0].items[500].out;
    add_up(6, (int[]){0, 1, 2});
    CU_ASSERT(pskv_workload_check(&workers[0], 6, 3, NULL) == PSKV_OK);
    memcpy(stale, out, sizeof stale);

    add_up(7, (int[]){0, 1, 2});
    memcpy(out, stale, sizeof stale);
    CU_ASSERT(pskv_workload_check(&workers[0], 7, 3, &error) != PSKV_OK);
    ASSERT_CONTAINS(error.message, "key \"small.500\"");

    add_up(7, (int[]){0, 1, 2});
    memcpy(out, workers[0].items[501].out, sizeof stale);
    CU_ASSERT(pskv_workload_check(&workers[0], 7, 3, NULL) != PSKV_OK);

    add_up(7, (int[]){0, 1, 1});
    CU_ASSERT(pskv_workload_check(&workers[0], 7, 3, NULL) != PSKV_OK);

    add_up(7, (int[]){0, 1, 2});
    CU_ASSERT(pskv_workload_check(&workers[0], 7, 3, NULL) == PSKV_OK);
    out[256] = 0;
    CU_ASSERT(pskv_workload_check(&workers[0], 7, 3, NULL) != PSKV_OK);
    for (int i = 0; i < 3; i++)
        pskv_workload_free(&workers[i]);
}

static void resnet50_has_its_published_size(void)
{
    pskv_workload workload;
    CU_ASSERT(pskv_workload_create(PSKV_WORKLOAD_RESNET50, (pskv_workload_size){0}, 0, &workload,
                                   NULL) == PSKV_OK);
    CU_ASSERT(workload.num_keys == 161 && workload.bytes == 25557032 * sizeof(float));
    pskv_workload_free(&workload);
}

enum {
    LAST_STEP = 20,
    DIM = PSKV_BENCH_ROW_FLOATS
};

/* Adagrad on the rows that worker 0 pushes last, with one push of worker 1 left out. */
static bool passes_without(uint64_t lost_step)
{
    pskv_row_workload w[2];
    for (uint32_t rank = 0; rank < 2; rank++)
        pskv_row_workload_create(rank, PSKV_BENCH_TABLE_ROWS, DIM, &w[rank]);
    struct {
        double gradient, squares, value;
    }(*rows)[DIM] = calloc(PSKV_BENCH_STEP_ROWS + 1, sizeof *rows);
    uint16_t *place = calloc(PSKV_BENCH_TABLE_ROWS, sizeof *place); /* 0 collects all other rows */
    pskv_row_workload_select(&w[0], LAST_STEP);
    for (size_t i = 0; i < PSKV_BENCH_STEP_ROWS; i++)
        place[w[0].ids[i]] = (uint16_t)(i + 1);
    for (uint64_t step = 0; step <= LAST_STEP; step++) {
        for (uint32_t rank = 0; rank < (step == lost_step ? 1 : 2); rank++) {
            pskv_row_workload_select(&w[rank], step);
            for (size_t i = 0; i < (size_t)PSKV_BENCH_STEP_ROWS * DIM; i++)
                rows[place[w[rank].ids[i / DIM]]][i % DIM].gradient +=
                    ((const float *)w[rank].push.values)[i];
        }
        for (size_t i = DIM; i < (size_t)(PSKV_BENCH_STEP_ROWS + 1) * DIM; i++) {
            __typeof__(**rows) *e = &rows[i / DIM][i % DIM];
            e->squares += e->gradient * e->gradient;
            e->value -= e->gradient ? PSKV_BENCH_ADAGRAD_LR * e->gradient / sqrt(e->squares) : 0;
            e->gradient = 0;
        }
    }
    for (size_t i = 0; i < (size_t)PSKV_BENCH_STEP_ROWS * DIM; i++)
        w[0].rows[i] = (float)rows[place[w[0].ids[i / DIM]]][i % DIM].value;
    bool passes = pskv_row_workload_check(&w[0], w[0].ids, LAST_STEP, 2, NULL) == PSKV_OK;
    free(place);
    free(rows);
    for (uint32_t rank = 0; rank < 2; rank++)
        pskv_row_workload_free(&w[rank]);
    return passes;
}

static void one_lost_push_of_rows_is_noticed(void)
{
    CU_ASSERT(passes_without(UINT64_MAX));
    CU_ASSERT(!passes_without(0));
    CU_ASSERT(!passes_without(LAST_STEP));
}

UNIT_CASES(UNIT_CASE(only_the_right_sums_pass), UNIT_CASE(one_lost_push_of_rows_is_noticed),
           UNIT_CASE(resnet50_has_its_published_size))
