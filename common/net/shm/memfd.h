/* The files behind shared memory. None can shrink, which would turn a peer's read into SIGBUS. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The descriptor is the caller's; -1 on failure. Unless it `may_grow`, its size is final. */
int pskv_memfd_create(const char *name, uint64_t bytes, bool may_grow);
bool pskv_memfd_grow(int file, uint64_t bytes);
/* Whether a file from a peer is one of these. */
bool pskv_memfd_cannot_shrink(int file);
