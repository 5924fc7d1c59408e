/* Filling in pskv_error, the one error type, and checking invariants. */
#pragma once

#include <stdbool.h>

#include "pskv.h"

/* Sets `error`, which may be NULL, and returns `status`. The arguments may point into `error`. */
pskv_status pskv_fail(pskv_error *error, pskv_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts "CONTEXT: " before the message of `error`, which may be NULL. */
void pskv_error_prefix(pskv_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Whether a call with this status did its work, though it may tell of an update that was not made.
 */
static inline bool pskv_status_completed(pskv_status status)
{
    return status == PSKV_OK || status == PSKV_ERR_NONFINITE || status == PSKV_ERR_FULL;
}

/* For our own invariants only, never for input. It stays on in every build. */
#define PSKV_ASSERT(condition)                                                                     \
    ((condition) ? (void)0 : pskv_assert_failed(#condition, __FILE__, __LINE__))
_Noreturn void pskv_assert_failed(const char *condition, const char *file, int line);
