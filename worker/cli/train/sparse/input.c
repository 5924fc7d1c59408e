#include "worker/cli/train/sparse/input.h"

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "worker/cli/train/sparse/first_pass.h"
#include "worker/cli/train/sparse/labels.h"
#include "worker/data/reader.h"

static const char *format_name(const pskv_input *input)
{
    return input->info.format == PSKV_FORMAT_CSV ? "CSV" : "libsvm";
}

static pskv_reader_options options_of(const pskv_train_flags *flags)
{
    pskv_reader_options options = flags->reader.options;
    options.labels = PSKV_LABELS_BINARY;
    options.hash_columns = 1;
    return options;
}

static pskv_status check_format(const pskv_input *input, pskv_error *error)
{
    if (input->info.format != PSKV_FORMAT_CSV && input->info.format != PSKV_FORMAT_LIBSVM)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s: the sparse models read only libsvm and CSV files; for IDX use "
                         "--model softmax or mlp",
                         input->path);
    if (input->training && input->info.format != input->training->info.format)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s is %s, but the training data is %s: give both in one format",
                         input->path, format_name(input), format_name(input->training));
    return PSKV_OK;
}

/* A barrier. With `shared`, all workers must have the same files. */
static pskv_status accept_files(const pskv_input *input, pskv_worker_group *group,
                                const pskv_shard_options *shard, bool shared, pskv_error *error)
{
    pskv_status status = check_format(input, error);
    if (status == PSKV_OK && shared && pskv_num_workers(group->store) > 1)
        status = pskv_reader_hash_files(input->reader, error);
    if (status != PSKV_OK)
        return status;
    if (pskv_worker_group_prints(group))
        pskv_reader_notes_print(&input->info);
    struct {
        uint64_t files_hash, shuffle;
    } own = {input->reader->files_hash, shard->shuffle ? shard->seed : UINT64_MAX}, first = own;
    status = pskv_worker_group_broadcast(group, &first, sizeof first, error);
    if (status == PSKV_OK && shared && memcmp(&own, &first, sizeof own) != 0)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s or --seed is not the same as on worker 0, so their shards would "
                         "overlap: only training data may differ, with --num-parts 1 "
                         "--part-index 0",
                         input->path);
    return status;
}

pskv_status pskv_input_open_training(pskv_input *input, pskv_worker_group *group,
                                     const pskv_train_flags *flags, const pskv_shard_options *shard,
                                     pskv_error *error)
{
    input->path = flags->data;
    pskv_status status = pskv_features_open(group, flags, input->path, options_of(flags),
                                            &input->reader, &input->info, &input->features, error);
    if (status == PSKV_OK)
        status = accept_files(input, group, shard, flags->num_parts != 1, error);
    if (status != PSKV_OK)
        return status;
    return pskv_first_pass_training(input, group, shard, flags->reader.numeric_columns != NULL,
                                    error);
}

pskv_status pskv_input_open_test(pskv_input *input, pskv_worker_group *group,
                                 const pskv_train_flags *flags, const pskv_shard_options *shard,
                                 pskv_input *training, pskv_error *error)
{
    input->path = flags->test;
    input->training = training;
    pskv_reader_options options = options_of(flags);
    options.like = training->reader;
    pskv_status status =
        pskv_reader_open_examples(input->path, &options, &input->reader, &input->info, error);
    if (status == PSKV_OK)
        status = pskv_features_check_test(&training->features, &training->info, input->path,
                                          &input->info, error);
    if (status == PSKV_OK)
        status = accept_files(input, group, shard, true, error);
    if (status == PSKV_OK && flags->predictions)
        status = pskv_labels_allow_missing(input, group, shard, error);
    if (status == PSKV_OK)
        status = pskv_first_pass_test(input, group, shard, error);
    if (status == PSKV_OK && input->stats.unlabelled_rows && !flags->predictions)
        return pskv_fail(error, PSKV_ERR_DATA,
                         "%s has no column of labels, so there is nothing to score: add one, or "
                         "ask for --predictions",
                         input->path);
    return status;
}

void pskv_input_free(pskv_input *input)
{
    pskv_reader_free(input->reader);
    pskv_features_free(&input->features);
    pskv_categories_free(&input->categories);
}

/* Returns the copy, or NULL for PSKV_ERR_MEMORY. NULL `bytes` only make room. */
static void *hold(pskv_byte_vector *vector, const void *bytes, size_t size, pskv_error *error)
{
    vector->size = 0;
    void *room = pskv_byte_vector_extend(vector, size, error);
    return room && bytes ? memcpy(room, bytes, size) : room;
}

/* A missing number becomes 0, which in CSV is the mean and in libsvm an absent feature. */
static void standardise(const pskv_input *input, float *values, size_t count)
{
    const pskv_features *f = input->training ? &input->training->features : &input->features;
    for (float *row = values; f->width && row < values + count; row += f->width)
        for (size_t i = 0; i < f->width; i++)
            if (f->numeric[i])
                row[i] = (row[i] - f->mean[i]) * f->scale[i];
    for (size_t i = 0; i < count; i++)
        values[i] = isnan(values[i]) ? 0 : values[i];
}

static bool is_selected(const pskv_input *input, pskv_origin origin)
{
    if (input->selection == PSKV_SELECT_ALL)
        return true;
    uint64_t fold = pskv_mix(pskv_mix(origin.file + 1) + origin.offset) % PSKV_NUM_FOLDS;
    return (fold == input->fold) == (input->selection == PSKV_SELECT_FOLD);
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
    float *weights = hold(&held->weights, NULL, rows * sizeof(float), error);
    float *values = hold(&held->values, b->values, count * sizeof(float), error);
    float *labels = hold(&held->labels, NULL, rows * sizeof(float), error);
    b->offsets = hold(&held->offsets, b->offsets, (rows + 1) * sizeof(uint64_t), error);
    b->indices = hold(&held->indices, b->indices, count * sizeof(uint64_t), error);
    b->origins = hold(&held->origins, b->origins, rows * sizeof(pskv_origin), error);
    if (!weights || !values || !labels || !b->offsets || !b->indices || !b->origins)
        return PSKV_ERR_MEMORY;
    for (uint64_t row = 0; row < rows; row++) {
        bool counts = b->labels && !isnan(b->labels[row]) && is_selected(input, b->origins[row]);
        labels[row] = counts ? b->labels[row] : 0;
        weights[row] = !counts ? 0 : b->weights ? b->weights[row] : 1;
    }
    standardise(input, values, count);
    b->labels = labels;
    b->weights = weights;
    b->values = values;
    return PSKV_OK;
}

void pskv_held_batch_free(pskv_held_batch *held)
{
    pskv_byte_vector_free(&held->labels);
    pskv_byte_vector_free(&held->weights);
    pskv_byte_vector_free(&held->offsets);
    pskv_byte_vector_free(&held->indices);
    pskv_byte_vector_free(&held->values);
    pskv_byte_vector_free(&held->origins);
}
