#include "server/dense/store.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/wire/data.h"
#include "server/dense/chunk.h"

/* From there the processor goes on by itself. */
#define MOST_PREFETCHED_BYTES 1024

/* The state of the key's first optimizer is charged before it exists, so that tables leave room. */
static void count_bytes(dense *self)
{
    const pskv_key_spec *spec = self->store.spec;
    size_t declared = self->count * pskv_optimizer_state_bytes(&spec->optimizer, spec->dtype);
    pskv_store_account_for(&self->store,
                           (pskv_contents){.bytes = self->value->size + self->state.bytes},
                           self->value->size + PSKV_MAX(self->state.bytes, declared));
}

/* Gives it a value that is not initialised, and no state. The former value is the caller's. */
static bool start_afresh(dense *self)
{
    pskv_update_state_clear(&self->state);
    self->count = pskv_key_chunk_elements(self->store.spec, self->store.chunk);
    self->value = pskv_buffer_new(pskv_key_chunk_bytes(self->store.spec, self->store.chunk));
    return self->store.is_ready = self->value != NULL;
}

static void clear(pskv_chunk_store *store)
{
    pskv_buffer_unref(((dense *)store)->value);
    pskv_update_state_clear(&((dense *)store)->state);
}

static bool accepts(const pskv_chunk_store *store, uint16_t verb, size_t size)
{
    return size == (verb == PSKV_PIECE_PUSH ? pskv_key_push_bytes(store->spec, store->chunk) : 0);
}

static pskv_store_result init(pskv_chunk_store *store, uint32_t serial, pskv_slice bytes)
{
    (void)serial;
    dense *self = (dense *)store;
    if (bytes.size != pskv_key_chunk_bytes(store->spec, store->chunk))
        return PSKV_STORE_REFUSED;
    if (store->is_ready)
        return 0;
    if (!start_afresh(self))
        return PSKV_STORE_NO_MEMORY;
    if (bytes.size > 0)
        memcpy(self->value->data, bytes.data, bytes.size);
    count_bytes(self);
    return 0;
}

static pskv_sum sum_of(const dense *self, const pskv_terms *terms)
{
    const pskv_key_spec *spec = self->store.spec;
    return (pskv_sum){
        .kernels = self->store.kernels,
        .dtype = spec->dtype,
        .coding = spec->coding,
        .count = self->count,
        .weighted = spec->reduce == PSKV_MEAN,
        .partial = terms->partial.data,
        .terms = terms->list,
        .num_terms = terms->count,
    };
}

static pskv_slice sum_terms(const pskv_chunk_store *store, const pskv_terms *terms)
{
    const dense *self = (const dense *)store;
    pskv_sum sum = sum_of(self, terms);
    pskv_buffer *partial = terms->partial.owner ? pskv_buffer_ref(terms->partial.owner)
                                                : pskv_buffer_new(wide_bytes(self));
    if (!partial)
        return (pskv_slice){0};
    pskv_update_fold(&sum, partial->data);
    return pskv_slice_of(partial);
}

static bool accepts_sum(const pskv_chunk_store *store, size_t size)
{
    return size == wide_bytes((const dense *)store);
}

/* The value's bytes follow its buffer. */
static void prefetch(const pskv_chunk_store *store)
{
    size_t bytes = PSKV_MIN(store->contents.bytes, MOST_PREFETCHED_BYTES);
    pskv_memory_prefetch(((const dense *)store)->value,
                         sizeof(pskv_buffer) + PSKV_CACHE_LINE + bytes);
}

static pskv_store_result apply(pskv_chunk_store *store, const pskv_update *update)
{
    dense *self = (dense *)store;
    pskv_sum sum = sum_of(self, &update->terms);
    before_change(self);
    if (self->count == 0)
        return 0;
    if (update->check_finite && !pskv_update_is_finite(&sum))
        return PSKV_STORE_NONFINITE;
    pskv_buffer *old = self->value;
    pskv_buffer *new = pskv_buffer_is_shared(old) ? pskv_buffer_new(old->size) : old;
    size_t state_bytes = self->state.bytes;
    bool applied = new &&pskv_update_apply(&sum, update->total_weight, update->optimizer,
                                           &self->state, old->data, new->data);
    if (new != old)
        pskv_buffer_unref(applied ? old : new);
    if (!applied)
        return PSKV_STORE_NO_MEMORY;
    self->value = new;
    if (self->state.bytes != state_bytes)
        count_bytes(self);
    return (self->state.overflowed ? PSKV_STORE_OVERFLOWED : 0) |
           (pskv_update_writes_replies(&sum) ? PSKV_STORE_REPLIED : 0);
}

static pskv_store_result read_value(pskv_chunk_store *store, const pskv_query *query,
                                    pskv_slice *answer)
{
    (void)query;
    dense *self = (dense *)store;
    pskv_dtype pulled = pskv_coding_pull_dtype(store->spec->coding, store->spec->dtype);
    pskv_buffer *value = pulled == store->spec->dtype
                             ? pskv_buffer_ref(self->value)
                             : pskv_buffer_new(self->count * pskv_dtype_size(pulled));
    if (!value)
        return PSKV_STORE_NO_MEMORY;
    if (value != self->value)
        pskv_kernels_narrow(store->kernels, pulled, value->data, self->value->data, self->count);
    *answer = pskv_slice_of(value);
    return 0;
}

/* Elements that are loaded with no master weights have those of their values. */
static void put_values(dense *self, size_t offset, const void *values, size_t size)
{
    pskv_dtype dtype = self->store.spec->dtype;
    memcpy(self->value->data + offset, values, size);
    if (self->state.master)
        pskv_kernels_widen(self->store.kernels, dtype, (uint8_t *)self->state.master + 2 * offset,
                           self->value->data + offset, size / pskv_dtype_size(dtype));
}

/* The loads that follow may leave out some state, or all of the elements that the key has gained.
 */
static pskv_store_result load_key(dense *self, const pskv_load *load)
{
    const pskv_saved_key *saved = &load->saved;
    pskv_update_state *state = &self->state;
    pskv_buffer *former = self->value;
    before_change(self);
    bool made = start_afresh(self);
    state->rule = saved->last.rule;
    state->steps = saved->steps;
    for (pskv_array array = PSKV_ARRAY_MASTER; array < PSKV_ARRAY_IDS && made; array++) {
        if (!pskv_saved_key_has(saved, array) || self->count == 0)
            continue;
        void **to =
            array == PSKV_ARRAY_MASTER ? &state->master : &state->slots[array - PSKV_ARRAY_SLOT];
        *to = calloc(1, wide_bytes(self));
        state->bytes += wide_bytes(self);
        made = *to;
        if (made && saved->last.initial_accumulator_value != 0)
            pskv_step_start_slot(&saved->last, pskv_dtype_wide(saved->spec.dtype), *to,
                                 self->count);
    }
    if (made && former && load->has_grown)
        put_values(self, 0, former->data, former->size);
    pskv_buffer_unref(former);
    if (made)
        count_bytes(self);
    return made ? 0 : PSKV_STORE_NO_MEMORY;
}

static pskv_store_result load_part(pskv_chunk_store *store, const pskv_load *load)
{
    dense *self = (dense *)store;
    if (load->kind == PSKV_LOAD_KEY)
        return load_key(self, load);
    if (load->kind != PSKV_LOAD_ELEMENTS || !store->is_ready)
        return PSKV_STORE_REFUSED;
    size_t size = self->count * element_bytes(self, load->array);
    uint8_t *array = array_of(self->value, &self->state, load->array);
    if (!array || load->offset > size || load->size > size - load->offset ||
        (load->offset | load->size) % pskv_dtype_size(store->spec->dtype) != 0)
        return PSKV_STORE_REFUSED;
    if (load->size > 0 && load->array == PSKV_ARRAY_VALUE)
        put_values(self, load->offset, load->data, load->size);
    else if (load->size > 0)
        memcpy(array + load->offset, load->data, load->size);
    return 0;
}

static void take_copy(pskv_chunk_store *store, pskv_codec *codec)
{
    dense *self = (dense *)store;
    pskv_load load = {.saved.spec = *store->spec};
    pskv_codec_enum(codec, &load.saved.last.rule, PSKV_LAST_RULE);
    pskv_codec_u64(codec, &load.saved.steps);
    pskv_codec_enum(codec, &load.saved.arrays, (1u << PSKV_ARRAY_IDS) - 1);
    codec->failed = codec->failed || load_key(self, &load) ||
                    (self->state.master && !pskv_key_has_16_bits(store->spec));
    for (pskv_array array = 0; array < PSKV_ARRAY_IDS && !codec->failed; array++)
        if (array_of(self->value, &self->state, array))
            pskv_codec_array(codec, array_of(self->value, &self->state, array),
                             self->count * element_bytes(self, array));
}

const pskv_store_kind pskv_dense_store = {
    .struct_bytes = sizeof(dense),
    .sums_in_place = true,
    .clear = clear,
    .prefetch = prefetch,
    .accepts = accepts,
    .init = init,
    .sum = sum_terms,
    .apply = apply,
    .read = read_value,
    .views = &pskv_dense_view,
    .load = load_part,
    .take_copy = take_copy,
    .accepts_sum = accepts_sum,
};
