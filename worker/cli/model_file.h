/* A trained dense model as a safetensors file: its parameters under their keys, `input.mean` and
 * `input.scale`, and in the metadata `classes`, a JSON list of the outputs' names. */
#pragma once

#include "worker/cli/examples.h"

/* Whether `path` could be written, so that a mistake shows before the training and not after. */
pskv_status pskv_model_file_check(const char *path, pskv_error *error);
pskv_status pskv_model_file_write(const char *path, const pskv_network *network,
                                  const pskv_schema *schema, pskv_error *error);
