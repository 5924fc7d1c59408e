/* Loops over tensor elements, built once for each instruction set and chosen at run time. Every
 * set gives the same bits. No pointer needs any alignment. */
#pragma once

#include "pskv.h"

typedef struct pskv_kernels pskv_kernels;

/* `name` is "auto" for the best that this processor runs, or "portable", "avx2", "avx512" or
 * "neon". NULL if it cannot run that set. The result is static. */
const pskv_kernels *pskv_kernels_select(const char *name);
const char *pskv_kernels_name(const pskv_kernels *kernels);

/* The largest magnitude among floating-point elements; infinity if any is infinite or NaN. */
double pskv_kernels_max_abs(const pskv_kernels *kernels, pskv_dtype dtype, const void *data,
                            uint64_t count);
/* memcpy for chunk-sized blocks, at a speed that does not depend on their page offsets. */
void pskv_kernels_copy(const pskv_kernels *kernels, void *to, const void *from, size_t size);
