/* A checkpoint's values as one safetensors file: a dense key under its name, and a table as
 * NAME.ids, in rising order, and NAME.rows. The bytes do not depend on the job's servers or
 * chunks. */
#pragma once

#include <stdio.h>

#include "common/checkpoint/checkpoint.h"

/* Writes the named keys or, if `num_names` is 0, all. `path` names `to` in messages. */
pskv_status pskv_export_write(const pskv_checkpoint *checkpoint, char *const *names,
                              size_t num_names, FILE *to, const char *path, pskv_error *error);
