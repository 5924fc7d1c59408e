/* A half-open range of bytes or of records. */
#pragma once

#include <stdint.h>

typedef struct pskv_range {
    uint64_t begin, end;
} pskv_range;
