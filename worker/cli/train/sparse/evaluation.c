#include "worker/cli/train/sparse/evaluation.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/train/output.h"
#include "worker/cli/train/sparse/fm.h"

/* About the most that all workers together send in one allgather. */
#define EXCHANGE_BYTES (4 << 20)

typedef struct prediction {
    pskv_origin origin;
    float logit;
    float weight; /* negated for a negative example */
} prediction;

static pskv_status predict(pskv_evaluation *e, const pskv_fm *fm, const pskv_batch *batch,
                           pskv_error *error)
{
    prediction *made = pskv_byte_vector_extend(&e->unsent, batch->count * sizeof *made, error);
    if (!made)
        return PSKV_ERR_MEMORY;
    for (uint64_t i = 0; i < batch->count; i++)
        made[i] = (prediction){batch->origins[i], pskv_fm_predict(fm, batch, i, &e->score),
                               batch->labels[i] ? batch->weights[i] : -batch->weights[i]};
    if (!isfinite(e->score.loss))
        return pskv_fail(error, PSKV_ERR_NONFINITE,
                         "a prediction is not finite: try a lower --lr, or smaller feature values");
    return PSKV_OK;
}

/* Sets `*any` if some worker had predictions to send. */
static pskv_status exchange(pskv_evaluation *e, const pskv_worker_group *group, bool *any,
                            pskv_error *error)
{
    pskv_store *store = group->store;
    pskv_bytes *all = NULL;
    pskv_status status = pskv_allgather(store, e->unsent.data, e->unsent.size, &all, error);
    e->unsent.size = 0;
    *any = false;
    for (uint32_t rank = 0; status == PSKV_OK && rank < pskv_num_workers(store); rank++) {
        *any |= all[rank].size > 0;
        if (pskv_worker_group_is_chief(group) && all[rank].data)
            status = pskv_byte_vector_add(&e->predictions, all[rank].data, all[rank].size, error);
    }
    if (all)
        pskv_bytes_free(all);
    return status;
}

pskv_status pskv_evaluation_run(pskv_evaluation *e, pskv_worker_group *group, pskv_feed *feed,
                                pskv_input *input, const pskv_shard_options *shard, float bias,
                                bool collect, pskv_error *error)
{
    size_t share_bytes = EXCHANGE_BYTES / pskv_num_workers(feed->store);
    bool any = collect;
    e->score = (pskv_score){0};
    e->predictions.size = 0;
    pskv_status status = pskv_feed_start(feed, input, shard, false, error);
    while (status == PSKV_OK) {
        const pskv_feed_batch *fed;
        status = pskv_feed_take(feed, &fed, error);
        if (!fed)
            break;
        pskv_fm fm = {feed->dim - 1, bias, fed->rows.data};
        status = predict(e, &fm, &fed->held.batch, error);
        if (!collect)
            e->unsent.size = 0;
        else if (status == PSKV_OK && e->unsent.size >= share_bytes)
            status = exchange(e, group, &any, error);
    }
    /* A worker whose shard has ended stays in the allgathers until no worker has more to send. */
    while (status == PSKV_OK && any)
        status = exchange(e, group, &any, error);
    return status == PSKV_OK ? pskv_worker_group_sum_score(group, &e->score, error) : status;
}

void pskv_evaluation_free(pskv_evaluation *evaluation)
{
    pskv_byte_vector_free(&evaluation->predictions);
    pskv_byte_vector_free(&evaluation->unsent);
}

static int by_logit(const void *a, const void *b)
{
    float x = ((const prediction *)a)->logit, y = ((const prediction *)b)->logit;
    return (x > y) - (x < y);
}

static int by_origin(const void *a, const void *b)
{
    pskv_origin x = ((const prediction *)a)->origin, y = ((const prediction *)b)->origin;
    if (x.file != y.file)
        return x.file > y.file ? 1 : -1;
    return (x.offset > y.offset) - (x.offset < y.offset);
}

/* Sorts the predictions, and returns their number. */
static size_t sort(pskv_evaluation *e, int (*order)(const void *, const void *))
{
    size_t count = e->predictions.size / sizeof(prediction);
    qsort(e->predictions.data, count, sizeof(prediction), order);
    return count;
}

double pskv_evaluation_auc(pskv_evaluation *evaluation)
{
    size_t count = sort(evaluation, by_logit);
    const prediction *sorted = evaluation->predictions.data;
    double positives = 0, negatives = 0, pairs_in_order = 0;
    for (size_t first = 0, i = 0; first < count; first = i) {
        double tied_positives = 0, tied_negatives = 0;
        for (; i < count && sorted[i].logit == sorted[first].logit; i++)
            *(sorted[i].weight > 0 ? &tied_positives : &tied_negatives) += fabsf(sorted[i].weight);
        pairs_in_order += tied_positives * (negatives + tied_negatives / 2);
        positives += tied_positives;
        negatives += tied_negatives;
    }
    return positives && negatives ? pairs_in_order / (positives * negatives) : NAN;
}

pskv_status pskv_evaluation_write(pskv_evaluation *evaluation, const char *path, pskv_error *error)
{
    size_t count = sort(evaluation, by_origin);
    const prediction *sorted = evaluation->predictions.data;
    FILE *file;
    pskv_status status = pskv_output_open(path, &file, error);
    if (status != PSKV_OK)
        return status;
    for (size_t i = 0; i < count; i++)
        fprintf(file, "%.9g\n", pskv_fm_probability(sorted[i].logit));
    return pskv_output_close(path, file, error);
}
