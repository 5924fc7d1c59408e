#include "worker/data/io/number.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static const double powers_of_ten[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                       1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                       1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

static bool read_with_libc(const char *start, const char *end, double *value)
{
    char text[1100]; /* longer than the exact expansion of any double */
    size_t length = (size_t)(end - start);
    if (length >= sizeof text)
        return false;
    memcpy(text, start, length);
    text[length] = '\0';
    char *comma = strchr(text, ',');
    if (comma)
        *comma = '.';
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    PSKV_ASSERT(plain);
    *value = strtod_l(text, NULL, plain);
    freelocale(plain);
    return true;
}

static const char *scan_with_libc(const char *start, const char *end, float *value)
{
    double number;
    if (!read_with_libc(start, end, &number))
        return NULL;
    *value = (float)number;
    return end;
}

static const char *scan_digits(const char *at, const char *end, uint64_t *digits)
{
    for (; at < end && (unsigned)(*at - '0') < 10; at++)
        *digits = *digits * 10 + (unsigned)(*at - '0');
    return at;
}

static inline const char *scan_exponent(const char *at, const char *end, int64_t *exponent)
{
    if (end - at < 2 || (*at | 0x20) != 'e')
        return at;
    uint64_t size;
    const char *rest = pskv_number_scan_whole(at + 1 + (at[1] == '-' || at[1] == '+'), end, &size);
    if (!rest)
        return at;
    *exponent += (at[1] == '-' ? -1 : 1) * (int64_t)PSKV_MIN(size, UINT64_C(1) << 40);
    return rest;
}

/* strtod takes several times as long as the rest of a reader, so it gets only the numbers that one
 * multiplication or division cannot give exactly. */
const char *pskv_number_scan(const char *at, const char *end, char mark, float *value)
{
    const char *start = at;
    if (at == end)
        return NULL;
    at += (*at == '-') | (*at == '+');
    uint64_t digits = 0;
    const char *rest = scan_digits(at, end, &digits);
    int64_t num_digits = rest - at, exponent = 0;
    if (rest < end && *rest == mark) {
        at = rest + 1;
        rest = scan_digits(at, end, &digits);
        num_digits += rest - at;
        exponent = at - rest;
    }
    if (num_digits == 0)
        return NULL;
    rest = scan_exponent(rest, end, &exponent);
    if (num_digits > 19 || exponent < -22 || exponent > 22)
        return scan_with_libc(start, rest, value);
    double number = exponent < 0 ? (double)digits / powers_of_ten[-exponent]
                                 : (double)digits * powers_of_ten[exponent];
    /* Past 2^53 the digits were rounded too, which matters only next to a tie between floats. */
    if (digits >> 53 && (float)(number * (1 - 0x1p-50)) != (float)(number * (1 + 0x1p-50)))
        return scan_with_libc(start, rest, value);
    *value = copysignf((float)number, (float)(2 * (*start != '-') - 1)); /* signs defy prediction */
    return rest;
}

static bool is_mark(char c)
{
    return c == '.' || c == ',';
}

static const char *skip_to_digits(const char *at, const char *end)
{
    while (at < end && (unsigned)(*at - '0') >= 10 && !is_mark(*at))
        at++;
    return at;
}

double pskv_number_as_double(const char *at, const char *end, float value)
{
    /* Short whole numbers, such as 0 or 0.0, fill many columns, and strtod is slow. */
    if (end - at <= 4 && fabsf(value) < 0x1p24f && value == truncf(value))
        return value;
    double size;
    at = skip_to_digits(at, end);
    return at < end && read_with_libc(at, end, &size) ? copysign(size, value) : value;
}

pskv_number_digits pskv_number_magnitude(const char *at, const char *end, uint64_t *magnitude)
{
    at = skip_to_digits(at, end);
    uint64_t ignored = 0;
    const char *stop = scan_digits(at, end, &ignored);
    int64_t whole_digits = stop - at;
    if (stop < end && is_mark(*stop))
        stop = scan_digits(stop + 1, end, &ignored);
    scan_exponent(stop, end, &whole_digits);
    bool overflows = false;
    for (*magnitude = 0; at < stop; at++) {
        if (is_mark(*at))
            continue;
        if (whole_digits-- > 0)
            overflows |= __builtin_mul_overflow(*magnitude, 10, magnitude) ||
                         __builtin_add_overflow(*magnitude, (unsigned)(*at - '0'), magnitude);
        else if (*at != '0')
            return PSKV_DIGITS_INEXACT;
    }
    if (whole_digits > 0)
        return PSKV_DIGITS_INEXACT;
    return overflows ? PSKV_DIGITS_TOO_MANY : PSKV_DIGITS_WHOLE;
}

/* Passes over one of the NULL-terminated `signs`, if one is next. */
static const char *skip_sign(const char *at, const char *end, const char *const *signs)
{
    for (; *signs; signs++)
        if ((size_t)(end - at) >= strlen(*signs) && memcmp(at, *signs, strlen(*signs)) == 0)
            return at + strlen(*signs);
    return at;
}

/* Blanks and currencies in UTF-8. */
#define SPACES " ", "\xc2\xa0", "\xe2\x80\xaf"
#define CURRENCIES "$", "\xe2\x82\xac", "\xc2\xa3", "\xc2\xa5", "\xe2\x82\xb9"

static const char *skip_ornaments(const char *at, const char *end)
{
    static const char *const ornaments[] = {SPACES, CURRENCIES, "%", "(", ")", "+", "-", NULL};
    for (const char *before = NULL; at != before; at = skip_sign(at, end, ornaments))
        before = at;
    return at;
}

pskv_number_look pskv_number_judge(const char *at, const char *end)
{
    static const char *const separators[] = {SPACES, ",", ".", "'", "\xe2\x80\x99", NULL};
    uint64_t ignored = 0;
    const char *start = skip_ornaments(at, end);
    if ((at = scan_digits(start, end, &ignored)) == start)
        return PSKV_NUMBER_NONE;
    for (char grouping = 0; skip_ornaments(at, end) != end;) {
        const char *digits = skip_sign(at, end, separators);
        const char *rest = scan_digits(digits, end, &ignored);
        bool may_be_mark = is_mark(*at) && *at != grouping;
        if (may_be_mark && rest > digits && skip_ornaments(rest, end) == end)
            return PSKV_NUMBER_FRACTION;
        if (rest - digits != 3)
            return PSKV_NUMBER_NONE;
        grouping = *at;
        at = rest;
    }
    return PSKV_NUMBER_WHOLE;
}
