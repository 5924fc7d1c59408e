/* Labelled examples for the dense models, held in memory and standardised. Every worker holds all
 * training examples, so that any shuffle is within reach and all agree on classes and scales. */
#pragma once

#include <stdbool.h>

#include "common/base/map.h"
#include "worker/cli/train/dense/network.h"
#include "worker/cli/train/features.h"
#include "worker/data/io/byte_vector.h"

typedef struct pskv_class {
    uint32_t number;
    char name[];
} pskv_class;

/* What training and test examples have in common. Start from zeroes; the schema owns everything. */
typedef struct pskv_schema {
    pskv_features features;
    pskv_reader *reader; /* of the training data, whose columns the test data takes */
    pskv_reader_info info;
    pskv_map classes;            /* of pskv_class, by name */
    pskv_class **sorted_classes; /* by number */
    uint64_t records_hash;       /* of this worker's training data */
    uint64_t means_hash;         /* of the chief's means, as a cheap hash of its values */
} pskv_schema;

/* Start from zeroes. The examples own their vectors. */
typedef struct pskv_examples {
    uint64_t count, missing_values;
    bool as_bytes; /* images keep their bytes, a quarter of the size of floats */
    pskv_byte_vector values;
    pskv_byte_vector labels; /* uint32_t */
} pskv_examples;

/* A barrier that fills `schema` too. Free both even after a failure. */
pskv_status pskv_examples_load_training(pskv_worker_group *group, const pskv_train_flags *flags,
                                        const char *path, pskv_schema *schema,
                                        pskv_examples *examples, pskv_error *error);
pskv_status pskv_examples_load_test(const char *path, const pskv_reader_options *options,
                                    pskv_schema *schema, pskv_examples *examples,
                                    pskv_error *error);
void pskv_examples_free(pskv_examples *examples);
void pskv_schema_free(pskv_schema *schema);

/* Makes the examples at `indices` the network's input. A missing value becomes the mean. */
void pskv_examples_feed(const pskv_examples *examples, const pskv_schema *schema,
                        const uint64_t *indices, size_t rows, pskv_network *network);
