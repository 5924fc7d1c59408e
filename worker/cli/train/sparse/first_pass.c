#include "worker/cli/train/sparse/first_pass.h"

#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/data/formats/csv/kinds.h"
#include "worker/data/reader.h"

#define BATCH_ROWS 256

enum {
    ROWS,
    UNLABELLED,
    WEIGHTED,
    NEGATIVES,
    MINUS_ONES,
    FEATURES,
    LOG_SIZES,
    POSITIVE_WEIGHT,
    NEGATIVE_WEIGHT,
    NUM_TALLIES
};

typedef struct first_pass {
    pskv_input *input;
    pskv_worker_group *group;
    pskv_shard_options shard;
    double tallies[NUM_TALLIES];
    pskv_moments *moments; /* by feature; NULL for test data */
} first_pass;

static void tally_labels(const pskv_batch *batch, double *tallies)
{
    for (uint64_t row = 0; row < batch->count; row++) {
        if (!batch->labels || isnan(batch->labels[row])) {
            tallies[UNLABELLED]++;
            continue;
        }
        float weight = batch->weights ? batch->weights[row] : 1;
        tallies[NEGATIVES] += batch->labels[row] == 0;
        tallies[WEIGHTED] += weight != 1;
        tallies[batch->labels[row] ? POSITIVE_WEIGHT : NEGATIVE_WEIGHT] += weight;
    }
    tallies[ROWS] += (double)batch->count;
    tallies[MINUS_ONES] += (double)batch->minus_ones;
}

static void tally_values(first_pass *s, const pskv_batch *batch)
{
    uint64_t count = batch->offsets ? batch->offsets[batch->count] : 0;
    s->tallies[FEATURES] += (double)count;
    for (uint64_t row = 0; !batch->width && count && row < batch->count; row++) {
        double size = 0;
        for (uint64_t i = batch->offsets[row]; i < batch->offsets[row + 1]; i++)
            size += isnan(batch->values[i]) ? 0 : fabsf(batch->values[i]);
        s->tallies[LOG_SIZES] += log1p(size); /* so that an outlier does not rule the mean */
    }
    for (uint64_t row = 0; s->moments && row < batch->count; row++)
        for (size_t column = 0; column < batch->width; column++)
            if (s->input->info.numeric[column])
                pskv_moments_add(&s->moments[column], batch->values[row * batch->width + column],
                                 1);
}

/* Tallies this worker's shard, in place of the results of any earlier pass. */
static pskv_status read_shard(first_pass *s, pskv_error *error)
{
    pskv_input *input = s->input;
    memset(s->tallies, 0, sizeof s->tallies);
    if (!input->training) {
        memset(s->moments, 0, input->info.width * sizeof *s->moments);
        pskv_categories_free(&input->categories);
        pskv_categories_start(&input->categories, input->info.width,
                              pskv_num_workers(s->group->store));
    }
    s->shard.shuffle = 0;
    pskv_batch batch = PSKV_BATCH_INIT;
    pskv_status status = pskv_reader_restart(input->reader, &s->shard, error);
    while (status == PSKV_OK) {
        status = pskv_reader_next_batch(input->reader, BATCH_ROWS, &batch, error);
        if (status != PSKV_OK || !batch.count)
            break;
        tally_labels(&batch, s->tallies);
        tally_values(s, &batch);
        if (input->training)
            pskv_categories_check(&input->training->categories, &batch);
        else
            pskv_categories_learn(&input->categories, &batch);
    }
    return status;
}

static bool has_same_kinds(const pskv_input *input)
{
    size_t width = input->features.width;
    return !width || memcmp(input->features.numeric, input->info.numeric, width) == 0;
}

/* A column is numeric if the first rows of any worker say so, or all workers' rows together. A
 * worker that has read such a column as categories reads its shard again. */
static pskv_status read_and_find_kinds(first_pass *s, pskv_error *error)
{
    pskv_input *input = s->input;
    size_t width = input->info.width;
    pskv_csv_evidence *evidence = pskv_memory_new(width + 1, sizeof *evidence);
    double *votes = pskv_memory_new(width + 1, sizeof *votes);
    for (size_t i = 0; i < width; i++)
        votes[i] = input->info.numeric[i];
    input->reader->rows.evidence = evidence;
    pskv_status status = read_shard(s, error);
    input->reader->rows.evidence = NULL;
    if (status == PSKV_OK)
        status = pskv_worker_group_sum(s->group, (double *)evidence,
                                       width * sizeof *evidence / sizeof(double), error);
    if (status == PSKV_OK)
        status = pskv_worker_group_sum(s->group, votes, width, error);
    for (size_t i = 0; i < width; i++)
        input->features.numeric[i] = votes[i] > 0 || pskv_csv_evidence_is_numeric(&evidence[i]);
    free(votes);
    free(evidence);
    bool misread = !has_same_kinds(input);
    pskv_csv_set_kinds(&input->reader->dataset, input->features.numeric);
    return status == PSKV_OK && misread ? read_shard(s, error) : status;
}

static pskv_status read_training(first_pass *s, bool listed, pskv_error *error)
{
    pskv_input *input = s->input;
    if (listed && !has_same_kinds(input))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s has other numeric columns (--numeric-columns) than %s", input->path,
                         pskv_features_owner(&input->features));
    if (!listed && input->features.source == PSKV_FEATURES_NEW)
        return read_and_find_kinds(s, error);
    pskv_csv_set_kinds(&input->reader->dataset, input->features.numeric);
    return read_shard(s, error);
}

static pskv_status judge(const pskv_input *input, const double *tallies, pskv_error *error)
{
    const char *fault = NULL;
    if (tallies[ROWS] == 0)
        fault = "there are no examples in it";
    else if (tallies[FEATURES] == 0)
        fault = "there are labels but no features";
    else if (tallies[MINUS_ONES] && tallies[MINUS_ONES] < tallies[NEGATIVES])
        fault = "it has labels of both 0 and -1: expected two classes, as 0 and 1 or as -1 and 1";
    else if (tallies[POSITIVE_WEIGHT] + tallies[NEGATIVE_WEIGHT] == 0 && !tallies[UNLABELLED])
        fault = "every example has a weight of 0";
    else if (!input->training && !(tallies[POSITIVE_WEIGHT] && tallies[NEGATIVE_WEIGHT]))
        fault = "all examples have the same label: training needs both classes";
    return fault ? pskv_fail(error, PSKV_ERR_DATA, "%s: %s", input->path, fault) : PSKV_OK;
}

static pskv_status sum_stats(first_pass *s, pskv_error *error)
{
    const double *tallies = s->tallies;
    uint64_t own_rows = (uint64_t)tallies[ROWS], width = s->input->info.width;
    pskv_status status = pskv_worker_group_sum(s->group, s->tallies, NUM_TALLIES, error);
    s->input->stats = (pskv_data_stats){
        .own_rows = own_rows,
        .rows = (uint64_t)tallies[ROWS],
        .unlabelled_rows = (uint64_t)tallies[UNLABELLED],
        .positive_weight = tallies[POSITIVE_WEIGHT],
        .negative_weight = tallies[NEGATIVE_WEIGHT],
        .has_weights = tallies[WEIGHTED] > 0,
        .row_size = width ? (double)width : expm1(tallies[LOG_SIZES] / fmax(tallies[ROWS], 1)),
    };
    return status == PSKV_OK ? judge(s->input, tallies, error) : status;
}

pskv_status pskv_first_pass_training(pskv_input *input, pskv_worker_group *group,
                                     const pskv_shard_options *shard, bool listed,
                                     pskv_error *error)
{
    first_pass s = {input, group, *shard,
                    .moments = pskv_memory_new(input->info.width + 1, sizeof *s.moments)};
    pskv_status status = read_training(&s, listed, error);
    if (status == PSKV_OK)
        status = sum_stats(&s, error);
    if (status == PSKV_OK)
        status = pskv_features_check_rounding(&input->features, group, input->path, input->reader,
                                              error);
    if (status == PSKV_OK && input->features.source != PSKV_FEATURES_SAVED)
        status = pskv_features_measure(&input->features, group, s.moments, error);
    free(s.moments);
    return status == PSKV_OK ? pskv_categories_share(&input->categories, group, error) : status;
}

pskv_status pskv_first_pass_test(pskv_input *input, pskv_worker_group *group,
                                 const pskv_shard_options *shard, pskv_error *error)
{
    first_pass s = {input, group, *shard, .moments = NULL};
    pskv_status status = read_shard(&s, error);
    if (status == PSKV_OK)
        status = sum_stats(&s, error);
    if (status != PSKV_OK)
        return status;
    return pskv_categories_report(&input->training->categories, group, input->path, &input->info,
                                  input->stats.rows, error);
}
