/* Numbers in text that is not terminated, whatever the locale. Each scan returns the end of the
 * number that starts at `at`, or NULL if none does. */
#pragma once

#include <stdbool.h>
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

typedef enum pskv_number_look {
    PSKV_NUMBER_NONE,
    PSKV_NUMBER_WHOLE,
    PSKV_NUMBER_FRACTION /* or may be, as $1,234 */
} pskv_number_look;

/* Allows for how spreadsheets display numbers: grouped digits, a currency, a percent sign, or an
 * accountant's way of being negative. */
pskv_number_look pskv_number_judge(const char *at, const char *end);
