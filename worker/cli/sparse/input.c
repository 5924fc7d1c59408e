#include "worker/cli/sparse/input.h"

#include <stdlib.h>

#include "common/error.h"
#include "common/map.h"
#include "common/memory.h"
#include "common/random.h"
#include "worker/cli/moments.h"
#include "worker/cli/reader_flags.h"

#define SURVEY_BATCH_ROWS 256

enum {
    ROWS,
    NEGATIVES,
    MINUS_ONES,
    FEATURES,
    POSITIVE_WEIGHT,
    NEGATIVE_WEIGHT,
    NUM_TALLIES
};

static const char *format_name(const pskv_input *input)
{
    return input->info.format == PSKV_FORMAT_CSV ? "CSV" : "libsvm";
}

static float *copy_floats(const float *values, size_t count)
{
    return memcpy(pskv_memory_new(count + 1, sizeof *values), values, count * sizeof *values);
}

static pskv_status follow_training(pskv_input *input, const pskv_input *training, pskv_error *error)
{
    if (input->info.format != training->info.format)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is %s, but the training data is %s: give both in one format",
                         input->path, format_name(input), format_name(training));
    input->categories = training->categories;
    input->mean = copy_floats(training->mean, training->info.width);
    input->scale = copy_floats(training->scale, training->info.width);
    return PSKV_OK;
}

pskv_status pskv_input_open(const char *path, const pskv_reader_options *given,
                            const pskv_input *training, pskv_input *input, pskv_error *error)
{
    pskv_reader_options options = *given;
    options.labels = PSKV_LABELS_BINARY;
    options.refuse_infinity = options.hash_columns = 1;
    options.like = training ? training->reader : NULL;
    pskv_format fallback = training ? training->info.format : PSKV_FORMAT_CSV;
    input->path = path;
    input->is_test = training != NULL;
    pskv_status status =
        pskv_reader_open_examples(path, &options, fallback, &input->reader, &input->info, error);
    if (status != PSKV_OK)
        return status;
    if (input->info.format != PSKV_FORMAT_CSV && input->info.format != PSKV_FORMAT_LIBSVM)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: the sparse models read only libsvm and CSV files; for IDX use "
                         "--model softmax or mlp",
                         path);
    if (input->info.format == PSKV_FORMAT_LIBSVM &&
        (options.label_column || options.columns || options.ignore_columns ||
         options.numeric_columns))
        return pskv_fail(
            error, PSKV_ERR_CONFIG,
            "%s is libsvm, which has no columns to name: drop the flags that name some", path);
    if (training)
        return follow_training(input, training, error);
    input->categories = pskv_memory_new(1, sizeof *input->categories);
    pskv_categories_start(input->categories, &input->info);
    return PSKV_OK;
}

void pskv_input_free(pskv_input *input)
{
    pskv_reader_free(input->reader);
    free(input->mean);
    free(input->scale);
    if (input->is_test || !input->categories)
        return;
    pskv_categories_free(input->categories);
    free(input->categories);
}

/* An id stands for a column's place, so workers must agree on the columns even if not on files. */
static uint64_t hash_columns(const pskv_reader_info *info)
{
    uint64_t hash = pskv_mix(info->format);
    for (size_t i = 0; i < info->width; i++) {
        const char *name = info->columns ? info->columns[i] : "";
        hash = pskv_mix(hash ^ (pskv_hash(name, strlen(name)) + info->numeric[i]));
    }
    return hash;
}

static pskv_status agree(const pskv_input *input, pskv_team *team, const pskv_shard_options *shard,
                         bool shared, pskv_error *error)
{
    struct {
        uint64_t columns, file_bytes, shuffle;
    } own = {hash_columns(&input->info), input->info.file_bytes,
             shard->shuffle ? shard->seed : UINT64_MAX},
      first = own;
    pskv_status status = pskv_team_broadcast(team, &first, sizeof first, error);
    if (status != PSKV_OK)
        return status;
    if (own.columns != first.columns)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s has other columns, or other numeric ones (--numeric-columns), than "
                         "worker 0's data",
                         input->path);
    if (shared && (own.file_bytes != first.file_bytes || own.shuffle != first.shuffle))
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s or --seed is not the same as on worker 0, so their shards would "
                         "overlap: only training data may differ, with --num-parts 1 "
                         "--part-index 0",
                         input->path);
    return PSKV_OK;
}

static void tally(const pskv_input *input, const pskv_batch *batch, double *tallies,
                  pskv_moments *moments)
{
    for (uint64_t row = 0; row < batch->count; row++) {
        tallies[NEGATIVES] += batch->labels[row] == 0;
        tallies[batch->labels[row] ? POSITIVE_WEIGHT : NEGATIVE_WEIGHT] +=
            batch->weights ? batch->weights[row] : 1;
        for (size_t column = 0; column < batch->width; column++)
            if (input->info.numeric[column])
                pskv_moments_add(&moments[column], batch->values[row * batch->width + column], 1);
    }
    tallies[ROWS] += (double)batch->count;
    tallies[MINUS_ONES] += (double)batch->minus_ones;
    tallies[FEATURES] += (double)batch->offsets[batch->count];
}

static pskv_status tally_shard(pskv_input *input, pskv_shard_options shard, double *tallies,
                               pskv_moments *moments, pskv_error *error)
{
    shard.shuffle = 0;
    pskv_batch batch = PSKV_BATCH_INIT;
    pskv_status status = pskv_reader_restart(input->reader, &shard, error);
    while (status == PSKV_OK) {
        status = pskv_reader_next_batch(input->reader, SURVEY_BATCH_ROWS, &batch, error);
        if (status != PSKV_OK || !batch.count)
            break;
        if (!batch.labels)
            return pskv_reader_no_label_column(input->path, error);
        tally(input, &batch, tallies, moments);
        (input->is_test ? pskv_categories_check : pskv_categories_learn)(input->categories, &batch);
    }
    return status;
}

/* First the common means, then each worker's squared distances from those. */
static pskv_status find_scales(pskv_input *input, pskv_team *team, const pskv_moments *own,
                               pskv_error *error)
{
    size_t width = input->info.width;
    double *counts = pskv_memory_new(3 * width + 1, sizeof *counts);
    double *means = counts + width, *squares = means + width;
    for (size_t i = 0; i < width; i++) {
        counts[i] = own[i].count;
        means[i] = own[i].count * own[i].mean;
    }
    pskv_status status = pskv_team_sum(team, counts, 2 * width, error);
    for (size_t i = 0; i < width; i++) {
        means[i] /= fmax(counts[i], 1);
        squares[i] = own[i].squares + own[i].count * pow(own[i].mean - means[i], 2);
    }
    if (status == PSKV_OK)
        status = pskv_team_sum(team, squares, width, error);
    input->mean = pskv_memory_new(width + 1, sizeof(float));
    input->scale = pskv_memory_new(width + 1, sizeof(float));
    for (size_t i = 0; i < width; i++) {
        input->mean[i] = (float)means[i];
        input->scale[i] = pskv_moments_scale(&(pskv_moments){counts[i], means[i], squares[i]});
    }
    free(counts);
    return status;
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
    else if (tallies[POSITIVE_WEIGHT] + tallies[NEGATIVE_WEIGHT] == 0)
        fault = "every example has a weight of 0";
    return fault ? pskv_fail(error, PSKV_ERR_DATA, "%s: %s", input->path, fault) : PSKV_OK;
}

pskv_status pskv_input_survey(pskv_input *input, pskv_team *team, const pskv_shard_options *shard,
                              bool shared, pskv_error *error)
{
    double tallies[NUM_TALLIES] = {0};
    pskv_moments *moments = pskv_memory_new(input->info.width + 1, sizeof *moments);
    pskv_status status = agree(input, team, shard, shared, error);
    if (status == PSKV_OK)
        status = tally_shard(input, *shard, tallies, moments, error);
    uint64_t own_rows = (uint64_t)tallies[ROWS];
    if (status == PSKV_OK)
        status = pskv_team_sum(team, tallies, NUM_TALLIES, error);
    if (status == PSKV_OK && !input->is_test)
        status = find_scales(input, team, moments, error);
    free(moments);
    input->census = (pskv_census){own_rows, (uint64_t)tallies[ROWS], tallies[POSITIVE_WEIGHT],
                                  tallies[NEGATIVE_WEIGHT]};
    if (status == PSKV_OK)
        status = judge(input, tallies, error);
    if (status != PSKV_OK)
        return status;
    if (!input->is_test)
        return pskv_categories_share(input->categories, team, error);
    return pskv_categories_report(input->categories, team, input->path, &input->info,
                                  input->census.rows, error);
}

/* Returns the copy, or NULL for PSKV_ERR_MEMORY. NULL `bytes` only make room. */
static void *hold(pskv_pile *pile, const void *bytes, size_t size, pskv_error *error)
{
    pile->size = 0;
    void *room = pskv_pile_extend(pile, size, error);
    return room && bytes ? memcpy(room, bytes, size) : room;
}

/* A missing number takes the mean, which is 0 afterwards. */
static void standardise(const pskv_input *input, float *values, uint64_t rows)
{
    size_t width = input->info.width;
    for (uint64_t row = 0; row < rows; row++, values += width)
        for (size_t i = 0; i < width; i++)
            if (input->info.numeric[i])
                values[i] = isnan(values[i]) ? 0 : (values[i] - input->mean[i]) * input->scale[i];
}

pskv_status pskv_input_read(pskv_input *input, uint64_t max_rows, pskv_held_batch *held,
                            pskv_error *error)
{
    pskv_batch *b = &held->batch;
    *b = PSKV_BATCH_INIT;
    pskv_status status = pskv_reader_next_batch(input->reader, max_rows, b, error);
    if (status != PSKV_OK || !b->count)
        return status;
    uint64_t rows = b->count, count = held->num_indices = b->offsets[rows];
    float *weights = hold(&held->weights, b->weights, rows * sizeof(float), error);
    float *values = hold(&held->values, b->values, count * sizeof(float), error);
    b->labels = hold(&held->labels, b->labels, rows * sizeof(float), error);
    b->offsets = hold(&held->offsets, b->offsets, (rows + 1) * sizeof(uint64_t), error);
    b->indices = hold(&held->indices, b->indices, count * sizeof(uint64_t), error);
    b->origins = hold(&held->origins, b->origins, rows * sizeof(pskv_origin), error);
    if (!weights || !values || !b->labels || !b->offsets || !b->indices || !b->origins)
        return PSKV_ERR_MEMORY;
    for (uint64_t row = 0; !b->weights && row < rows; row++)
        weights[row] = 1;
    standardise(input, values, rows);
    b->weights = weights;
    b->values = values;
    return PSKV_OK;
}

void pskv_held_batch_free(pskv_held_batch *held)
{
    pskv_pile_free(&held->labels);
    pskv_pile_free(&held->weights);
    pskv_pile_free(&held->offsets);
    pskv_pile_free(&held->indices);
    pskv_pile_free(&held->values);
    pskv_pile_free(&held->origins);
}
