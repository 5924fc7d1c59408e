#include "worker/cli/train/features.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/cli/train/resume_state.h"
#include "worker/data/formats/csv/layout.h"
#include "worker/data/formats/csv/rounding.h"
#include "worker/data/reader.h"

/* The start of pskv_features.packed. The means, scales, column numbers and kinds follow, and then
 * terminated names: of the inputs and the label if the data has a header, and of the classes. */
typedef struct packed_header {
    uint64_t width;
    uint32_t source, has_names, label_number, num_classes;
} packed_header;

#define BYTES_PER_INPUT (2 * sizeof(float) + sizeof(uint32_t) + 1)

static pskv_status damaged(pskv_error *error)
{
    return pskv_fail(error, PSKV_ERR_DATA,
                     "the checkpoint's list of columns is damaged: resume from an older one");
}

/* Sets `*names` to a NULL-terminated list of the next `count` names, and moves `*at` past them. */
static bool take_names(const char **at, const char *end, size_t count, const char ***names)
{
    free(*names);
    *names = NULL;
    if (count > (size_t)(end - *at))
        return false;
    *names = count ? pskv_memory_new(count + 1, sizeof **names) : NULL;
    for (size_t i = 0; i < count; i++, ++*at) {
        (*names)[i] = *at;
        if (!(*at = memchr(*at, '\0', (size_t)(end - *at))))
            return false;
    }
    return true;
}

/* Points the arrays into `packed`. */
static pskv_status unpack(pskv_features *f, pskv_error *error)
{
    const packed_header *h = f->packed.data;
    if (f->packed.size < sizeof *h || h->width > (f->packed.size - sizeof *h) / BYTES_PER_INPUT)
        return damaged(error);
    f->source = h->source;
    f->width = h->width;
    f->mean = (float *)((packed_header *)f->packed.data + 1);
    f->scale = f->mean + f->width;
    f->column_numbers = (uint32_t *)(f->scale + f->width);
    f->numeric = (uint8_t *)(f->column_numbers + f->width);
    f->label_number = h->label_number;
    const char *at = (char *)f->numeric + f->width, *end = (char *)f->packed.data + f->packed.size;
    if (!take_names(&at, end, h->has_names ? f->width + 1 : 0, &f->names) ||
        !take_names(&at, end, h->num_classes, &f->classes))
        return damaged(error);
    f->label = f->names ? f->names[f->width] : NULL;
    if (f->names)
        f->names[f->width] = NULL;
    return PSKV_OK;
}

static pskv_status add_name(pskv_features *f, const char *name, pskv_error *error)
{
    return pskv_byte_vector_add(&f->packed, name, strlen(name) + 1, error);
}

static uint32_t column_number(const pskv_reader_info *info, size_t input)
{
    return info->column_numbers ? info->column_numbers[input] : (uint32_t)input;
}

static pskv_status describe(const pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    size_t size = sizeof(packed_header) + info->width * BYTES_PER_INPUT;
    packed_header *h = pskv_byte_vector_extend(&f->packed, size, error);
    if (!h)
        return PSKV_ERR_MEMORY;
    memset(h, 0, size);
    *h = (packed_header){.width = info->width,
                         .has_names = info->columns != NULL,
                         .label_number = info->label_number};
    pskv_status status = PSKV_OK;
    for (size_t i = 0; info->columns && i < info->width && status == PSKV_OK; i++)
        status = add_name(f, info->columns[i], error);
    if (status == PSKV_OK && info->columns)
        status = add_name(f, info->label_column ? info->label_column : "", error);
    if (status == PSKV_OK)
        status = unpack(f, error);
    for (size_t i = 0; i < f->width && status == PSKV_OK; i++) {
        f->column_numbers[i] = column_number(info, i);
        f->numeric[i] = !info->numeric || info->numeric[i];
    }
    return status;
}

/* Packs the checkpoint's features, or else those of this worker's data. All take the chief's. */
static pskv_status propose(const pskv_worker_group *group, const pskv_train_flags *flags,
                           const pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    bool resumes = false;
    pskv_status status =
        flags->resume && !pskv_worker_group_is_catching_up(group)
            ? pskv_resume_state_peek(flags->checkpoint, &resumes, &f->packed, error)
            : PSKV_OK;
    bool saved = f->packed.size > 0;
    if (status == PSKV_OK)
        status = saved ? unpack(f, error) : describe(info, f, error);
    if (status == PSKV_OK && resumes)
        ((packed_header *)f->packed.data)->source =
            saved ? PSKV_FEATURES_SAVED : PSKV_FEATURES_UNSAVED;
    return status;
}

/* Compares by name where both have a header, and otherwise by position in the file. */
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

static pskv_status check_label(const pskv_features *f, const char *path,
                               const pskv_reader_info *info, pskv_error *error)
{
    bool by_name = f->label && info->label_column;
    if (by_name && strcasecmp(f->label, info->label_column) != 0)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "the label's column is %s in %s, but %s in %s: choose the same "
                         "(--label-column), or rename it",
                         pskv_quote(info->label_column).text, path, pskv_quote(f->label).text,
                         pskv_features_owner(f));
    if (!by_name && info->has_label && info->width == f->width &&
        f->label_number != info->label_number)
        return pskv_fail(error, PSKV_ERR_MISMATCH,
                         "the label's column is %u (from 0) in %s, but %u in %s: choose the same "
                         "(--label-column), or give both a header",
                         info->label_number, path, f->label_number, pskv_features_owner(f));
    return PSKV_OK;
}

/* A barrier. Nothing can check a header against features that have no names. */
static pskv_status check_header(const pskv_features *f, pskv_worker_group *group, const char *path,
                                const pskv_reader_info *info, pskv_error *error)
{
    char owner[256] = "the data of the checkpoint's model";
    if (f->source != PSKV_FEATURES_SAVED)
        snprintf(owner, sizeof owner, "worker 0's %s", path);
    pskv_status status = pskv_worker_group_broadcast(group, owner, sizeof owner, error);
    if (status != PSKV_OK || f->names || !info->columns)
        return status;
    status = pskv_csv_refuse_header(owner, error);
    pskv_error_prefix(error, "%s", path);
    return status;
}

/* Opens the data again with its columns in the order of `f`. The flags still say which columns are
 * left out and which is the label. */
static pskv_status reorder(const pskv_features *f, const char *path, pskv_reader_options options,
                           pskv_reader **reader, pskv_reader_info *info, pskv_error *error)
{
    options.columns = f->names;
    pskv_status status = pskv_reader_open_examples(path, &options, reader, info, error);
    if (status == PSKV_ERR_DATA)
        pskv_error_prefix(error, "the columns must be those of %s", pskv_features_owner(f));
    return status;
}

static void watch_rounding(pskv_features *f, pskv_reader *reader)
{
    reader->rows.rounding = f->rounding = pskv_memory_new(f->width + 1, sizeof *f->rounding);
    for (size_t i = 0; i < f->width; i++)
        f->rounding[i] = PSKV_CSV_ROUNDING_INIT;
}

pskv_status pskv_features_open(pskv_worker_group *group, const pskv_train_flags *flags,
                               const char *path, pskv_reader_options options, pskv_reader **reader,
                               pskv_reader_info *info, pskv_features *f, pskv_error *error)
{
    pskv_status status = pskv_reader_open_examples(path, &options, reader, info, error);
    if (status == PSKV_OK)
        status = pskv_reader_require_label(path, info, error);
    if (status == PSKV_OK)
        status = propose(group, flags, info, f, error);
    if (status == PSKV_OK)
        status = pskv_worker_group_broadcast_vector(group, &f->packed, error);
    if (status == PSKV_OK)
        status = unpack(f, error);
    if (status == PSKV_OK)
        status = check_header(f, group, path, info, error);
    if (status == PSKV_OK)
        status = check_label(f, path, info, error);
    if (status == PSKV_OK && f->names && info->columns && info->width == f->width &&
        !has_same_columns(f, info))
        status = reorder(f, path, options, reader, info, error);
    if (status == PSKV_OK && !has_same_columns(f, info))
        status = other_columns(f, path, info, error);
    if (status != PSKV_OK || info->format != PSKV_FORMAT_CSV)
        return status;
    if (f->source == PSKV_FEATURES_UNSAVED &&
        (pskv_worker_group_prints(group) || flags->num_parts == 1))
        fprintf(stderr,
                "pskv-worker: note: the checkpoint names no columns or classes: %s must have "
                "those that it was trained on, with the columns in the same order\n",
                path);
    if (f->source == PSKV_FEATURES_NEW)
        watch_rounding(f, *reader);
    return PSKV_OK;
}

pskv_status pskv_features_check_rounding(pskv_features *f, pskv_worker_group *group,
                                         const char *path, pskv_reader *reader, pskv_error *error)
{
    if (!f->rounding)
        return PSKV_OK;
    reader->rows.rounding = NULL;
    pskv_status status = pskv_worker_group_max(
        group, (double *)f->rounding, f->width * sizeof *f->rounding / sizeof(double), error);
    for (size_t i = 0; i < f->width && status == PSKV_OK; i++)
        if (pskv_csv_rounding_wipes_out(&f->rounding[i]))
            return pskv_fail(error, PSKV_ERR_DATA,
                             "%s: column %s: float32 can hardly tell its values apart, which go "
                             "from %.15g to %.15g: subtract the lowest from them, in the test data "
                             "too, or leave the column out (--ignore-columns)",
                             path, pskv_reader_phrase_column(&reader->dataset.info, i).text,
                             -f->rounding[i].negated_lowest, f->rounding[i].highest);
    return status;
}

pskv_status pskv_features_add_classes(pskv_features *features, const char *const *names,
                                      size_t count, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    ((packed_header *)features->packed.data)->num_classes += (uint32_t)count;
    for (size_t i = 0; i < count && status == PSKV_OK; i++)
        status = add_name(features, names[i], error);
    return status == PSKV_OK ? unpack(features, error) : status;
}

void pskv_features_free(pskv_features *features)
{
    free(features->names);
    free(features->classes);
    free(features->rounding);
    pskv_byte_vector_free(&features->packed);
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

/* Two sums: first for the common means, then of each worker's squared distances from those. */
pskv_status pskv_features_measure(pskv_features *features, pskv_worker_group *group,
                                  const pskv_moments *own, pskv_error *error)
{
    size_t width = features->width;
    double *counts = pskv_memory_new(3 * width + 1, sizeof *counts);
    double *means = counts + width, *squares = means + width;
    for (size_t i = 0; i < width; i++) {
        counts[i] = own[i].count;
        means[i] = own[i].count * own[i].mean;
    }
    pskv_status status = pskv_worker_group_sum(group, counts, 2 * width, error);
    for (size_t i = 0; i < width; i++) {
        means[i] /= fmax(counts[i], 1);
        squares[i] = own[i].squares + own[i].count * pow(own[i].mean - means[i], 2);
    }
    if (status == PSKV_OK)
        status = pskv_worker_group_sum(group, squares, width, error);
    for (size_t i = 0; i < width; i++) {
        features->mean[i] = (float)means[i];
        features->scale[i] = pskv_moments_scale(&(pskv_moments){counts[i], means[i], squares[i]});
    }
    free(counts);
    return status;
}
