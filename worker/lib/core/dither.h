/* Pushes to a 2bit key with PSKV_THRESHOLD_AUTO. Each value is rounded at random, so that it is
 * right on average, and nothing is kept for later. A residual would delay updates, and under
 * momentum those swing ever wider when the threshold grows with them. */
#pragma once

#include "common/tensor/kernels.h"

/* For all the float32 values of a push, so that its bits do not depend on how the key is cut. */
float pskv_dither_threshold(const void *values, size_t count);
/* Writes one chunk's threshold and codes. The same values always give the same codes. */
void pskv_dither_encode(const pskv_kernels *kernels, float threshold, uint8_t *codes,
                        const void *values, size_t count);
