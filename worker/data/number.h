/* Numbers in text that is not terminated, whatever the locale. Each scan returns the end of the
 * number that starts at `at`, or NULL if none does. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Decimal, with an optional sign and exponent; `mark` is '.' or ','. The result is strtod's,
 * rounded to float; one too large for that is infinite. */
const char *pskv_number_scan(const char *at, const char *end, char mark, float *value);

/* Digits only, and NULL past 2^64 - 1. */
static inline const char *pskv_number_scan_whole(const char *at, const char *end, uint64_t *value)
{
    const char *start = at;
    uint64_t whole = 0;
    for (; at < end && (unsigned)(*at - '0') < 10; at++)
        if (__builtin_mul_overflow(whole, 10, &whole) ||
            __builtin_add_overflow(whole, (unsigned)(*at - '0'), &whole))
            return NULL;
    *value = whole;
    return at > start ? at : NULL;
}
