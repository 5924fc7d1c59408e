#include "worker/cli/train/dense/trainer.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/stable_hash.h"
#include "worker/cli/train/train_loop.h"

typedef struct trainer {
    pskv_store *store;
    const pskv_train_flags *flags;
    const pskv_examples *examples;
    const pskv_schema *schema;
    pskv_network *network;
    pskv_item items[2 * PSKV_NETWORK_MAX_LAYERS]; /* each layer's weight, then its bias */
    pskv_ticket tickets[PSKV_NETWORK_MAX_LAYERS];
    bool in_flight[PSKV_NETWORK_MAX_LAYERS];
    pskv_train_loop loop;
    uint64_t *indices; /* of one batch */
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
    options.compression = t->flags->compression;
    options.threshold = t->flags->threshold;
    options.optimizer = &t->flags->optimizer;
    return pskv_init(t->store, tensors, count, &options, error);
}

static pskv_status set_rules(void *context, pskv_error *error)
{
    trainer *t = context;
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < 2 * t->network->num_layers && status == PSKV_OK; i++)
        status = pskv_set_optimizer(t->store, &t->items[i].key, 1, &t->flags->optimizer, error);
    return status;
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
        pskv_shard_indices(t->examples->count, &t->loop.shard, first, rows, t->indices, error);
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
    status = pskv_train_loop_follow_schedule(&t->loop, t->items[0].key, error);
    for (size_t layer = network->num_layers; status == PSKV_OK && layer-- > 0;) {
        pskv_network_backward(network, layer, rows);
        status = send_layer(t, layer, rows, error);
    }
    return status;
}

/* The first pull catches up with the rounds that this worker sat out. */
static pskv_status train(void *context, pskv_error *error)
{
    trainer *t = context;
    pskv_train_loop *loop = &t->loop;
    pskv_status status = pull_all(t, error);
    for (uint64_t done;
         (done = (uint64_t)loop->score.rows) < loop->shard_rows && status == PSKV_OK;) {
        if ((status = pskv_train_loop_may_step(loop, error)) != PSKV_OK || loop->paused)
            break;
        size_t rows = PSKV_MIN(loop->shard_rows - done, (uint64_t)t->flags->batch_size);
        status = step(t, done, rows, &loop->score, error);
        pskv_train_loop_note_step(loop);
    }
    for (size_t layer = 0; layer < t->network->num_layers && status == PSKV_OK; layer++)
        status = await_layer(t, layer, error);
    return status;
}

pskv_status pskv_trainer_run(pskv_worker_group *group, const pskv_train_flags *flags,
                             const pskv_examples *examples, const pskv_schema *schema,
                             pskv_network *network, pskv_error *error)
{
    pskv_store *store = group->store;
    trainer t = {
        .store = store, .flags = flags, .examples = examples, .schema = schema, .network = network};
    t.loop = pskv_train_loop_start(group, flags);
    uint64_t shard_rows = 0;
    pskv_status status = pskv_shard_count(examples->count, &t.loop.shard, &shard_rows, error);
    if (status == PSKV_OK)
        status = init_keys(&t, error);
    if (status == PSKV_OK)
        status = pskv_train_loop_plan(&t.loop, shard_rows, error);
    t.indices = pskv_memory_new(network->max_rows, sizeof *t.indices);
    uint64_t data_hash =
        pskv_hash(examples->labels.data, examples->labels.size) ^ schema->means_hash;
    const pskv_byte_vector *packed = &schema->features.packed;
    pskv_model_ops model = {&t,
                            t.items[0].key,
                            data_hash,
                            .train = train,
                            .set_rules = set_rules,
                            .features = {packed->data, packed->size},
                            .records_hash = schema->records_hash};
    if (status == PSKV_OK)
        status = pskv_train_loop_run(&t.loop, &model, error);
    /* The ballot is about to go out of scope, and the store may still borrow it. */
    if (status != PSKV_OK && t.loop.ballot.is_out)
        pskv_abort(store, error->message);
    free(t.indices);
    return status == PSKV_OK ? pull_all(&t, error) : status;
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
