/* Loops over tensor elements, built once for each instruction set and chosen at run time. Every
 * set gives the same bits: arithmetic whose result is NaN writes the positive quiet NaN without a
 * payload. No pointer needs any alignment. An output may be the same memory as an input of its own
 * dtype, but may not overlap one in part. All pointers are borrowed for the call. */
#pragma once

#include "common/tensor/step.h"
#include "pskv.h"

typedef struct pskv_kernels pskv_kernels;

/* `name` is "auto" for the best that this processor runs, or "portable", "avx2", "avx512" or
 * "neon". NULL if it cannot run that set. The result is static. */
const pskv_kernels *pskv_kernels_select(const char *name);
const char *pskv_kernels_name(const pskv_kernels *kernels);

/* The largest magnitude among floating-point elements; infinity if any is infinite or NaN.
 * 0 for an integer dtype. */
double pskv_kernels_max_abs(const pskv_kernels *kernels, pskv_dtype dtype, const void *data,
                            uint64_t count);
/* memcpy for chunk-sized blocks, at a speed that does not depend on their page offsets. */
void pskv_kernels_copy(const pskv_kernels *kernels, void *to, const void *from, size_t size);
/* A copy for bytes that will not be read soon. Where it pays, it goes past the cache, and their old
 * contents are not fetched. Call pskv_kernels_settle before another thread may look at them. */
void pskv_kernels_stream(const pskv_kernels *kernels, void *to, const void *from, size_t size);
void pskv_kernels_settle(void);
/* Tells bytes apart from others of the same size at the speed of a copy, but is not well mixed.
 * Readers' positions store it, so it must not change. */
uint64_t pskv_kernels_digest(const pskv_kernels *kernels, const void *bytes, size_t size);

/* ---- Between float32 and `dtype`, which is float16 or bfloat16 ---- */

void pskv_kernels_widen(const pskv_kernels *kernels, pskv_dtype dtype, void *out, const void *x,
                        size_t count);
/* Rounds to nearest, ties to even. */
void pskv_kernels_narrow(const pskv_kernels *kernels, pskv_dtype dtype, void *out, const void *x,
                         size_t count);

/* ---- Arithmetic in a wide dtype, to which scalars are rounded first ---- */

/* out = a x. For integers, a is 1. */
void pskv_kernels_scale(const pskv_kernels *kernels, pskv_dtype wide, void *out, double a,
                        const void *x, size_t count);
/* out = a x + b y. For integers, a and b are 1, and the sum wraps. */
void pskv_kernels_combine(const pskv_kernels *kernels, pskv_dtype wide, void *out, double a,
                          const void *x, double b, const void *y, size_t count);
/* out = x / divisor. Floating point only, like those that follow. */
void pskv_kernels_divide(const pskv_kernels *kernels, pskv_dtype wide, void *out, const void *x,
                         double divisor, size_t count);
/* Brings x within +-limit. NaN stays NaN. */
void pskv_kernels_clamp(const pskv_kernels *kernels, pskv_dtype wide, void *out, const void *x,
                        double limit, size_t count);
/* Where x is finite but past +-limit, replaces it by that element of `instead`, or by 0 if that is
 * NULL. Returns whether it did. */
bool pskv_kernels_replace_large(const pskv_kernels *kernels, pskv_dtype wide, void *x, double limit,
                                const void *instead, size_t count);
/* x = a x, but 0 where that would make a finite x infinite. Returns whether there was such an x. */
bool pskv_kernels_rescale(const pskv_kernels *kernels, pskv_dtype wide, void *x, double a,
                          size_t count);
/* One update of Add or an optimizer, weight decay included. An element whose finite weight and
 * gradient would give a weight or a state that is not finite keeps its weight, and its state starts
 * again from 0. Returns whether there was such an element. */
bool pskv_kernels_step(const pskv_kernels *kernels, pskv_dtype wide, const pskv_step *step,
                       const pskv_step_arrays *arrays, size_t count);

/* ---- The scattered rows of a table, each of `dim` elements of float32 or float64 ---- */

/* Callers list so many rows at a time, which stay in the cache until they have been used. */
#define PSKV_ROWS_AT_ONCE 256

typedef struct pskv_row_term {
    void *to;
    const void *row;
    double weight;
    bool adds; /* to what is there; otherwise it starts the sum */
} pskv_row_term;

/* pskv_kernels_step for each of `count` rows, whose unused slots are NULL. It takes RowwiseAdagrad
 * too, which adds its weight decay to the gradients in place. */
bool pskv_kernels_step_rows(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_step *step,
                            const pskv_step_arrays *rows, size_t count, size_t dim);
/* Adds each term's weighted row, in order. Returns the largest magnitude that any sum had on the
 * way, as pskv_kernels_max_abs would. */
double pskv_kernels_add_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                             const pskv_row_term *terms, size_t count, size_t dim);
/* Copies each term's row as it is. */
void pskv_kernels_copy_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                            const pskv_row_term *terms, size_t count, size_t dim);
/* Writes an element of `out` for each term: the dot product of its `to` and its `row`, or 0 unless
 * it `adds`. */
void pskv_kernels_dot_rows(const pskv_kernels *kernels, pskv_dtype dtype, void *out,
                           const pskv_row_term *terms, size_t count, size_t dim);
/* For terms with one `to`: keeps there the largest of each element, and in `winners` the number of
 * the earliest term that had it, counting from `first`. */
void pskv_kernels_max_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                           const pskv_row_term *terms, size_t count, size_t dim, uint32_t *winners,
                           uint32_t first);
/* Copies the elements of a row whose winner is `number`, and gives the others 0. */
void pskv_kernels_mask(const pskv_kernels *kernels, pskv_dtype dtype, void *out, const void *x,
                       const uint32_t *winners, uint32_t number, size_t dim);
