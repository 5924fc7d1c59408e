/* A view of a dense chunk. The first change makes it keep the value, and a copy of the state. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "server/dense/chunk.h"

#define SAME_AS_VIEW (1u << PSKV_BASELINES)

typedef struct dense_view {
    pskv_chunk_view view;
    bool is_released, is_lost;
    pskv_buffer *value; /* NULL while the store has not changed */
    pskv_update_state state;
} dense_view;

static dense *store_of(const pskv_chunk_view *view)
{
    return (dense *)view->store;
}

static void pin(pskv_chunk_view *view)
{
    dense *store = store_of(view);
    view->counts.steps = store->state.steps;
    view->counts.rule = store->state.rule;
    for (pskv_array array = 0; array < PSKV_ARRAY_IDS; array++)
        view->arrays |= (array_of(store->value, &store->state, array) != NULL) << array;
    view->extents[PSKV_ALL].units = store->count;
    if (view->baseline >= PSKV_BASELINES)
        return;
    view->counts.is_whole = !(store->same_as >> view->baseline & 1);
    view->extents[PSKV_CHANGED].units = view->counts.is_whole ? store->count : 0;
    store->same_as |= SAME_AS_VIEW;
}

static void commit(const pskv_chunk_view *view)
{
    dense *store = store_of(view);
    if (store->same_as & SAME_AS_VIEW)
        store->same_as |= 1u << view->baseline;
}

static void *copy_of(dense_view *self, const void *array, size_t bytes)
{
    void *copy = array ? malloc(bytes + 1) : NULL;
    self->is_lost |= array && !copy;
    self->state.bytes += copy ? bytes : 0;
    return copy ? memcpy(copy, array, bytes) : NULL;
}

void pskv_dense_keep_for_views(dense *store)
{
    pskv_chunk_view *view;
    LIST_FOREACH (view, &store->store.views, link) {
        dense_view *self = (dense_view *)view;
        if (self->value || self->is_released)
            continue;
        self->value = pskv_buffer_ref(store->value);
        self->state.master = copy_of(self, store->state.master, wide_bytes(store));
        for (size_t slot = 0; slot < PSKV_STEP_SLOTS; slot++)
            self->state.slots[slot] = copy_of(self, store->state.slots[slot], wide_bytes(store));
        store->store.account->budget->pinned_bytes += self->value->size + self->state.bytes;
    }
}

static void clear(pskv_chunk_view *view)
{
    dense_view *self = (dense_view *)view;
    if (self->value)
        view->store->account->budget->pinned_bytes -= self->value->size + self->state.bytes;
    pskv_buffer_unref(self->value);
    pskv_update_state_clear(&self->state);
    self->value = NULL;
    self->is_released = true;
}

static bool is_lost(const pskv_chunk_view *view)
{
    return ((const dense_view *)view)->is_lost;
}

static void narrow(pskv_chunk_view *view)
{
    if (!view->counts.is_whole)
        clear(view);
}

static void release(pskv_chunk_view *view, const pskv_scan *scan)
{
    if (scan->array < PSKV_ARRAY_CANDIDATES) /* a dense chunk is one piece */
        clear(view);
}

static uint8_t *array_in(const pskv_chunk_view *view, pskv_array array)
{
    const dense_view *self = (const dense_view *)view;
    const dense *store = store_of(view);
    return self->value ? array_of(self->value, &self->state, array)
                       : array_of(store->value, &store->state, array);
}

static void scan(const pskv_chunk_view *view, pskv_scan *scan, size_t units, uint8_t *to)
{
    size_t bytes = element_bytes(store_of(view), scan->array);
    memcpy(to, array_in(view, scan->array) + scan->position * bytes, units * bytes);
    scan->position += units;
}

/* One step has all of it. */
static bool copy(pskv_chunk_view *view, pskv_codec *codec)
{
    const dense *store = store_of(view);
    pskv_codec_u64(codec, &view->counts.rule);
    pskv_codec_u64(codec, &view->counts.steps);
    pskv_codec_u32(codec, &view->arrays);
    for (pskv_array array = 0; array < PSKV_ARRAY_IDS; array++)
        if (array_in(view, array))
            pskv_codec_array(codec, array_in(view, array),
                             store->count * element_bytes(store, array));
    return false;
}

/* No key of a serving job is compressed. */
static pskv_store_result read_value(const pskv_chunk_view *view, const pskv_query *query,
                                    pskv_slice *answer)
{
    (void)query;
    pskv_buffer *kept = ((const dense_view *)view)->value;
    *answer = pskv_slice_of(pskv_buffer_ref(kept ? kept : store_of(view)->value));
    return 0;
}

/* Nor has it any state. */
static pskv_store_result revert(const pskv_chunk_view *view)
{
    pskv_buffer *kept = ((const dense_view *)view)->value;
    if (kept) {
        pskv_buffer_unref(store_of(view)->value);
        store_of(view)->value = pskv_buffer_ref(kept);
    }
    return 0;
}

const pskv_view_kind pskv_dense_view = {
    .struct_bytes = sizeof(dense_view),
    .pin = pin,
    .clear = clear,
    .is_lost = is_lost,
    .commit = commit,
    .narrow = narrow,
    .scan = scan,
    .release = release,
    .copy = copy,
    .read = read_value,
    .revert = revert,
};
