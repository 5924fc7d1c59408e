/* The value of a row that is new. It depends on the table's name and seed and on the row's id, and
 * is the same bits on every host. A 16-bit row is the float32 one, rounded to nearest. */
#pragma once

#include "common/model/key.h"
#include "common/tensor/kernels.h"

/* What stands for the name and the seed. */
uint64_t pskv_fill_salt(const pskv_key_spec *spec);
/* The rows need not be aligned. */
void pskv_fill_rows(const pskv_key_spec *spec, const pskv_kernels *kernels, uint64_t salt,
                    const uint64_t *ids, void *const *rows, size_t count);
