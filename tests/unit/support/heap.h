/* What the process has from malloc. Sanitizers have their own heap, for which this gives 0. */
#pragma once

#include <malloc.h>

static inline size_t heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}
