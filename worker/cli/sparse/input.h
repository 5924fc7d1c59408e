/* A sparse model's data: libsvm, or CSV with hashed columns. It is read from its files again for
 * every pass, and only a census stays in memory. */
#pragma once

#include <stdbool.h>

#include "worker/cli/sparse/categories.h"
#include "worker/data/pile.h"

/* Of all workers' shards together, except for `own_rows`. */
typedef struct pskv_census {
    uint64_t own_rows, rows;
    double positive_weight, negative_weight;
} pskv_census;

/* Start from zeroes. It owns all its pointers except `path` and, in test data, `categories`. */
typedef struct pskv_input {
    const char *path;
    pskv_reader *reader;
    pskv_reader_info info;
    pskv_census census;
    float *mean, *scale; /* CSV, by column: a number becomes (value - mean) * scale */
    bool is_test;
    pskv_categories *categories; /* the training data's, which test data borrows */
} pskv_input;

/* For test data, `training` gives the columns and their scales; otherwise it is NULL. Free the
 * input whether or not this succeeds. */
pskv_status pskv_input_open(const char *path, const pskv_reader_options *options,
                            const pskv_input *training, pskv_input *input, pskv_error *error);
void pskv_input_free(pskv_input *input);

/* A barrier. Each worker reads its shard once, so that damage shows before any training. With
 * `shared`, all must have the same files. */
pskv_status pskv_input_survey(pskv_input *input, pskv_team *team, const pskv_shard_options *shard,
                              bool shared, pskv_error *error);

/* A batch that outlasts the reader's next read. Start from zeroes. */
typedef struct pskv_held_batch {
    pskv_batch batch; /* points into the piles, and always has weights */
    uint64_t num_indices;
    pskv_pile labels, weights, offsets, indices, values, origins;
} pskv_held_batch;

pskv_status pskv_input_read(pskv_input *input, uint64_t max_rows, pskv_held_batch *held,
                            pskv_error *error);
void pskv_held_batch_free(pskv_held_batch *held);
