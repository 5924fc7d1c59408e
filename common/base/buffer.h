/* Reference-counted bytes. References may be taken and dropped on any thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct pskv_buffer pskv_buffer;
struct pskv_buffer {
    atomic_uint references;
    /* The memory is scarce (a peer's shared memory): copy it rather than keep it for long. */
    bool transient;
    bool lent; /* it is the memory of a peer's caller */
    uint8_t *data;
    /* The reply buffer of a payload that was received, or NULL. It has the same size, and may be
     * `data` itself. Whoever has the only use for some of the payload may write an answer to the
     * same place there, and send it as a slice of this buffer, which then takes no copy. */
    uint8_t *reply;
    size_t size;
    /* Frees the buffer after its last reference, on whichever thread dropped it. */
    void (*release)(pskv_buffer *buffer);
};

/* Part of a buffer. Whoever stores a slice holds one reference to `owner`; an empty slice may
 * have none. */
typedef struct pskv_slice {
    pskv_buffer *owner;
    const uint8_t *data;
    size_t size;
} pskv_slice;

/* Uninitialised and aligned to 64 bytes, with one reference. NULL when memory is refused. */
pskv_buffer *pskv_buffer_new(size_t size);
/* For bookkeeping, under the rule of common/base/memory.h: never NULL. */
pskv_buffer *pskv_buffer_small(size_t size) __attribute__((returns_nonnull));
/* Like pskv_buffer_new, holding a copy of `data`. */
pskv_buffer *pskv_buffer_copy(const void *data, size_t size);

static inline pskv_buffer *pskv_buffer_ref(pskv_buffer *buffer)
{
    if (buffer)
        atomic_fetch_add_explicit(&buffer->references, 1, memory_order_relaxed);
    return buffer;
}

/* Accepts NULL. */
static inline void pskv_buffer_unref(pskv_buffer *buffer)
{
    if (buffer && atomic_fetch_sub_explicit(&buffer->references, 1, memory_order_acq_rel) == 1)
        buffer->release(buffer);
}

/* Whether anyone but the caller may still be reading it. */
static inline bool pskv_buffer_is_shared(const pskv_buffer *buffer)
{
    return atomic_load_explicit(&buffer->references, memory_order_acquire) > 1;
}

/* All of `buffer`, taking over the caller's reference. */
static inline pskv_slice pskv_slice_of(pskv_buffer *buffer)
{
    return (pskv_slice){buffer, buffer->data, buffer->size};
}

static inline pskv_slice pskv_slice_ref(pskv_slice slice)
{
    pskv_buffer_ref(slice.owner);
    return slice;
}

/* Drops the reference and leaves the slice empty. */
static inline void pskv_slice_drop(pskv_slice *slice)
{
    pskv_buffer_unref(slice->owner);
    *slice = (pskv_slice){0};
}
