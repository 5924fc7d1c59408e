#include "worker/cli/sparse/learner.h"

#include <math.h>

#include "common/error.h"
#include "worker/cli/sparse/machine.h"

/* Factors that all started at zero would have no gradient. */
#define FACTORS_STD 0.01

/* Gradients are summed and not averaged, so that a rare feature's step does not shrink as batches
 * and workers grow. The bias starts at the log odds, or else the first features seen would learn
 * how rare positives are. */
static pskv_status init_keys(pskv_learner *l, pskv_error *error)
{
    const pskv_train_flags *flags = l->course->flags;
    pskv_table_options table = PSKV_TABLE_OPTIONS_INIT;
    table.dim = l->feed->dim;
    table.fill = flags->factors ? PSKV_FILL_NORMAL : PSKV_FILL_ZEROS;
    table.std = flags->factors ? FACTORS_STD : 0;
    table.seed = (uint64_t)flags->seed;
    table.max_bytes = (uint64_t)flags->table_bytes;
    table.optimizer = &flags->optimizer;
    pskv_status status = pskv_init_table(l->course->store, PSKV_FEATURES_KEY, &table, error);
    if (status != PSKV_OK)
        return status;
    pskv_optimizer unpenalised = flags->optimizer;
    unpenalised.weight_decay = unpenalised.l1 = 0;
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.optimizer = &unpenalised;
    float bias = (float)log(l->input->census.positive_weight / l->input->census.negative_weight);
    pskv_tensor tensor = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, (uint64_t[]){1}, &bias};
    return pskv_init(l->course->store, &tensor, 1, &options, error);
}

static pskv_status pull_bias(pskv_learner *l, pskv_error *error)
{
    pskv_item item = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, NULL, &l->bias};
    return pskv_pull(l->course->store, &item, 1, NULL, error);
}

/* The bias that comes back is as recent as the rows that were requested after these pushes. */
static pskv_status await_pushes(pskv_learner *l, pskv_error *error)
{
    if (!l->in_flight)
        return PSKV_OK;
    l->in_flight = false;
    pskv_status status = pskv_wait(l->course->store, l->rows_ticket, -1, error);
    if (status == PSKV_OK)
        status = pskv_wait(l->course->store, l->bias_ticket, -1, error);
    if (status == PSKV_OK)
        l->bias = l->next_bias;
    return status;
}

static pskv_status push(pskv_learner *l, const pskv_held_batch *held, float bias_gradient,
                        pskv_error *error)
{
    pskv_store *store = l->course->store;
    pskv_row_item rows = {.key = PSKV_FEATURES_KEY,
                          .dtype = PSKV_FLOAT32,
                          .dim = l->feed->dim,
                          .count = held->num_indices,
                          .ids = held->batch.indices,
                          .values = l->gradients.data};
    l->bias_gradient = bias_gradient;
    pskv_item bias = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, &l->bias_gradient, &l->next_bias};
    pskv_status status = pskv_push_rows_async(store, &rows, 1, NULL, &l->rows_ticket, error);
    if (status == PSKV_OK)
        status = pskv_pushpull_async(store, &bias, 1, NULL, &l->bias_ticket, error);
    l->in_flight = status == PSKV_OK;
    return status;
}

static pskv_status step(pskv_learner *l, const pskv_portion *portion, pskv_score *score,
                        pskv_error *error)
{
    size_t bytes = portion->held.num_indices * l->feed->dim * sizeof(float);
    pskv_status status = pskv_pile_reserve(&l->gradients, bytes, error);
    if (status != PSKV_OK)
        return status;
    pskv_machine machine = {l->feed->dim - 1, l->bias, portion->rows.data};
    float bias_gradient =
        pskv_machine_differentiate(&machine, &portion->held.batch, l->gradients.data, score);
    if (!isfinite(score->loss))
        return pskv_fail(error, PSKV_ERR_NONFINITE, "the loss is not finite");
    pskv_course_note_step(l->course, score);
    status = await_pushes(l, error);
    if (status == PSKV_OK)
        status = pskv_course_follow_schedule(l->course, PSKV_BIAS_KEY, error);
    return status == PSKV_OK ? push(l, &portion->held, bias_gradient, error) : status;
}

static pskv_status run_epoch(void *context, pskv_score *score, pskv_error *error)
{
    pskv_learner *l = context;
    pskv_status status = pskv_feed_start(l->feed, l->input, &l->course->shard, true, error);
    if (status == PSKV_OK)
        status = pull_bias(l, error);
    while (status == PSKV_OK) {
        const pskv_portion *portion;
        status = pskv_feed_take(l->feed, &portion, error);
        if (!portion)
            break;
        status = step(l, portion, score, error);
    }
    return status == PSKV_OK ? await_pushes(l, error) : status;
}

pskv_status pskv_learner_run(pskv_learner *learner, pskv_error *error)
{
    pskv_status status = init_keys(learner, error);
    if (status == PSKV_OK)
        status = pskv_course_plan(learner->course, learner->input->census.own_rows, error);
    if (status == PSKV_OK)
        status = pskv_course_run(learner->course, run_epoch, learner, error);
    if (status == PSKV_ERR_FULL)
        pskv_error_prefix(error, "the model does not fit (--table-bytes limits it)");
    return status == PSKV_OK ? pull_bias(learner, error) : status;
}

void pskv_learner_free(pskv_learner *learner)
{
    pskv_pile_free(&learner->gradients);
}
