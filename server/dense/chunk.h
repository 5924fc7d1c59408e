/* A dense chunk's store. Private to this folder. */
#pragma once

#include "server/dense/update.h"
#include "server/store/view.h"

typedef struct dense {
    pskv_chunk_store store;
    pskv_buffer *value; /* replaced, not changed, while an answer or a view shares it */
    size_t count;       /* elements */
    pskv_update_state state;
    /* A bit for each baseline that it still equals, and above those one for the last save's view.
     */
    uint8_t same_as;
} dense;

static inline size_t wide_bytes(const dense *self)
{
    return self->count * pskv_dtype_size(pskv_dtype_wide(self->store.spec->dtype));
}

static inline size_t element_bytes(const dense *self, pskv_array array)
{
    pskv_dtype dtype = self->store.spec->dtype;
    return pskv_dtype_size(array == PSKV_ARRAY_VALUE ? dtype : pskv_dtype_wide(dtype));
}

/* NULL if it has no such array. */
static inline uint8_t *array_of(const pskv_buffer *value, const pskv_update_state *state,
                                pskv_array array)
{
    if (array == PSKV_ARRAY_VALUE)
        return value->data;
    if (array == PSKV_ARRAY_MASTER)
        return state->master;
    return array >= PSKV_ARRAY_IDS ? NULL : state->slots[array - PSKV_ARRAY_SLOT];
}

/* view.c */
extern const pskv_view_kind pskv_dense_view;
void pskv_dense_keep_for_views(dense *self);

static inline void before_change(dense *self)
{
    self->same_as = 0;
    if (!LIST_EMPTY(&self->store.views))
        pskv_dense_keep_for_views(self);
}
