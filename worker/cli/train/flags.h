/* The command line of `pskv-worker train`, checked and with its defaults worked out. */
#pragma once

#include "worker/cli/common/reader_flags.h"
#include "worker/cli/train/model_limits.h"

typedef enum pskv_model {
    PSKV_MODEL_SOFTMAX,
    PSKV_MODEL_MLP,
    PSKV_MODEL_LOGISTIC,
    PSKV_MODEL_FM
} pskv_model;

typedef enum pskv_schedule {
    PSKV_SCHEDULE_COSINE,
    PSKV_SCHEDULE_LINEAR,
    PSKV_SCHEDULE_CONSTANT
} pskv_schedule;

/* A negative number stands for a flag that was not given. Texts are borrowed from argv. */
typedef struct pskv_train_flags {
    pskv_model model;
    int schedule; /* a pskv_schedule */
    int kv_store, rule, dtype_choice;
    int missing; /* a pskv_missing */
    pskv_compression compression;
    const char *data, *test, *hidden, *output, *predictions, *checkpoint;
    int64_t epochs, batch_size, warmup, seed, staleness, num_parts, part_index, threads;
    int64_t factors, table_bytes, min_count, ttl; /* 0 if there are none, or no limit */
    double lr, momentum, weight_decay, l1, threshold;
    int64_t checkpoint_every; /* 0 for each epoch */
    bool no_shuffle, resume, restart_epoch;
    pskv_reader_flags reader;

    bool sparse;
    pskv_dtype dtype;                   /* of the table */
    double least_epochs, least_updates; /* without --epochs */
    pskv_options store;
    pskv_optimizer optimizer;
    size_t hidden_widths[PSKV_NETWORK_MAX_LAYERS - 1], num_hidden;
} pskv_train_flags;

/* Free `flags->reader` whether or not this succeeds. */
pskv_status pskv_train_flags_parse(pskv_arguments *arguments, pskv_train_flags *flags,
                                   pskv_error *error);
