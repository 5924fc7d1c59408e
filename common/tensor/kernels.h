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
/* Fills rows with normal deviates about 0, which depend on the salt and the row's id alone. 16-bit
 * ones are the float32 ones, rounded to nearest. */
void pskv_kernels_draw_normal(const pskv_kernels *kernels, pskv_dtype dtype, void *const *rows,
                              uint64_t salt, const uint64_t *ids, size_t count, size_t dim,
                              double std);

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
#define PSKV_ROWS_AT_ONCE 512

typedef struct pskv_row_term {
    void *to;
    const void *row;
    double weight;
    bool adds; /* to what is there; otherwise it starts the sum */
} pskv_row_term;

/* pskv_kernels_step for each of up to so many rows, in place, whose unused slots are NULL. It takes
 * RowwiseAdagrad too, which adds its weight decay to the gradients in place. */
bool pskv_kernels_step_rows(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_step *step,
                            const pskv_step_arrays *rows, size_t count, size_t dim);
/* Adds each term's weighted row, in order. Returns the largest magnitude that any sum had on the
 * way, as pskv_kernels_max_abs would. */
double pskv_kernels_add_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                             const pskv_row_term *terms, size_t count, size_t dim);
/* Copies each term's row as it is, in any dtype. */
void pskv_kernels_copy_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                            const pskv_row_term *terms, size_t count, size_t dim);

/* ---- Scattered rows between float32 and `dtype`, which is float16 or bfloat16 ---- */

/* Writes each term's row as float32. */
void pskv_kernels_widen_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                             const pskv_row_term *terms, size_t count, size_t dim);
/* Writes an array of float32 rows as the rows of records, `stride` bytes apart, rounded to nearest.
 * A float16 row is followed by its scale, which is 1 unless it `scales`. */
void pskv_kernels_pack_rows(const pskv_kernels *kernels, pskv_dtype dtype, void *to, size_t stride,
                            const void *rows, size_t count, size_t dim, bool scales);
/* As pskv_kernels_add_rows for float32, of rows that are packed so. Which NaN it gives may vary. */
void pskv_kernels_add_packed_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                                  const pskv_row_term *terms, size_t count, size_t dim);
/* Narrows an array of up to PSKV_ROWS_AT_ONCE float32 rows by stochastic rounding: an element goes
 * up or down with the chances that keep its mean, as the salt, its row's id and its place decide.
 * One that is finite but too large for the dtype is not written. Returns whether there was such an
 * element. */
bool pskv_kernels_round_rows(const pskv_kernels *kernels, pskv_dtype dtype, void *const *to,
                             const void *rows, uint64_t salt, const uint64_t *ids, size_t count,
                             size_t dim);

/* ---- A feature's bags, whose ids are given as places among distinct rows ---- */

#define PSKV_NO_PLACE UINT32_MAX

typedef struct pskv_bag_list {
    uint32_t count, *places; /* of each id; PSKV_NO_PLACE for padding that is skipped */
    uint32_t frozen_place;   /* which is read but gets no gradient; or PSKV_NO_PLACE */
    bool has_padding;        /* of either kind */
    pskv_pooling pooling;
    uint32_t num_bags, *starts; /* of each bag, and then the end; NULL if they are equally long */
    void *weights;              /* of each id; or NULL */
    uint32_t *winners; /* of each element of a maximum: the number of the id that gave it */
} pskv_bag_list;

/* The gradient of each bag's result. */
typedef struct pskv_bag_source {
    const uint8_t *values; /* NULL if there is none */
    size_t stride_bytes;
    double scale;
} pskv_bag_source;

/* Where the places' gradients are summed. */
typedef struct pskv_bag_sums {
    uint8_t **rows;
    uint8_t *begun; /* whether each has a term yet */
    void *scratch;  /* a row */
} pskv_bag_sums;

/* Writes each bag's result, `stride` elements after the last, from each place's row. A mean is its
 * sum divided, and so has the bits of PyTorch's. */
void pskv_kernels_pool(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_bag_list *bags,
                       const void *const *rows, void *out, size_t stride, size_t dim);
/* Adds each id's gradient to its place's, in order. Returns what pskv_kernels_add_rows does. */
double pskv_kernels_scatter(const pskv_kernels *kernels, pskv_dtype dtype,
                            const pskv_bag_list *bags, const pskv_bag_sums *sums,
                            const pskv_bag_source *source, size_t dim);
/* Writes the gradient of each id's weight: its row times the gradient of its bag, unscaled. */
void pskv_kernels_dot_bags(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_bag_list *bags,
                           const void *const *rows, const pskv_bag_source *source, void *out,
                           size_t dim);
