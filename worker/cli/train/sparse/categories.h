/* Notices test data whose categories are spelt otherwise than the training data's, as dates and ids
 * often are.
 *
 * Each column counts a sample of its categories in the training data: those whose ids, which are
 * hashes, are lowest. The share of training examples whose category occurs only once estimates how
 * many test examples should have a new one (Good and Turing), so a column of rare categories draws
 * no warning. */
#pragma once

#include "worker/cli/common/worker_group.h"

/* Start from zeroes. The struct owns its pointers. */
typedef struct pskv_categories {
    size_t width, num_slots; /* `num_slots` is the size of each column's hash table */
    struct pskv_column_sample *columns;
    struct pskv_category *slots;
    struct pskv_column_tally *tallies; /* of the test data */
} pskv_categories;

void pskv_categories_start(pskv_categories *categories, size_t width, uint32_t num_workers);
void pskv_categories_free(pskv_categories *categories);

/* Call `learn` for each batch of the training data. `share` is a barrier that then merges all
 * workers' samples. */
void pskv_categories_learn(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_share(pskv_categories *categories, pskv_worker_group *group,
                                  pskv_error *error);

/* Call `check` for each batch of the test data. `report` is a barrier after which the chief prints
 * the warnings. */
void pskv_categories_check(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_report(pskv_categories *categories, pskv_worker_group *group,
                                   const char *path, const pskv_reader_info *info, uint64_t rows,
                                   pskv_error *error);
