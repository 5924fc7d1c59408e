/* The loops that work on bits rather than on real numbers, and the table of one set. */
#include <string.h>

#include "common/tensor/loops.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

typedef uint16_t bits16 PSKV_ANYWHERE;
typedef uint32_t bits32 PSKV_ANYWHERE;
typedef uint64_t bits64 PSKV_ANYWHERE;

/* Unsigned, which wraps as two's complement does, and is defined. */
static void add32(void *out, const void *x, const void *y, size_t count)
{
    bits32 *outs = out;
    const bits32 *xs = x, *ys = y;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = xs[i] + ys[i];
}

static void add64(void *out, const void *x, const void *y, size_t count)
{
    bits64 *outs = out;
    const bits64 *xs = x, *ys = y;
    PSKV_INDEPENDENT
    for (size_t i = 0; i < count; i++)
        outs[i] = xs[i] + ys[i];
}

/* Signed, because older instruction sets compare only signed integers. */
#define DEFINE_MAX(width)                                                                          \
    static uint64_t max##width(const void *x, size_t count)                                        \
    {                                                                                              \
        const bits##width *xs = x;                                                                 \
        int##width##_t largest = 0;                                                                \
        for (size_t i = 0; i < count; i++) {                                                       \
            int##width##_t magnitude = (int##width##_t)(xs[i] & INT##width##_MAX);                 \
            if (magnitude > largest)                                                               \
                largest = magnitude;                                                               \
        }                                                                                          \
        return (uint64_t)largest;                                                                  \
    }
DEFINE_MAX(16)
DEFINE_MAX(32)
DEFINE_MAX(64)

#if defined(__AVX2__)
typedef char piece __attribute__((vector_size(32))) PSKV_ANYWHERE;
#else
typedef char piece __attribute__((vector_size(16))) PSKV_ANYWHERE;
#endif

#define LINE_BYTES ((size_t)64)
#define PAGE_BYTES ((size_t)4096)

static inline void copy_line(char *to, const char *from)
{
    for (size_t i = 0; i < LINE_BYTES / sizeof(piece); i++)
        ((piece *)to)[i] = ((const piece *)from)[i];
}

/* glibc copies blocks of middling size with `rep movsb`, which AMD processors run up to twenty
 * times slower when the destination's page offset is a few bytes above the source's. */
static void copy(void *to, const void *from, size_t size)
{
    char *out = to;
    const char *in = from;
    size_t distance = ((uintptr_t)to - (uintptr_t)from) % PAGE_BYTES;
    if (size < PAGE_BYTES / 2 || distance == 0 || distance >= LINE_BYTES) {
        memcpy(to, from, size);
        return;
    }
    /* The first and last lines overlap those between, whose stores are aligned. */
    copy_line(out, in);
    for (size_t i = -(uintptr_t)to % LINE_BYTES; i + LINE_BYTES <= size; i += LINE_BYTES)
        copy_line(out + i, in + i);
    copy_line(out + size - LINE_BYTES, in + size - LINE_BYTES);
}

static inline void stream_line(char *to, const char *from)
{
#if defined(__AVX512F__)
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
#elif defined(__AVX2__)
    for (size_t i = 0; i < LINE_BYTES; i += sizeof(__m256i))
        _mm256_stream_si256((void *)(to + i), _mm256_loadu_si256((const void *)(from + i)));
#elif defined(__x86_64__)
    for (size_t i = 0; i < LINE_BYTES; i += sizeof(__m128i))
        _mm_stream_si128((void *)(to + i), _mm_loadu_si128((const void *)(from + i)));
#else
    copy_line(to, from); /* Arm cores notice a run of whole lines by themselves */
#endif
}

/* A processor's own prefetching stops at the end of each page. */
static void stream(void *to, const void *from, size_t size)
{
    char *out = to;
    const char *in = from;
    size_t done = -(uintptr_t)to % LINE_BYTES;
    done = done < size ? done : size;
    if (done > 0)
        memcpy(out, in, done);
    for (; done + LINE_BYTES <= size; done += LINE_BYTES) {
        if (done + PAGE_BYTES < size)
            __builtin_prefetch(in + done + PAGE_BYTES, 0, 2);
        stream_line(out + done, in + done);
    }
    if (done < size)
        memcpy(out + done, in + done, size - done);
}

/* Both ends are fetched ahead, past `size` too: the next call usually goes on from there. */
static void copy_ahead(void *to, const void *from, size_t size)
{
    char *out = to;
    const char *in = from;
    size_t done = 0;
    for (; done + LINE_BYTES <= size; done += LINE_BYTES) {
        __builtin_prefetch((void *)((uintptr_t)out + done + PAGE_BYTES / 2), 1);
        __builtin_prefetch((void *)((uintptr_t)in + done + PAGE_BYTES / 2));
        copy_line(out + done, in + done);
    }
    if (done < size)
        memcpy(out + done, in + done, size - done);
}

#define KEY_STEP UINT64_C(0x9e3779b97f4a7c15)

/* Word number n, counted from 1 and padded with zeroes, is xored with n steps. The sum is of each
 * result and the product of its halves, so a change within one word always shows. */
static uint64_t digest(const void *bytes, size_t size)
{
#if defined(__AVX512F__)
    typedef uint64_t words __attribute__((vector_size(LINE_BYTES)));
    words keys = (words){1, 2, 3, 4, 5, 6, 7, 8} * KEY_STEP, sums = {0};
    const char *at = bytes;
    for (; size > LINE_BYTES; size -= LINE_BYTES, at += LINE_BYTES, keys += 8 * KEY_STEP) {
        words x = (words)_mm512_loadu_si512(at) ^ keys;
        sums += x + (words)_mm512_mul_epu32((__m512i)x, (__m512i)(x >> 32));
    }
    __m512i last = _mm512_maskz_loadu_epi8(size ? UINT64_MAX >> (LINE_BYTES - size) : 0, at);
    words x = (words)_mm512_maskz_xor_epi64((1u << (size + 7) / 8) - 1, last, (__m512i)keys);
    sums += x + (words)_mm512_mul_epu32((__m512i)x, (__m512i)(x >> 32));
    sums += (words)_mm512_alignr_epi64((__m512i)sums, (__m512i)sums, 4);
    sums += (words)_mm512_alignr_epi64((__m512i)sums, (__m512i)sums, 2);
    return sums[0] + sums[1];
#else
    const bits64 *words = bytes;
    uint64_t sum = 0, key = KEY_STEP, last = 0;
    for (size_t i = 0; i < size / 8; i++, key += KEY_STEP) {
        uint64_t x = words[i] ^ key;
        sum += x + (x & UINT32_MAX) * (x >> 32);
    }
    if (size % 8 == 0)
        return sum;
    if (size > 8)
        last = *(const bits64 *)((const char *)bytes + size - 8) >> (64 - size % 8 * 8);
    else
        memcpy(&last, bytes, size);
    last ^= key;
    return sum + last + (last & UINT32_MAX) * (last >> 32);
#endif
}

const pskv_kernels PSKV_IN_SET(pskv_set_) = {
    .name = PSKV_SET_NAME,
    .float32 = &PSKV_IN_SET(pskv_float32_),
    .float64 = &PSKV_IN_SET(pskv_float64_),
    .two_bit = &PSKV_IN_SET(pskv_two_bit_),
    .float16 = &PSKV_IN_SET(pskv_float16_),
    .bfloat16 = &PSKV_IN_SET(pskv_bfloat16_),
    .add32 = add32,
    .add64 = add64,
    .max16 = max16,
    .max32 = max32,
    .max64 = max64,
    .draw_normal = PSKV_IN_SET(pskv_draw_normal_),
    .copy = copy,
    .stream = stream,
    .copy_ahead = copy_ahead,
    .digest = digest,
};
