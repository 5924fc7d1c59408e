/* The table of loops behind kernels.h. The sources in loops/ are compiled once for each
 * instruction set, with PSKV_SET defined as its name, and rely on the compiler to vectorise. */
#pragma once

#include "common/tensor/kernels.h"

typedef struct pskv_real_loops {
    void (*scale)(void *out, double a, const void *x, size_t count);
    void (*combine)(void *out, double a, const void *x, double b, const void *y, size_t count);
    void (*divide)(void *out, const void *x, double divisor, size_t count);
    void (*clamp)(void *out, const void *x, double limit, size_t count);
    bool (*replace_large)(void *x, double limit, const void *instead, size_t count);
    bool (*step)(const pskv_step *step, const pskv_step_arrays *rows, size_t count, size_t dim);
    double (*add_rows)(const pskv_row_term *terms, size_t count, size_t dim);
    void (*copy_rows)(const pskv_row_term *terms, size_t count, size_t dim);
    void (*pool)(const pskv_bag_list *bags, const void *const *rows, void *out, size_t stride,
                 size_t dim);
    double (*scatter)(const pskv_bag_list *bags, const pskv_bag_sums *sums,
                      const pskv_bag_source *source, size_t dim);
    void (*dot_bags)(const pskv_bag_list *bags, const void *const *rows,
                     const pskv_bag_source *source, void *out, size_t dim);
} pskv_real_loops;

/* See compression.h. */
typedef struct pskv_two_bit_loops {
    void (*encode)(uint8_t *codes, const void *values, float *residual, float threshold,
                   size_t count);
    void (*decode)(void *out, const uint8_t *codes, float threshold, size_t count);
} pskv_two_bit_loops;

typedef struct pskv_half_loops {
    void (*widen)(void *out, const void *x, size_t count);
    void (*narrow)(void *out, const void *x, size_t count);
    void (*widen_rows)(const pskv_row_term *terms, size_t count, size_t dim);
    void (*pack_rows)(void *to, size_t stride, const void *rows, size_t count, size_t dim,
                      bool scales);
    void (*add_packed_rows)(const pskv_row_term *terms, size_t count, size_t dim);
    bool (*round_rows)(void *const *to, const void *rows, uint64_t salt, const uint64_t *ids,
                       size_t count, size_t dim);
} pskv_half_loops;

typedef void pskv_add_loop(void *out, const void *x, const void *y, size_t count);
/* The largest element, taken as an integer without its sign bit. */
typedef uint64_t pskv_max_loop(const void *x, size_t count);
typedef void pskv_draw_loop(pskv_dtype dtype, void *const *rows, uint64_t salt, const uint64_t *ids,
                            size_t count, size_t dim, double std);

struct pskv_kernels {
    const char *name;
    const pskv_real_loops *float32, *float64;
    const pskv_two_bit_loops *two_bit;
    const pskv_half_loops *float16, *bfloat16;
    pskv_add_loop *add32, *add64;
    pskv_max_loop *max16, *max32, *max64;
    pskv_draw_loop *draw_normal;
    void (*copy)(void *to, const void *from, size_t size);
    void (*stream)(void *to, const void *from, size_t size);
    void (*copy_ahead)(void *to, const void *from, size_t size);
    uint64_t (*digest)(const void *bytes, size_t size);
};

extern const pskv_kernels pskv_set_portable, pskv_set_avx2, pskv_set_avx512, pskv_set_neon;

#ifdef PSKV_SET

#define PSKV_PASTE(a, b) a##b
#define PSKV_JOIN(a, b) PSKV_PASTE(a, b)
#define PSKV_IN_SET(prefix) PSKV_JOIN(prefix, PSKV_SET)

extern const pskv_real_loops PSKV_IN_SET(pskv_float32_), PSKV_IN_SET(pskv_float64_);
extern const pskv_half_loops PSKV_IN_SET(pskv_float16_), PSKV_IN_SET(pskv_bfloat16_);
extern const pskv_two_bit_loops PSKV_IN_SET(pskv_two_bit_);
pskv_draw_loop PSKV_IN_SET(pskv_draw_normal_);

#define SPECIALISED static inline __attribute__((always_inline))

/* Calls `loop` with `dim` as its last argument. The usual short rows get a copy of it in which that
 * is a constant, since there the loops over a row cost more than their bodies. */
#define BY_DIM(loop, ...)                                                                          \
    (dim == 16   ? loop(__VA_ARGS__, 16)                                                           \
     : dim == 32 ? loop(__VA_ARGS__, 32)                                                           \
     : dim == 64 ? loop(__VA_ARGS__, 64)                                                           \
                 : loop(__VA_ARGS__, dim))

/* For an element type that may lie at any address, in bytes of any declared type. */
#define PSKV_ANYWHERE __attribute__((aligned(1), may_alias))

/* Goes before a loop whose arrays are the same or apart, which the compiler cannot know and
 * `restrict` cannot say. */
#ifdef __clang__
#define PSKV_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define PSKV_INDEPENDENT _Pragma("GCC ivdep")
#endif

#endif
