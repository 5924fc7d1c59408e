/* The files that a training run writes at its end. */
#pragma once

#include "worker/cli/train/flags.h"

/* Whether `path` could be written, and is not the run's own data, so that a mistake shows before
 * the training and not after. */
pskv_status pskv_output_check(const char *path, const pskv_train_flags *flags, pskv_error *error);

pskv_status pskv_output_open(const char *path, FILE **file, pskv_error *error);
/* Always closes, and reports any write that failed. */
pskv_status pskv_output_close(const char *path, FILE *file, pskv_error *error);
