/* Turning the records of a 16-bit table from the form in which they are summed into that in which
 * they travel, and back. key.h has both layouts. */
#pragma once

#include "common/model/key.h"
#include "common/tensor/kernels.h"

/* Rounds to nearest. Unless they `are_gradients`, the elements are the row itself, unscaled. */
void pskv_records_narrow(const pskv_key_spec *spec, const pskv_kernels *kernels, uint8_t *to,
                         const uint8_t *wide, size_t count, bool are_gradients);
void pskv_records_widen(const pskv_key_spec *spec, const pskv_kernels *kernels, uint8_t *to,
                        const uint8_t *records, size_t count);
