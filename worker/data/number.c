#include "worker/data/number.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/memory.h"

static const double powers_of_ten[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                       1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                       1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

static const char *scan_with_libc(const char *start, const char *end, char mark, float *value)
{
    char text[1100]; /* longer than the exact expansion of any double */
    size_t length = (size_t)(end - start);
    if (length >= sizeof text)
        return NULL;
    memcpy(text, start, length);
    text[length] = '\0';
    char *point = strchr(text, mark);
    if (point)
        *point = '.';
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    PSKV_ASSERT(plain);
    *value = (float)strtod_l(text, NULL, plain);
    freelocale(plain);
    return end;
}

static const char *scan_digits(const char *at, const char *end, uint64_t *digits)
{
    for (; at < end && (unsigned)(*at - '0') < 10; at++)
        *digits = *digits * 10 + (unsigned)(*at - '0');
    return at;
}

static const char *scan_exponent(const char *at, const char *end, int64_t *exponent)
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

/* The library takes several times as long as the rest of a reader, so it gets only what one
 * multiplication or division cannot settle. */
const char *pskv_number_scan(const char *at, const char *end, char mark, float *value)
{
    const char *start = at;
    at += at < end && (*at == '-' || *at == '+');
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
        return scan_with_libc(start, rest, mark, value);
    double number = exponent < 0 ? (double)digits / powers_of_ten[-exponent]
                                 : (double)digits * powers_of_ten[exponent];
    /* Past 2^53 the digits were rounded too, which matters only next to a tie between floats. */
    if (digits >> 53 && (float)(number * (1 - 0x1p-50)) != (float)(number * (1 + 0x1p-50)))
        return scan_with_libc(start, rest, mark, value);
    *value = (float)(*start == '-' ? -number : number);
    return rest;
}
