#include "worker/cli/feature_list.h"

#include <stdlib.h>
#include <strings.h>

#include "common/error.h"
#include "common/memory.h"
#include "worker/cli/bookmark.h"

/* In a record it is followed by the means, scales, column numbers, kinds, and terminated names. */
typedef struct head {
    uint64_t width;
    uint32_t source, has_names;
} head;

#define BYTES_PER_INPUT (2 * sizeof(float) + sizeof(uint32_t) + 1)

static pskv_status damaged(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "the checkpoint's list of columns is damaged: resume from an older one");
}

/* Points the arrays into the record. */
static pskv_status unpack(pskv_features *f, pskv_error *error)
{
    const head *h = f->record.data;
    if (f->record.size < sizeof *h || h->width > (f->record.size - sizeof *h) / BYTES_PER_INPUT)
        return damaged(error);
    f->source = h->source;
    f->width = h->width;
    f->mean = (float *)((head *)f->record.data + 1);
    f->scale = f->mean + f->width;
    f->column_numbers = (uint32_t *)(f->scale + f->width);
    f->numeric = (uint8_t *)(f->column_numbers + f->width);
    free(f->names);
    f->names = h->has_names ? pskv_memory_new(f->width + 1, sizeof *f->names) : NULL;
    const char *at = (char *)f->numeric + f->width, *end = (char *)f->record.data + f->record.size;
    for (size_t i = 0; f->names && i < f->width; i++) {
        f->names[i] = at;
        if (!(at = memchr(at, '\0', (size_t)(end - at))))
            return damaged(error);
        at++;
    }
    return PSKV_OK;
}

static uint32_t column_number(const pskv_reader_info *info, size_t input)
{
    return info->column_numbers ? info->column_numbers[input] : (uint32_t)input;
}

static pskv_status describe(const pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    size_t size = sizeof(head) + info->width * BYTES_PER_INPUT;
    head *h = pskv_pile_extend(&f->record, size, error);
    if (!h)
        return PSKV_ERR_MEMORY;
    memset(h, 0, size);
    *h = (head){.width = info->width, .has_names = info->columns != NULL};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; info->columns && i < info->width && status == PSKV_OK; i++)
        status = pskv_pile_add(&f->record, info->columns[i], strlen(info->columns[i]) + 1, error);
    if (status == PSKV_OK)
        status = unpack(f, error);
    for (size_t i = 0; i < f->width && status == PSKV_OK; i++) {
        f->column_numbers[i] = column_number(info, i);
        f->numeric[i] = !info->numeric || info->numeric[i];
    }
    return status;
}

/* Makes the record that holds for all if this worker leads. */
static pskv_status propose(const pskv_team *team, const pskv_train_flags *flags,
                           const pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    bool resumes = false;
    pskv_status status = flags->resume && !pskv_team_is_catching_up(team)
                             ? pskv_bookmark_peek(flags->checkpoint, &resumes, &f->record, error)
                             : PSKV_OK;
    bool saved = f->record.size > 0;
    if (status == PSKV_OK)
        status = saved ? unpack(f, error) : describe(info, f, error);
    if (status == PSKV_OK && resumes)
        ((head *)f->record.data)->source = saved ? PSKV_FEATURES_SAVED : PSKV_FEATURES_UNSAVED;
    return status;
}

/* By name where both have a header, and otherwise by position in the file. */
static bool has_same_columns(const pskv_features *f, const pskv_reader_info *info)
{
    if (info->width != f->width)
        return false;
    for (size_t i = 0; i < f->width; i++)
        if (f->names && info->columns ? strcasecmp(f->names[i], info->columns[i]) != 0
                                      : f->column_numbers[i] != column_number(info, i))
            return false;
    return true;
}

static pskv_status other_columns(const pskv_features *f, const char *path,
                                 const pskv_reader_info *info, pskv_error *error)
{
    if (info->width != f->width)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "%s has other columns than %s: %zu features, not %zu", path,
                         pskv_features_owner(f), (size_t)info->width, f->width);
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "%s has other columns than %s: give both a header with the same names", path,
                     pskv_features_owner(f));
}

/* The other flags still say which columns are left out and which is the label. */
static pskv_status reorder(const pskv_features *f, const char *path, pskv_reader_options options,
                           pskv_reader **reader, pskv_reader_info *info, pskv_error *error)
{
    options.columns = f->names;
    pskv_status status = pskv_reader_open_examples(path, &options, reader, info, error);
    if (status == PSKV_ERR_DATA)
        pskv_error_prefix(error, "the columns must be those of %s", pskv_features_owner(f));
    return status;
}

pskv_status pskv_features_open(pskv_team *team, const pskv_train_flags *flags, const char *path,
                               pskv_reader_options options, pskv_reader **reader,
                               pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    pskv_status status = pskv_reader_open_examples(path, &options, reader, info, error);
    if (status == PSKV_OK)
        status = pskv_reader_require_label(path, info, error);
    if (status == PSKV_OK)
        status = propose(team, flags, info, f, error);
    if (status == PSKV_OK)
        status = pskv_team_broadcast_pile(team, &f->record, error);
    if (status == PSKV_OK)
        status = unpack(f, error);
    if (status != PSKV_OK || has_same_columns(f, info))
        return status;
    if (f->names && info->columns && info->width == f->width)
        status = reorder(f, path, options, reader, info, error);
    return status != PSKV_OK || has_same_columns(f, info) ? status
                                                          : other_columns(f, path, info, error);
}

void pskv_features_free(pskv_features *features)
{
    free(features->names);
    pskv_pile_free(&features->record);
}

pskv_status pskv_features_check_test(const pskv_features *features,
                                     const pskv_reader_info *training, const char *path,
                                     const pskv_reader_info *test, pskv_error *error)
{
    for (size_t i = 0; !test->header && i < features->width; i++)
        if (column_number(training, i) != features->column_numbers[i])
            return pskv_fail(error, PSKV_ERR_MISMATCH,
                             "%s needs a header, because the training data has its columns in "
                             "another order than %s",
                             path, pskv_features_owner(features));
    return PSKV_OK;
}

const char *pskv_features_owner(const pskv_features *features)
{
    return features->source == PSKV_FEATURES_SAVED ? "the checkpoint's model" : "worker 0's data";
}

/* First the common means, then each worker's squared distances from those. */
pskv_status pskv_features_measure(pskv_features *features, pskv_team *team, const pskv_moments *own,
                                  pskv_error *error)
{
    size_t width = features->width;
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
    for (size_t i = 0; i < width; i++) {
        features->mean[i] = (float)means[i];
        features->scale[i] = pskv_moments_scale(&(pskv_moments){counts[i], means[i], squares[i]});
    }
    free(counts);
    return status;
}
