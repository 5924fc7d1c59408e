#include "common/base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *pskv_memory_must_have(void *memory)
{
    if (!memory) {
        fputs("pskv: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *pskv_memory_new(size_t count, size_t size)
{
    return pskv_memory_must_have(calloc(count ? count : 1, size));
}

char *pskv_memory_string(const char *text)
{
    return pskv_memory_must_have(strdup(text));
}

void *pskv_memory_grow(void *array, size_t *capacity, size_t needed, size_t size)
{
    if (array && needed <= *capacity)
        return array;
    size_t larger = PSKV_MAX(PSKV_MAX(needed, 2 * *capacity), 4);
    char *moved = pskv_memory_must_have(reallocarray(array, larger, size));
    memset(moved + *capacity * size, 0, (larger - *capacity) * size);
    *capacity = larger;
    return moved;
}
