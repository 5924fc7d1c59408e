#include "worker/cli/train_flags.h"

#include <stdlib.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/text.h"

enum {
    DIST_SYNC,
    DIST_ASYNC,
    LOCAL
};
#define MAX_WIDTH 1000000

/* In the order of the choices of --optimizer. */
static const struct {
    pskv_rule rule;
    double lr;
    double momentum; /* negative where the rule has none */
} rules[] = {
    {PSKV_RULE_ADAM, 0.002, -1},   {PSKV_RULE_ADAMW, 0.002, -1},  {PSKV_RULE_SGD, 0.05, 0.9},
    {PSKV_RULE_ADAGRAD, 0.02, -1}, {PSKV_RULE_RMSPROP, 0.001, 0},
};

#define FIELD(name) .offset = offsetof(pskv_train_flags, name)

static const pskv_option table[] = {
    {"model", .type = PSKV_OPTION_CHOICE, FIELD(model), .fallback = "mlp",
     .help = "A linear classifier, or a network with hidden ReLU layers", .choices = "softmax|mlp"},
    {"data", FIELD(data),
     .help = "A directory of IDX files named as MNIST's are, or training data in IDX or CSV"},
    {"test", FIELD(test), .help = "Test data (default: the test images in the --data directory)"},
    {"output", FIELD(output), .help = "Write the trained model to this safetensors file"},
    {"kv-store", .type = PSKV_OPTION_CHOICE, FIELD(kv_store), .fallback = "dist_sync",
     .help = "The kind of store", .choices = "dist_sync|dist_async|local"},
    {"staleness", .type = PSKV_OPTION_INTEGER, FIELD(staleness),
     .help = "Apply pushes on arrival, and let no worker lead by more than this many", .max = 1e9},
    {"hidden", FIELD(hidden),
     .help = "The widths of the hidden layers, such as 512,128 (default: 256)"},
    {"epochs", .type = PSKV_OPTION_INTEGER, FIELD(epochs),
     .help = "Passes over the data (default: 10, or on small data enough for 1000 updates)",
     .max = 1e9},
    {"batch-size", .type = PSKV_OPTION_INTEGER, FIELD(batch_size), .fallback = "128",
     .help = "Examples per step on each worker", .min = 1, .max = 1e9},
    {"optimizer", .type = PSKV_OPTION_CHOICE, FIELD(rule), .fallback = "adam",
     .help = "The update rule, which runs on the servers",
     .choices = "adam|adamw|sgd|adagrad|rmsprop"},
    {"lr", .type = PSKV_OPTION_NUMBER, FIELD(lr),
     .help = "The highest learning rate (default: 0.002; sgd 0.05, adagrad 0.02, rmsprop 0.001)",
     .max = 1e30},
    {"momentum", .type = PSKV_OPTION_NUMBER, FIELD(momentum),
     .help = "For sgd (default: 0.9) and rmsprop (default: 0)", .max = 1},
    {"weight-decay", .type = PSKV_OPTION_NUMBER, FIELD(weight_decay),
     .help = "As in PyTorch (default: 0; adamw 0.01)", .max = 1e30},
    {"schedule", .type = PSKV_OPTION_CHOICE, FIELD(schedule), .fallback = "cosine",
     .help = "How the learning rate falls to zero", .choices = "cosine|linear|constant"},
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
     .help = "For matrix products (default: OPENBLAS_NUM_THREADS or OMP_NUM_THREADS, else 1)",
     .min = 1, .max = 1024},
    {0},
};

static const char usage[] =
    "Usage: pskv-worker train --data PATH [FLAGS]\n\n"
    "Trains a classifier. Start it with pskv-launch, or alone for a one-process store.\n";

static pskv_status choose_layers(pskv_train_flags *flags, pskv_error *error)
{
    if (flags->model == PSKV_MODEL_SOFTMAX && flags->hidden)
        return pskv_fail(error, PSKV_ERR_CONFIG, "--hidden needs --model mlp");
    if (flags->model == PSKV_MODEL_SOFTMAX)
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
    optimizer->lr = flags->lr >= 0 ? flags->lr : rules[flags->rule].lr;
    if (flags->weight_decay >= 0)
        optimizer->weight_decay = flags->weight_decay;
    if (rules[flags->rule].momentum >= 0)
        optimizer->momentum = flags->momentum >= 0 ? flags->momentum : rules[flags->rule].momentum;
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
    flags->lr = flags->momentum = flags->weight_decay = -1;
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
    choose_store(flags);
    status = choose_layers(flags, error);
    return status == PSKV_OK ? choose_optimizer(flags, error) : status;
}
