#include "worker/cli/trainer.h"

#include <math.h>
#include <stdlib.h>

#include "common/error.h"
#include "common/memory.h"
#include "worker/cli/job.h"
#include "worker/cli/progress.h"

enum {
    DEFAULT_EPOCHS = 10,
    DEFAULT_MIN_UPDATES = 1000
};

typedef struct trainer {
    pskv_store *store;
    const pskv_train_flags *flags;
    const pskv_examples *examples;
    const pskv_schema *schema;
    pskv_network *network;
    pskv_item items[2 * PSKV_NETWORK_MAX_LAYERS]; /* each layer's weight, then its bias */
    pskv_ticket tickets[PSKV_NETWORK_MAX_LAYERS];
    bool in_flight[PSKV_NETWORK_MAX_LAYERS];
    pskv_shard_options shard;
    uint64_t shard_rows, epochs;
    double total_updates;
    uint64_t *indices; /* of one batch */
    pskv_progress progress;
} trainer;

static pskv_status pull_all(trainer *t, pskv_error *error)
{
    return pskv_pull(t->store, t->items, 2 * t->network->num_layers, NULL, error);
}

static pskv_status init_keys(trainer *t, pskv_error *error)
{
    pskv_tensor tensors[PSKV_COUNT(t->items)];
    size_t count = 2 * t->network->num_layers;
    for (size_t i = 0; i < count; i++) {
        const pskv_layer *layer = &t->network->layers[i / 2];
        const pskv_parameter *p = i % 2 ? &layer->bias : &layer->weight;
        tensors[i] = (pskv_tensor){p->key, PSKV_FLOAT32, p->ndim, p->shape, p->value};
        t->items[i] = (pskv_item){p->key, PSKV_FLOAT32, p->count, p->gradient, p->value};
    }
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.reduce = PSKV_MEAN;
    options.optimizer = &t->flags->optimizer;
    pskv_status status = pskv_init(t->store, tensors, count, &options, error);
    return status == PSKV_OK ? pull_all(t, error) : status;
}

static pskv_status choose_shard(trainer *t, pskv_error *error)
{
    const pskv_train_flags *flags = t->flags;
    t->shard = PSKV_SHARD_OPTIONS_INIT;
    t->shard.num_parts =
        flags->num_parts >= 0 ? (uint32_t)flags->num_parts : pskv_num_workers(t->store);
    t->shard.part_index =
        flags->part_index >= 0 ? (uint32_t)flags->part_index : pskv_rank(t->store);
    t->shard.shuffle = !flags->no_shuffle;
    t->shard.seed = (uint64_t)flags->seed;
    return pskv_shard_count(t->examples->count, &t->shard, &t->shard_rows, error);
}

/* A round is one update however many workers are in it; otherwise every push is one. */
static pskv_status count_updates(trainer *t, pskv_error *error)
{
    double per_epoch = ceil((double)t->shard_rows / (double)t->flags->batch_size);
    bool in_rounds = t->flags->store.mode == PSKV_MODE_SYNC;
    pskv_status status = (in_rounds ? pskv_job_max : pskv_job_sum)(t->store, &per_epoch, 1, error);
    if (status != PSKV_OK)
        return status;
    if (per_epoch == 0)
        return pskv_fail(error, PSKV_ERR_CONFIG,
                         "every worker's shard is empty: check --num-parts and --part-index");
    double enough = fmax(DEFAULT_EPOCHS, ceil(DEFAULT_MIN_UPDATES / per_epoch));
    t->epochs = t->flags->epochs >= 0 ? (uint64_t)t->flags->epochs : (uint64_t)enough;
    t->total_updates = per_epoch * (double)t->epochs;
    return PSKV_OK;
}

static double schedule_factor(const trainer *t, double updates)
{
    double warmup = (double)t->flags->warmup;
    if (updates < warmup)
        return (updates + 1) / warmup;
    double done = fmin((updates - warmup) / fmax(t->total_updates - warmup, 1), 1);
    if (t->flags->schedule == PSKV_SCHEDULE_COSINE)
        return (1 + cos(M_PI * done)) / 2;
    return t->flags->schedule == PSKV_SCHEDULE_LINEAR ? 1 - done : 1;
}

/* Workers with uneven shards take different numbers of steps, but see the same version. */
static pskv_status follow_schedule(trainer *t, pskv_error *error)
{
    uint64_t version;
    pskv_status status = pskv_version(t->store, t->items[0].key, &version, error);
    if (status != PSKV_OK)
        return status;
    double lr = t->flags->optimizer.lr * schedule_factor(t, (double)version);
    return pskv_set_lr(t->store, NULL, 0, lr, error);
}

static pskv_status await_layer(trainer *t, size_t layer, pskv_error *error)
{
    if (!t->in_flight[layer])
        return PSKV_OK;
    t->in_flight[layer] = false;
    return pskv_wait(t->store, t->tickets[layer], -1, error);
}

/* The next forward pass needs the first layers first, so they have the higher priority. */
static pskv_status send_layer(trainer *t, size_t layer, size_t rows, pskv_error *error)
{
    pskv_call_options options = PSKV_CALL_OPTIONS_INIT;
    options.priority = (int32_t)(t->network->num_layers - layer);
    options.weighted = 1;
    options.weight = (double)rows;
    pskv_status status =
        pskv_pushpull_async(t->store, &t->items[2 * layer], 2, &options, &t->tickets[layer], error);
    t->in_flight[layer] = status == PSKV_OK;
    return status;
}

static pskv_status step(trainer *t, uint64_t first, size_t rows, pskv_score *score,
                        pskv_error *error)
{
    pskv_network *network = t->network;
    pskv_status status =
        pskv_shard_indices(t->examples->count, &t->shard, first, rows, t->indices, error);
    if (status != PSKV_OK)
        return status;
    pskv_examples_feed(t->examples, t->schema, t->indices, rows, network);
    for (size_t layer = 0; layer < network->num_layers; layer++) {
        if ((status = await_layer(t, layer, error)) != PSKV_OK)
            return status;
        pskv_network_forward(network, layer, rows);
    }
    pskv_network_score(network, rows, score);
    if (!isfinite(score->loss))
        return pskv_fail(error, PSKV_ERR_NONFINITE, "the loss is not finite");
    status = follow_schedule(t, error);
    for (size_t layer = network->num_layers; status == PSKV_OK && layer-- > 0;) {
        pskv_network_backward(network, layer, rows);
        status = send_layer(t, layer, rows, error);
    }
    return status;
}

static pskv_status run_epoch(trainer *t, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    pskv_score score = {0};
    pskv_progress_begin_epoch(&t->progress);
    for (uint64_t done = 0; done < t->shard_rows && status == PSKV_OK;) {
        size_t rows = PSKV_MIN(t->shard_rows - done, (uint64_t)t->flags->batch_size);
        status = step(t, done, rows, &score, error);
        done += rows;
        pskv_progress_step(&t->progress, (double)done / (double)t->shard_rows, &score);
    }
    for (size_t layer = 0; layer < t->network->num_layers && status == PSKV_OK; layer++)
        status = await_layer(t, layer, error);
    /* A worker with a shorter shard sits out the others' last rounds here, and then catches up. */
    double sums[] = {score.loss, score.correct, score.rows};
    if (status == PSKV_OK)
        status = pskv_job_sum(t->store, sums, PSKV_COUNT(sums), error);
    if (status != PSKV_OK)
        return status;
    pskv_progress_end_epoch(&t->progress, &(pskv_score){sums[0], sums[1], sums[2]});
    return pull_all(t, error);
}

pskv_status pskv_trainer_run(pskv_store *store, const pskv_train_flags *flags,
                             const pskv_examples *examples, const pskv_schema *schema,
                             pskv_network *network, pskv_error *error)
{
    trainer t = {
        .store = store, .flags = flags, .examples = examples, .schema = schema, .network = network};
    pskv_status status = choose_shard(&t, error);
    if (status == PSKV_OK)
        status = init_keys(&t, error);
    if (status == PSKV_OK)
        status = count_updates(&t, error);
    t.progress = pskv_progress_start(t.epochs, pskv_rank(store) != 0);
    t.indices = pskv_memory_new(network->max_rows, sizeof *t.indices);
    for (; status == PSKV_OK && t.shard.epoch < t.epochs; t.shard.epoch++)
        status = run_epoch(&t, error);
    free(t.indices);
    pskv_progress_clear(&t.progress);
    if (status == PSKV_ERR_NONFINITE)
        pskv_error_prefix(error, "training diverged (try a lower --lr)");
    return status;
}

pskv_score pskv_trainer_evaluate(const pskv_examples *examples, const pskv_schema *schema,
                                 pskv_network *network)
{
    pskv_score score = {0};
    uint64_t *indices = pskv_memory_new(network->max_rows, sizeof *indices);
    for (uint64_t first = 0; first < examples->count; first += network->max_rows) {
        size_t rows = PSKV_MIN(examples->count - first, network->max_rows);
        for (size_t i = 0; i < rows; i++)
            indices[i] = first + i;
        pskv_examples_feed(examples, schema, indices, rows, network);
        for (size_t layer = 0; layer < network->num_layers; layer++)
            pskv_network_forward(network, layer, rows);
        pskv_network_score(network, rows, &score);
    }
    free(indices);
    return score;
}
