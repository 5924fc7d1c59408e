/* A trained dense model as a safetensors file: its parameters under their keys, `input.mean` and
 * `input.scale`, and in the metadata `classes`, a JSON list of the outputs' names. */
#pragma once

#include "worker/cli/train/dense/examples.h"

pskv_status pskv_model_file_write(const char *path, const pskv_network *network,
                                  const pskv_schema *schema, pskv_error *error);
