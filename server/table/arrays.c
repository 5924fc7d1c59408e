#include "server/table/arrays.h"

#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define HUGE_FROM_BYTES ((size_t)8 << 20)
#define AHEAD_FROM_BYTES ((size_t)64 << 20)
#define COLLAPSE_TRIES 4
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* from Linux 6.1; earlier ones refuse it, which does no harm */
#endif

static atomic_size_t bytes_in_use;

/* It fails for the moment while another thread is touching a new page there. */
static void make_huge(void *pages, size_t bytes)
{
    for (int i = 0; i < COLLAPSE_TRIES; i++)
        if (madvise(pages, bytes, MADV_COLLAPSE) == 0 || errno != EAGAIN)
            return;
}

void *pskv_array_new_brief(size_t bytes, size_t alignment)
{
    void *array;
    if (posix_memalign(&array, alignment, bytes) != 0)
        return NULL;
    bytes_in_use += malloc_usable_size(array);
    return array;
}

/* Arrays follow one another in the heap, so when one crosses the end of a huge page, that page is
 * full and can be made huge without waste. Where one page more is little, the next is made huge
 * too: while it is nearly empty, that saves its faults and a copy. */
void *pskv_array_new(size_t bytes, size_t alignment)
{
    void *array = pskv_array_new_brief(bytes, alignment);
    size_t before = (uintptr_t)array % HUGE_PAGE_BYTES;
    size_t full_bytes = (before + bytes) & -HUGE_PAGE_BYTES;
    size_t ahead = bytes_in_use >= AHEAD_FROM_BYTES ? HUGE_PAGE_BYTES : 0;
    if (!array || bytes_in_use < HUGE_FROM_BYTES || full_bytes == 0)
        return array;
    if (ahead) /* has the heap reach to the end of that page */
        pskv_array_free(pskv_array_new_brief(ahead, alignment), false);
    make_huge((uint8_t *)array - before, full_bytes + ahead);
    return array;
}

void pskv_array_free(void *array, bool gives_back)
{
    size_t page_bytes = (size_t)getpagesize(), bytes = malloc_usable_size(array);
    size_t skipped = -(uintptr_t)array % page_bytes;
    if (gives_back && bytes >= skipped + page_bytes)
        madvise((uint8_t *)array + skipped, (bytes - skipped) & -page_bytes, MADV_DONTNEED);
    bytes_in_use -= bytes;
    free(array);
}
