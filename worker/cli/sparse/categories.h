/* Notices test data whose categories are spelt otherwise than the training data's, as dates often
 * are. Each column keeps a small filter of the categories that training saw. A column of ids or of
 * rare categories has new ones in any sample, and draws no remark. */
#pragma once

#include "worker/cli/team.h"

/* Start from zeroes. It owns its pointers. */
typedef struct pskv_categories {
    size_t width;    /* the columns that are watched */
    uint8_t *seen;   /* a filter for each */
    double *strange; /* for each: test examples whose category training certainly never saw */
} pskv_categories;

void pskv_categories_start(pskv_categories *categories, const pskv_reader_info *info);
void pskv_categories_free(pskv_categories *categories);

/* For each batch of the training data, and then a barrier that joins all workers' filters. */
void pskv_categories_learn(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_share(pskv_categories *categories, pskv_team *team, pskv_error *error);

/* For each batch of the test data, and then a barrier after which the leader prints remarks. */
void pskv_categories_check(pskv_categories *categories, const pskv_batch *batch);
pskv_status pskv_categories_report(pskv_categories *categories, pskv_team *team, const char *path,
                                   const pskv_reader_info *info, uint64_t training_rows,
                                   uint64_t rows, pskv_error *error);
