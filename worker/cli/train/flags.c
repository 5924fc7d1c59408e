#include "worker/cli/train/flags.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/tensor/compression.h"

enum {
    DIST_SYNC,
    DIST_ASYNC,
    LOCAL
};
#define MAX_WIDTH 1000000

#define DEFAULT_FACTORS 8

/* In the order of the choices of --optimizer. */
enum {
    ADAM,
    ADAMW,
    SGD,
    ADAGRAD,
    RMSPROP,
    FTRL
};
/* The sparse models have rates of their own, as their gradients are sums and not means. */
static const struct {
    pskv_rule rule;
    double lr, sparse_lr;
    double momentum, sparse_momentum; /* negative where the rule has none */
} rules[] = {
    [ADAM] = {PSKV_RULE_ADAM, 0.002, 0.01, -1, -1},
    [ADAMW] = {PSKV_RULE_ADAMW, 0.002, 0.01, -1, -1},
    [SGD] = {PSKV_RULE_SGD, 0.05, 0.002, 0.9, 0},
    [ADAGRAD] = {PSKV_RULE_ADAGRAD, 0.02, 0.1, -1, -1},
    [RMSPROP] = {PSKV_RULE_RMSPROP, 0.001, 0.01, 0, 0},
    [FTRL] = {PSKV_RULE_FTRL, 0, 0.1, -1, -1},
};

/* In the order of the choices of --dtype. */
static const pskv_dtype dtypes[] = {PSKV_FLOAT32, PSKV_FLOAT16, PSKV_BFLOAT16};

#define FIELD(name) .offset = offsetof(pskv_train_flags, name)

static const pskv_option table[] = {
    {"model", .type = PSKV_OPTION_CHOICE, FIELD(model), .fallback = "mlp",
     .help = "Dense: linear, or with hidden ReLU layers. Sparse, for two classes: logistic "
             "regression, or a factorisation machine",
     .choices = "softmax|mlp|logistic|fm"},
    {"data", FIELD(data),
     .help = "Training data. Dense: CSV, IDX, or a directory of IDX files named as MNIST's are. "
             "Sparse: libsvm or CSV"},
    {"test", FIELD(test), .help = "Test data (default: the test images in the --data directory)"},
    {"output", FIELD(output), .help = "Write the trained model to this safetensors file"},
    {"predictions", FIELD(predictions),
     .help =
         "Sparse: write the probability of each test example's being positive to this file; the "
         "test data then needs no labels"},
    {"checkpoint", FIELD(checkpoint),
     .help = "Save to this directory after each epoch, and on SIGTERM or Ctrl-C before stopping"},
    {"checkpoint-every", .type = PSKV_OPTION_INTEGER, FIELD(checkpoint_every),
     .help = "Save after every so many steps, and at the end, instead of after each epoch",
     .min = 1, .max = 1e15},
    {"resume", .type = PSKV_OPTION_SWITCH, FIELD(resume),
     .help = "Go on from the newest checkpoint there, if there is one"},
    {"restart-epoch", .type = PSKV_OPTION_SWITCH, FIELD(restart_epoch),
     .help = "Begin the interrupted epoch again, so that the workers or the data may change"},
    {"kv-store", .type = PSKV_OPTION_CHOICE, FIELD(kv_store), .fallback = "dist_sync",
     .help = "The kind of store", .choices = "dist_sync|dist_async|local"},
    {"staleness", .type = PSKV_OPTION_INTEGER, FIELD(staleness),
     .help = "Apply pushes on arrival, and let no worker lead by more than this many", .max = 1e9},
    {"compression", .type = PSKV_OPTION_CHOICE, FIELD(compression), .fallback = "none",
     .help = "Dense: how gradients and weights travel", .choices = PSKV_COMPRESSION_NAMES},
    {"threshold", .type = PSKV_OPTION_NUMBER, FIELD(threshold),
     .help = "For 2bit: the one magnitude that is sent (default: 0.5)", .min = 1e-30, .max = 1e30},
    {"hidden", FIELD(hidden),
     .help = "The widths of the hidden layers, such as 512,128 (default: 256)"},
    {"factors", .type = PSKV_OPTION_INTEGER, FIELD(factors),
     .help = "For fm: the factors of each feature (default: 8)", .min = 1, .max = PSKV_MAX_FACTORS},
    {"table-bytes", .type = PSKV_OPTION_BYTES, FIELD(table_bytes),
     .help = "Sparse: forget the coldest features to keep the table within this size", .min = 1,
     .max = 1e18},
    {"min-count", .type = PSKV_OPTION_INTEGER, FIELD(min_count),
     .help = "Sparse: a feature gets its row once so many updates have had it (default: 1)",
     .min = 1, .max = PSKV_MAX_MIN_COUNT},
    {"ttl", .type = PSKV_OPTION_INTEGER, FIELD(ttl),
     .help = "Sparse: forget a feature after so many updates without it. An update is a step of "
             "all workers, or with dist_async or --staleness a step of one",
     .min = 1, .max = PSKV_MAX_TTL},
    {"missing", .type = PSKV_OPTION_CHOICE, FIELD(missing),
     .help = "Sparse: in testing, whether a feature without a row has the values that it would "
             "start with (default: init; zeros with --output, or a --min-count above 1)",
     .choices = "init|zeros"},
    {"dtype", .type = PSKV_OPTION_CHOICE, FIELD(dtype_choice),
     .help = "Sparse: how the table's rows are stored and sent (default: float32)",
     .choices = "float32|float16|bfloat16"},
    {"epochs", .type = PSKV_OPTION_INTEGER, FIELD(epochs),
     .help = "Passes over the data (default: 10, or on small data enough for 1000 updates; sparse "
             "1, or on small data as many as help on examples that are held out)",
     .max = 1e9},
    {"batch-size", .type = PSKV_OPTION_INTEGER, FIELD(batch_size), .fallback = "128",
     .help = "Examples per step on each worker", .min = 1, .max = 1e9},
    {"optimizer", .type = PSKV_OPTION_CHOICE, FIELD(rule),
     .help = "The update rule, which runs on the servers (default: adam; sparse adagrad)",
     .choices = "adam|adamw|sgd|adagrad|rmsprop|ftrl"},
    {"lr", .type = PSKV_OPTION_NUMBER, FIELD(lr),
     .help = "The highest learning rate (default: 0.002; sgd 0.05, adagrad 0.02, rmsprop 0.001. "
             "Sparse: 0.1, or less with many features; adam, adamw and rmsprop 0.01, sgd 0.002)",
     .max = 1e30},
    {"momentum", .type = PSKV_OPTION_NUMBER, FIELD(momentum),
     .help = "For sgd (default: 0.9; sparse 0) and rmsprop (default: 0)", .max = 1},
    {"weight-decay", .type = PSKV_OPTION_NUMBER, FIELD(weight_decay),
     .help = "As in PyTorch (default: 0; adamw 0.01)", .max = 1e30},
    {"l1", .type = PSKV_OPTION_NUMBER, FIELD(l1),
     .help = "For ftrl: the strength of the L1 penalty (default: 0.01)", .max = 1e30},
    {"schedule", .type = PSKV_OPTION_CHOICE, FIELD(schedule),
     .help = "How the learning rate falls to zero (default: cosine; sparse constant)",
     .choices = "cosine|linear|constant"},
    {"warmup", .type = PSKV_OPTION_INTEGER, FIELD(warmup), .fallback = "0",
     .help = "Updates over which the learning rate first rises", .max = 1e15},
    {"seed", .type = PSKV_OPTION_INTEGER, FIELD(seed), .fallback = "0",
     .help = "For the first weights and the shuffling", .max = 1e18},
    {"no-shuffle", .type = PSKV_OPTION_SWITCH, FIELD(no_shuffle),
     .help = "Take the examples in the order of the file"},
    {"num-parts", .type = PSKV_OPTION_INTEGER, FIELD(num_parts),
     .help = "Shards of the training data (default: the number of workers)", .min = 1, .max = 1e9},
    {"part-index", .type = PSKV_OPTION_INTEGER, FIELD(part_index),
     .help = "This worker's shard (default: its rank)", .max = 1e9},
    {"threads", .type = PSKV_OPTION_INTEGER, FIELD(threads),
     .help =
         "Dense: for matrix products (default: OPENBLAS_NUM_THREADS or OMP_NUM_THREADS, else 1)",
     .min = 1, .max = 1024},
    {0},
};

static const char usage[] =
    "usage: pskv-worker train --data PATH [FLAG...]\n\n"
    "Trains a classifier. Start it with pskv-launch, or alone for a one-process store.\n";

/* A flag that the model would ignore is a mistake. */
static pskv_status check_against_model(const pskv_train_flags *flags, pskv_error *error)
{
    static const char dense[] = "--model softmax or mlp", sparse[] = "--model logistic or fm";
    const struct {
        bool misplaced;
        const char *flag, *needs;
    } checks[] = {
        {flags->hidden && flags->model != PSKV_MODEL_MLP, "--hidden", "--model mlp"},
        {flags->factors && flags->model != PSKV_MODEL_FM, "--factors", "--model fm"},
        {flags->threads && flags->sparse, "--threads", dense},
        {flags->compression && flags->sparse, "--compression", dense},
        {flags->threshold > 0 && flags->compression != PSKV_COMPRESSION_2BIT, "--threshold",
         "--compression 2bit"},
        {flags->predictions && !flags->sparse, "--predictions", sparse},
        {flags->table_bytes && !flags->sparse, "--table-bytes", sparse},
        {flags->min_count && !flags->sparse, "--min-count", sparse},
        {flags->ttl && !flags->sparse, "--ttl", sparse},
        {flags->missing >= 0 && !flags->sparse, "--missing", sparse},
        {flags->dtype_choice >= 0 && !flags->sparse, "--dtype", sparse},
        {flags->reader.numeric_columns && !flags->sparse, "--numeric-columns", sparse},
        {flags->predictions && !flags->test, "--predictions", "--test"},
        {flags->predictions && flags->output && strcmp(flags->predictions, flags->output) == 0,
         "--predictions", "another file than --output"},
        {flags->checkpoint && !*flags->checkpoint, "--checkpoint", "a directory"},
        {flags->checkpoint_every && !flags->checkpoint, "--checkpoint-every", "--checkpoint"},
        {flags->resume && !flags->checkpoint, "--resume", "--checkpoint"},
        {flags->restart_epoch && !flags->resume, "--restart-epoch", "--resume"},
        {flags->l1 >= 0 && flags->rule != FTRL, "--l1", "--optimizer ftrl"},
        /* FTRL works a weight out from its gradients alone, which loses the random start. */
        {flags->rule == FTRL && flags->model != PSKV_MODEL_LOGISTIC, "--optimizer ftrl",
         "--model logistic"},
    };
    for (size_t i = 0; i < PSKV_COUNT(checks); i++)
        if (checks[i].misplaced)
            return pskv_fail(error, PSKV_ERR_CONFIG, "%s needs %s", checks[i].flag,
                             checks[i].needs);
    return PSKV_OK;
}

/* For a sparse model the defaults give the most epochs, of which a rehearsal may keep fewer. */
static void choose_defaults(pskv_train_flags *flags)
{
    flags->least_epochs = flags->sparse ? 1 : 10;
    flags->least_updates = flags->sparse ? 500 : 1000;
    if (flags->rule < 0)
        flags->rule = flags->sparse ? ADAGRAD : ADAM;
    if (flags->schedule < 0)
        flags->schedule = flags->sparse ? PSKV_SCHEDULE_CONSTANT : PSKV_SCHEDULE_COSINE;
    if (flags->model == PSKV_MODEL_FM && !flags->factors)
        flags->factors = DEFAULT_FACTORS;
}

static pskv_status choose_table(pskv_train_flags *flags, pskv_error *error)
{
    int64_t most_ttl = PSKV_MAX_TTL / PSKV_MAX(flags->min_count, 1);
    if (flags->ttl > most_ttl)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "with --min-count %" PRId64 ", --ttl can be at most %" PRId64,
                         flags->min_count, most_ttl);
    /* The model file has no row for an unseen feature, and must predict as the test does. */
    const char *needs_zeros = flags->min_count > 1 ? "--min-count"
                              : flags->output      ? "--output"
                                                   : NULL;
    if (needs_zeros && flags->missing == PSKV_MISSING_INIT)
        return pskv_fail(
            error, PSKV_ERR_CONFIG,
            "with %s, a feature without a row counts as zeros: leave out --missing init",
            needs_zeros);
    if (flags->missing < 0)
        flags->missing = needs_zeros ? PSKV_MISSING_ZEROS : PSKV_MISSING_INIT;
    flags->dtype = flags->dtype_choice < 0 ? PSKV_FLOAT32 : dtypes[flags->dtype_choice];
    return PSKV_OK;
}

static pskv_status choose_layers(pskv_train_flags *flags, pskv_error *error)
{
    if (flags->model != PSKV_MODEL_MLP)
        return PSKV_OK;
    for (const char *text = flags->hidden ? flags->hidden : "256";;) {
        char *rest;
        long width = strtol(text, &rest, 10);
        if (width < 1 || width > MAX_WIDTH || (*rest && *rest != ',') ||
            flags->num_hidden == PSKV_COUNT(flags->hidden_widths))
            return pskv_fail(error, PSKV_ERR_CONFIG,
                             "--hidden: expected up to %zu widths from 1 to %d, with commas "
                             "between, found %s",
                             PSKV_COUNT(flags->hidden_widths), MAX_WIDTH,
                             pskv_quote(flags->hidden).text);
        flags->hidden_widths[flags->num_hidden++] = (size_t)width;
        if (!*rest)
            return PSKV_OK;
        text = rest + 1;
    }
}

static pskv_status choose_optimizer(pskv_train_flags *flags, pskv_error *error)
{
    pskv_optimizer *optimizer = &flags->optimizer;
    *optimizer = PSKV_OPTIMIZER_INIT;
    pskv_status status = pskv_optimizer_defaults(rules[flags->rule].rule, optimizer, error);
    if (status != PSKV_OK)
        return status;
    double lr = flags->sparse ? rules[flags->rule].sparse_lr : rules[flags->rule].lr;
    double momentum =
        flags->sparse ? rules[flags->rule].sparse_momentum : rules[flags->rule].momentum;
    optimizer->lr = flags->lr >= 0 ? flags->lr : lr;
    /* From 0, a feature's first step would be the whole rate however small its gradient. */
    if (flags->sparse && flags->rule == ADAGRAD)
        optimizer->initial_accumulator_value = 1;
    if (flags->l1 >= 0)
        optimizer->l1 = flags->l1;
    if (flags->weight_decay >= 0)
        optimizer->weight_decay = flags->weight_decay;
    if (momentum >= 0)
        optimizer->momentum = flags->momentum >= 0 ? flags->momentum : momentum;
    else if (flags->momentum >= 0)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--momentum needs --optimizer sgd or rmsprop");
    return PSKV_OK;
}

static void choose_store(pskv_train_flags *flags)
{
    flags->store = PSKV_OPTIONS_INIT;
    flags->store.local = flags->kv_store == LOCAL;
    flags->store.mode = flags->kv_store == DIST_ASYNC ? PSKV_MODE_ASYNC : PSKV_MODE_SYNC;
    if (flags->staleness >= 0) {
        flags->store.mode = PSKV_MODE_STALE;
        flags->store.staleness = (uint32_t)flags->staleness;
    }
}

pskv_status pskv_train_flags_parse(pskv_arguments *arguments, pskv_train_flags *flags,
                                   pskv_error *error)
{
    *flags = (pskv_train_flags){0};
    flags->epochs = flags->staleness = flags->num_parts = flags->part_index = -1;
    flags->lr = flags->momentum = flags->weight_decay = flags->l1 = -1;
    flags->rule = flags->schedule = flags->missing = flags->dtype_choice = -1;
    pskv_status status =
        pskv_reader_flags_parse(table, usage, arguments, flags, &flags->reader, error);
    if (status != PSKV_OK || arguments->help)
        return status;
    if (arguments->count)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "unexpected %s: --data takes one file, directory or quoted glob",
                         pskv_quote(arguments->words[0]).text);
    if (!flags->data)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--data is missing: --help lists the flags");
    flags->sparse = flags->model == PSKV_MODEL_LOGISTIC || flags->model == PSKV_MODEL_FM;
    if ((status = check_against_model(flags, error)) != PSKV_OK)
        return status;
    choose_defaults(flags);
    choose_store(flags);
    status = flags->sparse ? choose_table(flags, error) : choose_layers(flags, error);
    return status == PSKV_OK ? choose_optimizer(flags, error) : status;
}
