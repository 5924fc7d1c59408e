#include "worker/lib/core/feedback.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/dither.h"

/* The processor finds the pattern in longer arrays by itself. */
#define PREFETCHED_BYTES 2048

/* An op's buffer has each chunk's codes, then a byte for each that says whether they are made, and
 * then an automatic threshold, or 0 until it is chosen. A chunk's last byte of codes may be part
 * empty, so each is given one to spare, beside its header. */
static size_t codes_offset(const pskv_key_spec *spec, uint32_t chunk)
{
    uint64_t first = chunk < spec->num_chunks ? pskv_key_chunk_start(spec, chunk) : spec->count;
    return pskv_coding_push_bytes(spec->coding, first) +
           chunk * (pskv_coding_header_bytes(spec->coding) + 1);
}

pskv_status pskv_feedback_prepare(pskv_op *op, pskv_error *error)
{
    pskv_known_key *key = op->key;
    const pskv_key_spec *spec = &key->spec;
    size_t marks = codes_offset(spec, spec->num_chunks);
    bool needs_residual = spec->coding.threshold != PSKV_THRESHOLD_AUTO;
    if (needs_residual && !key->residual)
        key->residual = calloc(spec->count + 1, sizeof(float));
    if (!key->codes || pskv_buffer_is_shared(key->codes)) {
        pskv_buffer_unref(key->codes);
        key->codes = pskv_buffer_new(marks + spec->num_chunks + sizeof(float));
    }
    if ((needs_residual && !key->residual) || !key->codes)
        return pskv_fail(error, PSKV_ERR_MEMORY, "no memory to compress the %s of key %s",
                         pskv_phrase_bytes(op->bytes).text, pskv_quote(spec->name).text);
    memset(key->codes->data + marks, 0, spec->num_chunks + sizeof(float));
    op->codes = pskv_buffer_ref(key->codes);
    op->call->packed_bytes += op->codes->size;
    return PSKV_OK;
}

static float automatic_threshold(const pskv_op *op)
{
    const pskv_key_spec *spec = &op->key->spec;
    uint8_t *kept = op->codes->data + codes_offset(spec, spec->num_chunks) + spec->num_chunks;
    float threshold;
    memcpy(&threshold, kept, sizeof threshold);
    if (threshold == 0) {
        threshold = pskv_dither_threshold(op->value, spec->count);
        memcpy(kept, &threshold, sizeof threshold);
    }
    return threshold;
}

static void encode_chunk(const pskv_op *op, uint32_t chunk, uint8_t *codes)
{
    const pskv_key_spec *spec = &op->key->spec;
    const void *values = op->value + pskv_key_chunk_offset(spec, chunk);
    size_t count = pskv_key_chunk_elements(spec, chunk);
    if (spec->coding.threshold == PSKV_THRESHOLD_AUTO)
        pskv_dither_encode(op->call->kernels, automatic_threshold(op), codes, values, count);
    else
        pskv_coding_encode(op->call->kernels, spec->coding, codes, values,
                           op->key->residual + pskv_key_chunk_start(spec, chunk), count);
}

pskv_slice pskv_feedback_codes(const pskv_op *op, uint32_t chunk)
{
    const pskv_key_spec *spec = &op->key->spec;
    uint8_t *codes = op->codes->data + codes_offset(spec, chunk);
    uint8_t *made = op->codes->data + codes_offset(spec, spec->num_chunks) + chunk;
    if (!*made)
        encode_chunk(op, chunk, codes);
    *made = true;
    return (pskv_slice){op->codes, codes, pskv_key_push_bytes(spec, chunk)};
}

void pskv_feedback_prefetch(const pskv_op *op)
{
    if (op->bytes > PREFETCHED_BYTES)
        return;
    pskv_memory_prefetch(op->codes, sizeof *op->codes + op->bytes / 2);
    pskv_memory_prefetch(op->value, op->bytes);
    if (op->key->residual)
        pskv_memory_prefetch(op->key->residual, op->bytes);
}

void pskv_feedback_adopt_restored(pskv_known_key *key)
{
    if (key->restored_residual) {
        free(key->residual);
        key->residual = key->restored_residual;
        key->restored_residual = NULL;
    } else if (key->residual) {
        memset(key->residual, 0, key->spec.count * sizeof(float));
    }
}

static bool lies_within(const pskv_known_key *key, pskv_residual_block block)
{
    return block.first <= key->spec.count && block.count <= key->spec.count - block.first;
}

/* Sets `*bytes` unless the block is all zeroes for want of a push. */
static bool read_block(const pskv_known_keys *keys, const pskv_control *request, pskv_slice *bytes)
{
    const pskv_known_key *key = pskv_known_keys_usable(keys, request->spec.name);
    const float *residual = !key                         ? NULL
                            : keys->has_pinned_residuals ? key->pinned_residual
                                                         : key->residual;
    if (!residual)
        return true;
    pskv_buffer *copy = lies_within(key, request->block)
                            ? pskv_buffer_copy(residual + request->block.first,
                                               request->block.count * sizeof(float))
                            : NULL;
    if (copy)
        *bytes = pskv_slice_of(copy);
    return copy;
}

static bool add_block(pskv_known_keys *keys, const pskv_kernels *kernels, pskv_control *request)
{
    pskv_known_key *key = pskv_known_keys_learn(keys, &request->spec, &request->spec.optimizer);
    if (!key->restored_residual)
        key->restored_residual = calloc(key->spec.count + 1, sizeof(float));
    if (!key->restored_residual || !lies_within(key, request->block) ||
        request->payload.size != request->block.count * sizeof(float))
        return false;
    float *sum = key->restored_residual + request->block.first;
    pskv_kernels_combine(kernels, PSKV_FLOAT32, sum, 1, sum, 1, request->payload.data,
                         request->block.count);
    return true;
}

static void fail_for_memory(pskv_context *context, const char *name)
{
    pskv_error cause;
    pskv_fail(&cause, PSKV_ERR_MEMORY, "has no memory for its residual of key %s",
              pskv_quote(name).text);
    pskv_context_fail(context, &cause);
}

void pskv_feedback_serve(pskv_known_keys *keys, pskv_context *context, uint32_t num_partitions,
                         pskv_control *request)
{
    pskv_control done = {.type = PSKV_RESIDUAL_DONE, .query = request->query};
    if (request->type == PSKV_RESIDUAL_READ
            ? read_block(keys, request, &done.payload)
            : pskv_key_check_placement(&request->spec, num_partitions) &&
                  add_block(keys, context->kernels, request)) {
        pskv_context_send(context, &done);
        pskv_slice_drop(&done.payload);
        return;
    }
    fail_for_memory(context, request->spec.name);
}

void pskv_feedback_pin(pskv_known_keys *keys, pskv_context *context)
{
    keys->has_pinned_residuals = true;
    for (size_t id = 0; id < keys->capacity; id++) {
        pskv_known_key *key = keys->by_id[id];
        if (!key || !key->residual)
            continue;
        if ((key->pinned_residual = calloc(key->spec.count + 1, sizeof(float))))
            memcpy(key->pinned_residual, key->residual, key->spec.count * sizeof(float));
        else
            fail_for_memory(context, key->spec.name);
    }
}

void pskv_feedback_unpin(pskv_known_keys *keys)
{
    keys->has_pinned_residuals = false;
    for (size_t id = 0; id < keys->capacity; id++) {
        if (!keys->by_id[id])
            continue;
        free(keys->by_id[id]->pinned_residual);
        keys->by_id[id]->pinned_residual = NULL;
    }
}
