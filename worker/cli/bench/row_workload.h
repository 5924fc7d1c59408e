/* The benchmark's sparse workload: which rows of a table each worker pushes in a step, their
 * gradients, and the check of the rows that come back. */
#pragma once

#include "pskv.h"

enum {
    PSKV_BENCH_TABLE_ROWS = 1000000, /* by default */
    PSKV_BENCH_ROW_FLOATS = 64,      /* by default, and at most */
    PSKV_BENCH_STEP_ROWS = 4096
};
#define PSKV_BENCH_ADAGRAD_LR 0.5
#define PSKV_BENCH_ADAGRAD_EPS 1e-10

/* The workload owns its arrays, and the items point into them. As in training, a step pulls the
 * rows that the next one pushes. */
typedef struct pskv_row_workload {
    uint32_t rank;
    uint64_t table_rows;
    uint64_t *ids, *next_ids;
    float *gradients, *rows;
    pskv_row_item push, pull;
} pskv_row_workload;

void pskv_row_workload_create(uint32_t rank, uint64_t table_rows, uint32_t dim,
                              pskv_row_workload *workload);
void pskv_row_workload_free(pskv_row_workload *workload);

/* Sets the items to the random ids of a step, and to gradients that differ by step, place and rank.
 */
void pskv_row_workload_select(pskv_row_workload *workload, uint64_t step);
/* Whether `rows` is what Adagrad makes of the zeroes of these ids, after all workers' steps from 0
 * to `step`. */
pskv_status pskv_row_workload_check(const pskv_row_workload *workload, const uint64_t *ids,
                                    uint64_t step, uint32_t num_workers, pskv_error *error);
