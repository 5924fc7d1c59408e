/* A model's features: which column each input is, whether it is a number, and how it is
 * standardised; and what the model predicts. Weights and hashed ids go by an input's place, so all
 * workers, and a run that resumes, must have the same features. They come from the checkpoint, or
 * else from the chief's data. */
#pragma once

#include "worker/cli/common/worker_group.h"
#include "worker/cli/train/flags.h"
#include "worker/cli/train/moments.h"

typedef enum pskv_features_source {
    PSKV_FEATURES_NEW,
    PSKV_FEATURES_SAVED,
    /* The run resumes from a checkpoint that has no features. The trainer that saved it took the
     * kinds of columns from their first rows, and the dense models' scales from the chief's
     * data. */
    PSKV_FEATURES_UNSAVED
} pskv_features_source;

/* Start from zeroes. The arrays have one element for each input; the first four lie in `packed`. */
typedef struct pskv_features {
    pskv_features_source source;
    size_t width;
    float *mean, *scale; /* a number becomes (value - mean) * scale */
    uint32_t *column_numbers;
    uint8_t *numeric;
    const char **names; /* NULL-terminated; NULL without a header */
    const char *label;  /* the label column's name; NULL without a header */
    uint32_t label_number;
    const char **classes;    /* NULL-terminated; the dense models', once saved or added */
    pskv_byte_vector packed; /* what a checkpoint keeps */
    struct pskv_csv_rounding *rounding; /* for new features of CSV; the reader fills it */
} pskv_features;

/* A barrier. Agrees on the features of the training data at `path`, and opens it so that its
 * columns come in their order. The kinds of columns and the scales are final only if they were
 * saved. Free `*reader` and the features whether or not this succeeds. */
pskv_status pskv_features_open(pskv_worker_group *group, const pskv_train_flags *flags,
                               const char *path, pskv_reader_options options, pskv_reader **reader,
                               pskv_reader_info *info, pskv_features *features, pskv_error *error);
void pskv_features_free(pskv_features *features);

/* Appends to `packed`, which may move the arrays. */
pskv_status pskv_features_add_classes(pskv_features *features, const char *const *names,
                                      size_t count, pskv_error *error);

/* Test data without a header is read by the positions of this worker's `training` columns. Fails
 * for such data unless those are the positions that all workers agreed on. */
pskv_status pskv_features_check_test(const pskv_features *features,
                                     const pskv_reader_info *training, const char *path,
                                     const pskv_reader_info *test, pskv_error *error);

/* A barrier, after the first pass of pskv_features_open's reader. Fails if float32 has wiped out
 * the differences in some column, unless the run resumes from a checkpoint. */
pskv_status pskv_features_check_rounding(pskv_features *features, pskv_worker_group *group,
                                         const char *path, pskv_reader *reader, pskv_error *error);

/* For a message: "worker 0's data", or the checkpoint's. */
const char *pskv_features_owner(const pskv_features *features);

/* A barrier. Sets the means and scales from the moments of all workers' values together. */
pskv_status pskv_features_measure(pskv_features *features, pskv_worker_group *group,
                                  const pskv_moments *own, pskv_error *error);
