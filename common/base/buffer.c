#include "common/base/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

#define ALIGNMENT 64

static void release_own(pskv_buffer *buffer)
{
    free(buffer);
}

pskv_buffer *pskv_buffer_new(size_t size)
{
    if (size > SIZE_MAX / 2)
        return NULL;
    pskv_buffer *buffer = malloc(sizeof *buffer + ALIGNMENT + size);
    if (!buffer)
        return NULL;
    uint8_t *after = (uint8_t *)(buffer + 1);
    atomic_init(&buffer->references, 1);
    buffer->transient = buffer->lent = false;
    buffer->reply = NULL;
    buffer->data = after + (-(uintptr_t)after & (ALIGNMENT - 1));
    buffer->size = size;
    buffer->release = release_own;
    return buffer;
}

pskv_buffer *pskv_buffer_small(size_t size)
{
    return pskv_memory_must_have(pskv_buffer_new(size));
}

pskv_buffer *pskv_buffer_copy(const void *data, size_t size)
{
    pskv_buffer *buffer = pskv_buffer_new(size);
    if (buffer && size)
        memcpy(buffer->data, data, size);
    return buffer;
}
