/* Allocation for bookkeeping, whose size no input can make large. Like ZeroMQ, it aborts when
 * even that much is refused. Whatever is as large as a tensor is a pskv_buffer, or comes from
 * malloc, and its failure is reported. Release with free. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PSKV_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PSKV_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PSKV_MAX(a, b) ((a) > (b) ? (a) : (b))

#define PSKV_CACHE_LINE 64

/* Starts to fetch bytes that will soon be used. */
static inline void pskv_memory_prefetch(const void *start, size_t size)
{
    for (size_t offset = 0; offset < size; offset += PSKV_CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)start + offset));
    /* GCC takes a function that only prefetches for one that does nothing, and drops its calls. */
    __asm__ volatile("");
}

/* For a walk through an array: the processor's own fetching stops at the end of each page. An
 * address past the array does no harm. */
static inline void pskv_memory_prefetch_next_page(const void *at)
{
    __builtin_prefetch((const void *)((uintptr_t)at + 4096));
}

/* Returns `memory`, unless it is NULL. */
void *pskv_memory_must_have(void *memory) __attribute__((returns_nonnull));
/* Zeroed. */
void *pskv_memory_new(size_t count, size_t size) __attribute__((returns_nonnull));
char *pskv_memory_string(const char *text) __attribute__((returns_nonnull));
/* Returns `array`, moved if need be, with room for `needed` elements. New room is zeroed. */
void *pskv_memory_grow(void *array, size_t *capacity, size_t needed, size_t size)
    __attribute__((returns_nonnull));
