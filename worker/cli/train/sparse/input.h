/* A sparse model's data: libsvm, or CSV with hashed columns. It is read from its files again for
 * every pass, and only its statistics stay in memory. */
#pragma once

#include <stdbool.h>

#include "worker/cli/train/features.h"
#include "worker/cli/train/sparse/categories.h"
#include "worker/data/io/byte_vector.h"

/* Statistics of all workers' shards together, except for `own_rows`. */
typedef struct pskv_data_stats {
    uint64_t own_rows, rows, unlabelled_rows;
    double positive_weight, negative_weight;
    bool has_weights; /* some weight is not 1 */
    /* The typical sum of a row's absolute values; in CSV, the number of features. */
    double row_size;
} pskv_data_stats;

/* An example's fold depends only on its file and offset. */
#define PSKV_NUM_FOLDS 5

/* Which examples count: the others are given a weight of 0. */
typedef enum pskv_selection {
    PSKV_SELECT_ALL,
    PSKV_SELECT_FOLD,
    PSKV_SELECT_THE_REST
} pskv_selection;

/* Start from zeroes. The input borrows `path` and `training`. */
typedef struct pskv_input {
    const char *path;
    pskv_reader *reader;
    pskv_reader_info info;
    pskv_data_stats stats;
    pskv_selection selection;
    uint32_t fold;
    struct pskv_input *training; /* NULL in the training data, which alone has the fields below */
    pskv_features features;
    pskv_categories categories;
} pskv_input;

/* Both functions are barriers in which every worker reads its shard once, so that damage shows
 * before any training. Free the input whether or not they succeed. */
pskv_status pskv_input_open_training(pskv_input *input, pskv_worker_group *group,
                                     const pskv_train_flags *flags, const pskv_shard_options *shard,
                                     pskv_error *error);
pskv_status pskv_input_open_test(pskv_input *input, pskv_worker_group *group,
                                 const pskv_train_flags *flags, const pskv_shard_options *shard,
                                 pskv_input *training, pskv_error *error);
void pskv_input_free(pskv_input *input);

/* A batch that outlasts the reader's next read. Start from zeroes. */
typedef struct pskv_held_batch {
    pskv_batch batch; /* points into the vectors, and always has labels and weights */
    uint64_t num_indices;
    pskv_byte_vector labels, weights, offsets, indices, values, origins;
} pskv_held_batch;

pskv_status pskv_input_read(pskv_input *input, uint64_t max_rows, pskv_held_batch *held,
                            pskv_error *error);
void pskv_held_batch_free(pskv_held_batch *held);
