#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"

pskv_status pskv_fail(pskv_error *error, pskv_status status, const char *format, ...)
{
    if (!error)
        return status;
    char message[sizeof error->message + 8];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    error->status = status;
    pskv_text_copy(error->message, sizeof error->message, message);
    return status;
}

void pskv_error_prefix(pskv_error *error, const char *format, ...)
{
    if (!error)
        return;
    char context[sizeof error->message];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    pskv_fail(error, error->status, "%s: %s", context, error->message);
}

void pskv_assert_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "pskv: %s:%d: broken invariant: %s\n", file, line, condition);
    abort();
}
