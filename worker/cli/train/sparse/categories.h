/* Notices test data whose categories are spelt otherwise than the training data's, as dates and ids
 * often are.
 *
 * Each column counts a sample of its categories in the training data: those whose ids, which are
 * hashes, are lowest. A further example of the same data has a new category about as often as a
 * training example has one that no other has (Good and Turing), so a column of rare categories
 * draws no remark. */
#pragma once

#include "worker/cli/common/worker_group.h"

/* Start from zeroes. It owns its pointers. */
typedef struct pskv_categories {
    size_t width, num_slots; /* the last: of each column's table */
    struct pskv_column_sample *columns;
    struct pskv_category *slots;
    struct pskv_column_tally *tallies; /* of the test data */
} pskv_categories;

void pskv_categories_start(pskv_categories *categories, size_t width, uint32_t num_workers);
void pskv_categories_free(pskv_categories *categories);

/* For each batch of the training data, and then a barrier that joins all workers' samples. */
void pskv_categories_learn(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_share(pskv_categories *categories, pskv_worker_group *group,
                                  pskv_error *error);

/* For each batch of the test data, and then a barrier after which the chief prints remarks. */
void pskv_categories_check(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_report(pskv_categories *categories, pskv_worker_group *group,
                                   const char *path, const pskv_reader_info *info, uint64_t rows,
                                   pskv_error *error);
