#include "worker/cli/bench/row_workload.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"

enum {
    MAX_DIM = PSKV_BENCH_ROW_FLOATS,
    STEP_ROWS = PSKV_BENCH_STEP_ROWS,
    SLIDE_ROWS = 251 /* gradients slide along one array, so that a step writes none */
};
/* For checking a value: far above rounding, and far below what one push adds to a row. */
#define TOLERANCE 1e-4

/* What the server should hold for one of the rows that are checked. */
typedef struct expected_row {
    float gradient[MAX_DIM], squares[MAX_DIM], value[MAX_DIM];
} expected_row;

static uint64_t seed_of(uint64_t step, uint32_t rank)
{
    return pskv_mix(pskv_mix(step + 1) + rank);
}

static const float *gradients_of(const pskv_row_workload *workload, uint64_t step, uint32_t rank)
{
    return workload->gradients + seed_of(step, rank) % SLIDE_ROWS * workload->push.dim;
}

void pskv_row_workload_create(uint32_t rank, uint64_t table_rows, uint32_t dim,
                              pskv_row_workload *workload)
{
    size_t count = (size_t)(STEP_ROWS + SLIDE_ROWS) * dim;
    *workload = (pskv_row_workload){
        .rank = rank,
        .table_rows = table_rows,
        .ids = pskv_memory_new(STEP_ROWS, sizeof(uint64_t)),
        .next_ids = pskv_memory_new(STEP_ROWS, sizeof(uint64_t)),
        .gradients = pskv_memory_new(count, sizeof(float)),
        .rows = pskv_memory_new(STEP_ROWS, dim * sizeof(float)),
    };
    /* Small whole numbers, whose sums are exact in any order. */
    for (size_t i = 0; i < count; i++)
        workload->gradients[i] = (float)(pskv_mix(i + 1) % 31) - 15;
    workload->push = workload->pull = (pskv_row_item){
        "sparse", PSKV_FLOAT32, dim, STEP_ROWS, workload->ids, workload->gradients, workload->rows};
    workload->pull.ids = workload->next_ids;
}

void pskv_row_workload_free(pskv_row_workload *workload)
{
    free(workload->rows);
    free(workload->gradients);
    free(workload->next_ids);
    free(workload->ids);
}

void pskv_row_workload_select(pskv_row_workload *workload, uint64_t step)
{
    uint64_t random = seed_of(step, workload->rank), next = seed_of(step + 1, workload->rank);
    for (size_t i = 0; i < STEP_ROWS; i++) {
        workload->ids[i] = pskv_random_below(&random, workload->table_rows);
        workload->next_ids[i] = pskv_random_below(&next, workload->table_rows);
    }
    workload->push.values = gradients_of(workload, step, workload->rank);
}

/* Leaves the gradient zero, so that a second call for the same step changes nothing. */
static void apply(expected_row *row)
{
    for (size_t i = 0; i < MAX_DIM; i++) {
        double gradient = row->gradient[i];
        row->squares[i] += (float)(gradient * gradient);
        row->value[i] -= (float)(PSKV_BENCH_ADAGRAD_LR * gradient /
                                 (sqrtf(row->squares[i]) + PSKV_BENCH_ADAGRAD_EPS));
        row->gradient[i] = 0;
    }
}

static void add_gradient(expected_row *row, const float *gradient, size_t dim)
{
    for (size_t i = 0; i < dim; i++)
        row->gradient[i] += gradient[i];
}

/* Goes through all workers' ids twice: to sum the round, and to apply it. */
static void replay(const pskv_row_workload *workload, uint64_t step, uint32_t num_workers,
                   expected_row *const *by_id)
{
    for (int summing = 1; summing >= 0; summing--) {
        for (uint32_t rank = 0; rank < num_workers; rank++) {
            uint64_t random = seed_of(step, rank);
            const float *gradients = gradients_of(workload, step, rank);
            for (size_t i = 0; i < STEP_ROWS; i++) {
                expected_row *row = by_id[pskv_random_below(&random, workload->table_rows)];
                if (row && summing)
                    add_gradient(row, gradients + i * workload->push.dim, workload->push.dim);
                else if (row)
                    apply(row);
            }
        }
    }
}

pskv_status pskv_row_workload_check(const pskv_row_workload *workload, const uint64_t *ids,
                                    uint64_t step, uint32_t num_workers, pskv_error *error)
{
    expected_row *expected_rows = pskv_memory_new(STEP_ROWS, sizeof *expected_rows);
    expected_row **by_id = pskv_memory_new(workload->table_rows, sizeof(expected_row *));
    for (size_t i = 0; i < STEP_ROWS; i++)
        by_id[ids[i]] = &expected_rows[i];
    for (uint64_t earlier = 0; earlier <= step; earlier++)
        replay(workload, earlier, num_workers, by_id);
    pskv_status status = PSKV_OK;
    size_t dim = workload->push.dim;
    for (size_t i = 0; i < STEP_ROWS * dim && status == PSKV_OK; i++) {
        uint64_t id = ids[i / dim];
        float expected = by_id[id]->value[i % dim], found = workload->rows[i];
        if (!(fabsf(found - expected) <= TOLERANCE))
            status = pskv_fail(error, PSKV_ERR_MISMATCH,
                               "wrong row in step %" PRIu64 ": element %zu of row %" PRIu64
                               " is %.9g, expected %.9g",
                               step, i % dim, id, found, expected);
    }
    free(by_id);
    free(expected_rows);
    return status;
}
