/* Numbers in text that is not terminated, whatever the locale. Each scan returns the end of the
 * number that starts at `at`, or NULL if none does. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Decimal, with an optional sign and exponent; `mark` is '.' or ','. The result is strtod's,
 * rounded to float; one too large for that is infinite. */
const char *pskv_number_scan(const char *at, const char *end, char mark, float *value);

/* Reads as a double the text that gave the float `value`, with any sign and either decimal mark. It
 * is slow. A word, such as "true", keeps `value`. */
double pskv_number_as_double(const char *at, const char *end, float value);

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

typedef enum pskv_number_digits {
    PSKV_DIGITS_WHOLE,
    PSKV_DIGITS_TOO_MANY, /* whole, and 2^64 or more */
    PSKV_DIGITS_INEXACT   /* it has a fraction, or an exponent stands for digits, as in 1.2e17 */
} pskv_number_digits;

/* The exact absolute value, if it is whole, of text that was read as a number, with any sign and
 * either decimal mark. */
pskv_number_digits pskv_number_magnitude(const char *at, const char *end, uint64_t *magnitude);

/* Whether the text is a whole number that differs from `value`, the float that was read from it. */
static inline bool pskv_number_was_rounded(const char *at, const char *end, float value)
{
    if (fabsf(value) < 0x1p24f || !isfinite(value))
        return false;
    uint64_t magnitude;
    pskv_number_digits digits = pskv_number_magnitude(at, end, &magnitude);
    if (digits != PSKV_DIGITS_WHOLE)
        return digits == PSKV_DIGITS_TOO_MANY;
    return fabsf(value) >= 0x1p64f || (uint64_t)fabsf(value) != magnitude;
}

typedef enum pskv_number_look {
    PSKV_NUMBER_NONE,
    PSKV_NUMBER_WHOLE,
    PSKV_NUMBER_FRACTION /* or may have one, as $1,234 */
} pskv_number_look;

/* Whether the text looks like a number. Allows for how spreadsheets display numbers: grouped
 * digits, a currency, a percent sign, or an accountant's way of being negative. */
pskv_number_look pskv_number_judge(const char *at, const char *end);
