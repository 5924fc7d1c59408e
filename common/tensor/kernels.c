#include "common/tensor/kernels.h"

#include <math.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/tensor/dtype.h"
#include "common/tensor/half.h"
#include "common/tensor/loops.h"

#define AHEAD_FROM_BYTES ((size_t)16 << 10)

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>

static bool runs_avx2(void)
{
#if __GNUC__ >= 11
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
#else
    /* Other compilers' built-in may not know F16C. Asking is slow in a virtual machine. */
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
#endif
}

static bool runs_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && runs_avx2();
}
#endif

const pskv_kernels *pskv_kernels_select(const char *name)
{
    const pskv_kernels *best_first[] = {
#if defined(__x86_64__)
        runs_avx512() ? &pskv_set_avx512 : NULL,
        runs_avx2() ? &pskv_set_avx2 : NULL,
#elif defined(__aarch64__)
        &pskv_set_neon,
#endif
        &pskv_set_portable,
    };
    for (size_t i = 0; i < PSKV_COUNT(best_first); i++) {
        const pskv_kernels *set = best_first[i];
        if (set && (strcmp(name, "auto") == 0 || strcmp(name, set->name) == 0))
            return set;
    }
    return NULL;
}

const char *pskv_kernels_name(const pskv_kernels *kernels)
{
    return kernels->name;
}

/* Without their signs, floats are ordered as their bits are, with NaN above infinity. */
double pskv_kernels_max_abs(const pskv_kernels *kernels, pskv_dtype dtype, const void *data,
                            uint64_t count)
{
    double largest = 0;
    if (dtype == PSKV_FLOAT32) {
        largest = pskv_float_from_bits((uint32_t)kernels->max32(data, count));
    } else if (dtype == PSKV_FLOAT64) {
        uint64_t bits = kernels->max64(data, count);
        memcpy(&largest, &bits, sizeof largest);
    } else if (dtype == PSKV_FLOAT16) {
        largest = pskv_float16_widen((uint16_t)kernels->max16(data, count));
    } else if (dtype == PSKV_BFLOAT16) {
        largest = pskv_bfloat16_widen((uint16_t)kernels->max16(data, count));
    }
    return isnan(largest) ? INFINITY : largest;
}

/* One core of a Skylake, Cascade Lake or Cooper Lake Xeon copies to or from memory half as fast
 * again by fetching ahead as by storing past the cache, or by `rep movsb`. */
static bool is_early_xeon(void)
{
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bw") && !__builtin_cpu_supports("avx512vbmi");
#else
    return false;
#endif
}

void pskv_kernels_copy(const pskv_kernels *kernels, void *to, const void *from, size_t size)
{
    if (size >= AHEAD_FROM_BYTES && to != from && is_early_xeon())
        kernels->copy_ahead(to, from, size);
    else if (size && to != from)
        kernels->copy(to, from, size);
}

uint64_t pskv_kernels_digest(const pskv_kernels *kernels, const void *bytes, size_t size)
{
    return kernels->digest(bytes, size);
}

void pskv_kernels_draw_normal(const pskv_kernels *kernels, pskv_dtype dtype, void *const *rows,
                              uint64_t salt, const uint64_t *ids, size_t count, size_t dim,
                              double std)
{
    kernels->draw_normal(dtype, rows, salt, ids, count, dim, std);
}

void pskv_kernels_stream(const pskv_kernels *kernels, void *to, const void *from, size_t size)
{
    (is_early_xeon() ? kernels->copy_ahead : kernels->stream)(to, from, size);
}

void pskv_kernels_settle(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

static const pskv_half_loops *half_loops(const pskv_kernels *kernels, pskv_dtype dtype)
{
    PSKV_ASSERT(pskv_dtype_wide(dtype) != dtype);
    return dtype == PSKV_FLOAT16 ? kernels->float16 : kernels->bfloat16;
}

void pskv_kernels_widen(const pskv_kernels *kernels, pskv_dtype dtype, void *out, const void *x,
                        size_t count)
{
    half_loops(kernels, dtype)->widen(out, x, count);
}

void pskv_kernels_narrow(const pskv_kernels *kernels, pskv_dtype dtype, void *out, const void *x,
                         size_t count)
{
    half_loops(kernels, dtype)->narrow(out, x, count);
}

void pskv_kernels_widen_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                             const pskv_row_term *terms, size_t count, size_t dim)
{
    half_loops(kernels, dtype)->widen_rows(terms, count, dim);
}

void pskv_kernels_pack_rows(const pskv_kernels *kernels, pskv_dtype dtype, void *to, size_t stride,
                            const void *rows, size_t count, size_t dim, bool scales)
{
    half_loops(kernels, dtype)->pack_rows(to, stride, rows, count, dim, scales);
}

void pskv_kernels_add_packed_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                                  const pskv_row_term *terms, size_t count, size_t dim)
{
    half_loops(kernels, dtype)->add_packed_rows(terms, count, dim);
}

bool pskv_kernels_round_rows(const pskv_kernels *kernels, pskv_dtype dtype, void *const *to,
                             const void *rows, uint64_t salt, const uint64_t *ids, size_t count,
                             size_t dim)
{
    return half_loops(kernels, dtype)->round_rows(to, rows, salt, ids, count, dim);
}

static const pskv_real_loops *real_loops(const pskv_kernels *kernels, pskv_dtype wide)
{
    PSKV_ASSERT(wide == PSKV_FLOAT32 || wide == PSKV_FLOAT64);
    return wide == PSKV_FLOAT32 ? kernels->float32 : kernels->float64;
}

void pskv_kernels_scale(const pskv_kernels *kernels, pskv_dtype wide, void *out, double a,
                        const void *x, size_t count)
{
    if (pskv_dtype_is_float(wide)) {
        real_loops(kernels, wide)->scale(out, a, x, count);
        return;
    }
    PSKV_ASSERT(a == 1);
    pskv_kernels_copy(kernels, out, x, count * pskv_dtype_size(wide));
}

void pskv_kernels_combine(const pskv_kernels *kernels, pskv_dtype wide, void *out, double a,
                          const void *x, double b, const void *y, size_t count)
{
    if (pskv_dtype_is_float(wide)) {
        real_loops(kernels, wide)->combine(out, a, x, b, y, count);
        return;
    }
    PSKV_ASSERT(a == 1 && b == 1);
    (wide == PSKV_INT32 ? kernels->add32 : kernels->add64)(out, x, y, count);
}

void pskv_kernels_divide(const pskv_kernels *kernels, pskv_dtype wide, void *out, const void *x,
                         double divisor, size_t count)
{
    real_loops(kernels, wide)->divide(out, x, divisor, count);
}

void pskv_kernels_clamp(const pskv_kernels *kernels, pskv_dtype wide, void *out, const void *x,
                        double limit, size_t count)
{
    real_loops(kernels, wide)->clamp(out, x, limit, count);
}

bool pskv_kernels_replace_large(const pskv_kernels *kernels, pskv_dtype wide, void *x, double limit,
                                const void *instead, size_t count)
{
    return real_loops(kernels, wide)->replace_large(x, limit, instead, count);
}

bool pskv_kernels_rescale(const pskv_kernels *kernels, pskv_dtype wide, void *x, double a,
                          size_t count)
{
    /* A little less, as both `a` and the product are rounded. */
    double limit = pskv_dtype_largest(wide) / fabs(a) * (1 - 0x1p-20);
    bool overflowed = fabs(a) > 1 && pskv_kernels_max_abs(kernels, wide, x, count) > limit &&
                      pskv_kernels_replace_large(kernels, wide, x, limit, NULL, count);
    pskv_kernels_scale(kernels, wide, x, a, x, count);
    return overflowed;
}

bool pskv_kernels_step(const pskv_kernels *kernels, pskv_dtype wide, const pskv_step *step,
                       const pskv_step_arrays *arrays, size_t count)
{
    return real_loops(kernels, wide)->step(step, arrays, 1, count);
}

bool pskv_kernels_step_rows(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_step *step,
                            const pskv_step_arrays *rows, size_t count, size_t dim)
{
    return real_loops(kernels, dtype)->step(step, rows, count, dim);
}

double pskv_kernels_add_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                             const pskv_row_term *terms, size_t count, size_t dim)
{
    return real_loops(kernels, dtype)->add_rows(terms, count, dim);
}

void pskv_kernels_copy_rows(const pskv_kernels *kernels, pskv_dtype dtype,
                            const pskv_row_term *terms, size_t count, size_t dim)
{
    size_t bytes = dim * pskv_dtype_size(dtype);
    if (bytes % sizeof(float) == 0)
        kernels->float32->copy_rows(terms, count, bytes / sizeof(float));
    else
        for (const pskv_row_term *term = terms; term < terms + count; term++)
            memcpy(term->to, term->row, bytes);
}

void pskv_kernels_pool(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_bag_list *bags,
                       const void *const *rows, void *out, size_t stride, size_t dim)
{
    real_loops(kernels, dtype)->pool(bags, rows, out, stride, dim);
}

double pskv_kernels_scatter(const pskv_kernels *kernels, pskv_dtype dtype,
                            const pskv_bag_list *bags, const pskv_bag_sums *sums,
                            const pskv_bag_source *source, size_t dim)
{
    return real_loops(kernels, dtype)->scatter(bags, sums, source, dim);
}

void pskv_kernels_dot_bags(const pskv_kernels *kernels, pskv_dtype dtype, const pskv_bag_list *bags,
                           const void *const *rows, const pskv_bag_source *source, void *out,
                           size_t dim)
{
    real_loops(kernels, dtype)->dot_bags(bags, rows, source, out, dim);
}
