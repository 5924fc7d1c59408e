#include "worker/cli/train/sparse/learner.h"

#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/train/sparse/fm.h"

/* Factors that all started at zero would have no gradient. */
#define FACTORS_STD 0.01

static pskv_optimizer bias_rule(const pskv_train_flags *flags)
{
    pskv_optimizer unpenalised = flags->optimizer;
    unpenalised.weight_decay = unpenalised.l1 = 0;
    return unpenalised;
}

static pskv_status set_rules(void *context, pskv_error *error)
{
    const pskv_train_loop *loop = ((pskv_learner *)context)->loop;
    pskv_optimizer unpenalised = bias_rule(loop->flags);
    pskv_status status = pskv_set_optimizer(loop->store, &(const char *){PSKV_FEATURES_KEY}, 1,
                                            &loop->flags->optimizer, error);
    if (status != PSKV_OK)
        return status;
    return pskv_set_optimizer(loop->store, &(const char *){PSKV_BIAS_KEY}, 1, &unpenalised, error);
}

pskv_table_options pskv_learner_table_options(const pskv_learner *l)
{
    const pskv_train_flags *flags = l->loop->flags;
    pskv_table_options table = PSKV_TABLE_OPTIONS_INIT;
    table.dim = l->feed->dim;
    table.init = flags->factors ? PSKV_INIT_NORMAL : PSKV_INIT_ZEROS;
    table.std = flags->factors ? FACTORS_STD : 0;
    /* A resumed table must keep its seed, which without factors would only change rounding. */
    table.seed = flags->factors ? (uint64_t)flags->seed : 0;
    table.dtype = flags->dtype;
    table.max_bytes = (uint64_t)flags->table_bytes;
    table.min_count = (uint32_t)flags->min_count;
    table.ttl = (uint64_t)flags->ttl;
    table.missing = flags->missing;
    table.optimizer = &flags->optimizer;
    return table;
}

/* Gradients are summed and not averaged, so that a rare feature's step does not shrink as batches
 * and workers grow. The bias starts at the log odds, or else the first features seen would learn
 * how rare positives are. */
pskv_status pskv_learner_start(pskv_learner *l, pskv_error *error)
{
    const pskv_train_flags *flags = l->loop->flags;
    pskv_table_options table = pskv_learner_table_options(l);
    pskv_status status = pskv_init_table(l->loop->store, PSKV_FEATURES_KEY, &table, error);
    if (status != PSKV_OK)
        return status;
    pskv_optimizer unpenalised = bias_rule(flags);
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.optimizer = &unpenalised;
    float bias = (float)log(l->input->stats.positive_weight / l->input->stats.negative_weight);
    pskv_tensor tensor = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, (uint64_t[]){1}, &bias};
    return pskv_init(l->loop->store, &tensor, 1, &options, error);
}

static pskv_status pull_bias(pskv_learner *l, float *bias, pskv_error *error)
{
    pskv_item item = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, NULL, bias};
    return pskv_pull(l->loop->store, &item, 1, NULL, error);
}

static pskv_status await_pushes(pskv_learner *l, pskv_error *error)
{
    if (!l->in_flight)
        return PSKV_OK;
    l->in_flight = false;
    pskv_status status = pskv_wait(l->loop->store, l->rows_ticket, -1, error);
    if (status == PSKV_OK)
        status = pskv_wait(l->loop->store, l->bias_ticket, -1, error);
    return status;
}

static pskv_status push(pskv_learner *l, const pskv_lookup *lookup, float bias_gradient,
                        pskv_error *error)
{
    pskv_store *store = l->loop->store;
    pskv_gradient_item rows = {PSKV_FEATURES_KEY, .scale = 1};
    pskv_bag_gradients given = {.values = l->gradients.data};
    l->bias_gradient = bias_gradient;
    pskv_item bias = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, &l->bias_gradient, &l->next_bias};
    pskv_status status = pskv_lookup_differentiate(lookup, &given, &rows.gradient, error);
    if (status == PSKV_OK)
        status = pskv_exchange_rows_async(store, &rows, 1, NULL, 0, NULL, &l->rows_ticket, error);
    pskv_gradient_free(rows.gradient);
    if (status == PSKV_OK)
        status = pskv_pushpull_async(store, &bias, 1, NULL, &l->bias_ticket, error);
    l->in_flight = status == PSKV_OK;
    return status;
}

static pskv_status step(pskv_learner *l, const pskv_feed_batch *fed, pskv_score *score,
                        pskv_error *error)
{
    size_t bytes = fed->held.num_indices * l->feed->dim * sizeof(float);
    pskv_status status = pskv_byte_vector_reserve(&l->gradients, bytes, error);
    if (status != PSKV_OK)
        return status;
    pskv_fm fm = {l->feed->dim - 1, l->bias, fed->rows.data};
    float bias_gradient = pskv_fm_differentiate(&fm, &fed->held.batch, l->gradients.data, score);
    if (!isfinite(score->loss))
        return pskv_fail(error, PSKV_ERR_NONFINITE, "the loss is not finite");
    pskv_train_loop_note_step(l->loop);
    status = await_pushes(l, error);
    /* The bias that came back is as recent as the rows that were requested after those pushes. */
    if (status == PSKV_OK)
        l->bias = l->next_bias;
    if (status == PSKV_OK)
        status = pskv_train_loop_follow_schedule(l->loop, PSKV_BIAS_KEY, error);
    return status == PSKV_OK ? push(l, fed->lookup, bias_gradient, error) : status;
}

static pskv_status train(void *context, pskv_error *error)
{
    pskv_learner *l = context;
    pskv_train_loop *loop = l->loop;
    pskv_status status = pull_bias(l, &l->next_bias, error);
    if (status == PSKV_OK && !loop->midway) {
        l->bias = l->next_bias;
        status = pskv_feed_start(l->feed, l->input, &loop->shard, true, error);
    }
    while (status == PSKV_OK && pskv_feed_has_more(l->feed)) {
        if ((status = pskv_train_loop_may_step(loop, error)) != PSKV_OK || loop->paused)
            break;
        const pskv_feed_batch *fed;
        if ((status = pskv_feed_take(l->feed, &fed, error)) == PSKV_OK)
            status = step(l, fed, &loop->score, error);
    }
    if (status == PSKV_OK)
        status = pskv_feed_wait(l->feed, error);
    return status == PSKV_OK ? await_pushes(l, error) : status;
}

static pskv_status pack(void *context, pskv_byte_vector *state, pskv_error *error)
{
    const pskv_learner *l = context;
    pskv_status status = pskv_byte_vector_add(state, &l->bias, sizeof l->bias, error);
    return status != PSKV_OK ? status : pskv_feed_pack(l->feed, state, error);
}

static pskv_status unpack(void *context, pskv_bytes state, pskv_error *error)
{
    pskv_learner *l = context;
    size_t size = PSKV_MIN(state.size, sizeof l->bias);
    memcpy(&l->bias, state.data, size);
    pskv_bytes rest = {(const char *)state.data + size, state.size - size};
    return pskv_feed_unpack(l->feed, l->input, &l->loop->shard, rest, error);
}

pskv_status pskv_learner_run(pskv_learner *learner, pskv_error *error)
{
    learner->feed->keeps_place = learner->loop->flags->checkpoint != NULL;
    const pskv_byte_vector *packed = &learner->input->features.packed;
    pskv_model_ops model = {learner,
                            PSKV_BIAS_KEY,
                            .train = train,
                            .set_rules = set_rules,
                            .pack = pack,
                            .unpack = unpack,
                            .features = {packed->data, packed->size}};
    pskv_status status = pskv_train_loop_run(learner->loop, &model, error);
    learner->feed->keeps_place = false;
    if (status == PSKV_ERR_FULL)
        pskv_error_prefix(error, "the model does not fit (--table-bytes limits it)");
    return status == PSKV_OK ? pull_bias(learner, &learner->bias, error) : status;
}

pskv_status pskv_learner_run_epoch(pskv_learner *learner, pskv_error *error)
{
    pskv_status status = train(learner, error);
    return status == PSKV_OK ? pull_bias(learner, &learner->bias, error) : status;
}

void pskv_learner_free(pskv_learner *learner)
{
    pskv_byte_vector_free(&learner->gradients);
}
