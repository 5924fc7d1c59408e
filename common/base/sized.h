/* Public structs that start with their size, so that a program and the library may have been built
 * with different headers. `size` is that of the library's own definition, and `name` is the
 * struct's, for the message. */
#pragma once

#include "pskv.h"

/* Refuses NULL, and a size that was never set. */
pskv_status pskv_sized_check(const void *given, const char *name, pskv_error *error);
/* Copies `given` over `known`, which holds the defaults; NULL leaves them. A larger struct is
 * accepted if the fields that this release lacks are zero. */
pskv_status pskv_sized_read(const void *given, void *known, size_t size, const char *name,
                            pskv_error *error);
/* Fills as much of `to`, which was checked, as both know. Its size stays. */
void pskv_sized_write(void *to, const void *from, size_t size);
