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
    const pskv_course *course = ((pskv_learner *)context)->course;
    pskv_optimizer unpenalised = bias_rule(course->flags);
    pskv_status status = pskv_set_optimizer(course->store, &(const char *){PSKV_FEATURES_KEY}, 1,
                                            &course->flags->optimizer, error);
    if (status != PSKV_OK)
        return status;
    return pskv_set_optimizer(course->store, &(const char *){PSKV_BIAS_KEY}, 1, &unpenalised,
                              error);
}

/* Gradients are summed and not averaged, so that a rare feature's step does not shrink as batches
 * and workers grow. The bias starts at the log odds, or else the first features seen would learn
 * how rare positives are. */
pskv_status pskv_learner_start(pskv_learner *l, pskv_error *error)
{
    const pskv_train_flags *flags = l->course->flags;
    pskv_table_options table = PSKV_TABLE_OPTIONS_INIT;
    table.dim = l->feed->dim;
    table.init = flags->factors ? PSKV_INIT_NORMAL : PSKV_INIT_ZEROS;
    table.std = flags->factors ? FACTORS_STD : 0;
    table.seed = (uint64_t)flags->seed;
    table.max_bytes = (uint64_t)flags->table_bytes;
    table.optimizer = &flags->optimizer;
    pskv_status status = pskv_init_table(l->course->store, PSKV_FEATURES_KEY, &table, error);
    if (status != PSKV_OK)
        return status;
    pskv_optimizer unpenalised = bias_rule(flags);
    pskv_key_options options = PSKV_KEY_OPTIONS_INIT;
    options.optimizer = &unpenalised;
    float bias = (float)log(l->input->census.positive_weight / l->input->census.negative_weight);
    pskv_tensor tensor = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, (uint64_t[]){1}, &bias};
    return pskv_init(l->course->store, &tensor, 1, &options, error);
}

static pskv_status pull_bias(pskv_learner *l, float *bias, pskv_error *error)
{
    pskv_item item = {PSKV_BIAS_KEY, PSKV_FLOAT32, 1, NULL, bias};
    return pskv_pull(l->course->store, &item, 1, NULL, error);
}

static pskv_status await_pushes(pskv_learner *l, pskv_error *error)
{
    if (!l->in_flight)
        return PSKV_OK;
    l->in_flight = false;
    pskv_status status = pskv_wait(l->course->store, l->rows_ticket, -1, error);
    if (status == PSKV_OK)
        status = pskv_wait(l->course->store, l->bias_ticket, -1, error);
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
    pskv_course_note_step(l->course);
    status = await_pushes(l, error);
    /* The bias that came back is as recent as the rows that were requested after those pushes. */
    if (status == PSKV_OK)
        l->bias = l->next_bias;
    if (status == PSKV_OK)
        status = pskv_course_follow_schedule(l->course, PSKV_BIAS_KEY, error);
    return status == PSKV_OK ? push(l, &portion->held, bias_gradient, error) : status;
}

static pskv_status train(void *context, pskv_error *error)
{
    pskv_learner *l = context;
    pskv_course *course = l->course;
    pskv_status status = pull_bias(l, &l->next_bias, error);
    if (status == PSKV_OK && !course->midway) {
        l->bias = l->next_bias;
        status = pskv_feed_start(l->feed, l->input, &course->shard, true, error);
    }
    while (status == PSKV_OK && pskv_feed_has_more(l->feed)) {
        if ((status = pskv_course_may_step(course, error)) != PSKV_OK || course->paused)
            break;
        const pskv_portion *portion;
        if ((status = pskv_feed_take(l->feed, &portion, error)) == PSKV_OK)
            status = step(l, portion, &course->score, error);
    }
    if (status == PSKV_OK)
        status = pskv_feed_settle(l->feed, error);
    return status == PSKV_OK ? await_pushes(l, error) : status;
}

static pskv_status pack(void *context, pskv_pile *state, pskv_error *error)
{
    const pskv_learner *l = context;
    pskv_status status = pskv_pile_add(state, &l->bias, sizeof l->bias, error);
    return status != PSKV_OK ? status : pskv_feed_pack(l->feed, state, error);
}

static pskv_status unpack(void *context, pskv_bytes state, pskv_error *error)
{
    pskv_learner *l = context;
    size_t size = PSKV_MIN(state.size, sizeof l->bias);
    memcpy(&l->bias, state.data, size);
    pskv_bytes rest = {(const char *)state.data + size, state.size - size};
    return pskv_feed_unpack(l->feed, l->input, &l->course->shard, rest, error);
}

pskv_status pskv_learner_run(pskv_learner *learner, pskv_error *error)
{
    learner->feed->keeps_place = learner->course->flags->checkpoint != NULL;
    const pskv_pile *record = &learner->input->features.record;
    pskv_pupil pupil = {learner,
                        PSKV_BIAS_KEY,
                        .train = train,
                        .set_rules = set_rules,
                        .pack = pack,
                        .unpack = unpack,
                        .features = {record->data, record->size}};
    pskv_status status = pskv_course_run(learner->course, &pupil, error);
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
    pskv_pile_free(&learner->gradients);
}
