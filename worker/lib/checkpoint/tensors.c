#include "worker/lib/checkpoint/tensors.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "worker/lib/checkpoint/coordinator.h"

static pskv_status add(const pskv_options *defaults, const pskv_tensor *tensor, bool is_private,
                       pskv_codec *codec, pskv_tensor_list *list, pskv_error *error)
{
    pskv_key_spec spec = {.name = (char *)tensor->key,
                          .dtype = tensor->dtype,
                          .ndim = tensor->ndim,
                          .reduce = pskv_dtype_is_float(tensor->dtype) ? PSKV_MEAN : PSKV_SUM,
                          .mode = defaults->mode,
                          .staleness = defaults->staleness,
                          .optimizer = PSKV_OPTIMIZER_INIT};
    if (tensor->ndim > 0 && !tensor->shape)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a tensor with dimensions needs a shape");
    for (uint32_t i = 0; i < PSKV_MIN(tensor->ndim, PSKV_MAX_DIMS); i++)
        spec.shape[i] = tensor->shape[i];
    pskv_optimizer_defaults(PSKV_RULE_ASSIGN, &spec.optimizer, NULL);
    if (pskv_key_check(&spec, error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    if (spec.count > 0 && !tensor->value)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the memory of tensor %s is NULL",
                         pskv_quote(spec.name).text);
    uint64_t start = list->count ? list->spans[list->count - 1].end : 0;
    list->spans[list->count++] =
        (pskv_span){(uint8_t *)tensor->value, start + spec.count * pskv_dtype_size(spec.dtype)};
    pskv_codec_key(codec, &spec);
    pskv_codec_bool(codec, &is_private);
    return PSKV_OK;
}

pskv_status pskv_tensor_list_given(const pskv_store *store, const pskv_save_options *options,
                                   pskv_tensor_list *list, pskv_error *error)
{
    size_t count = options->num_tensors;
    if ((count > 0 && !options->tensors) || options->num_private > count || count > PSKV_MAX_KEYS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "the tensors given to save are NULL, fewer than the private ones, or more "
                         "than 2^22");
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    list->spans = pskv_memory_new(count, sizeof *list->spans);
    pskv_status status = PSKV_OK;
    for (size_t i = 0; i < count && status == PSKV_OK; i++)
        status = add(&store->options, &options->tensors[i], i >= count - options->num_private,
                     &codec, list, error);
    list->encoded = pskv_codec_output(&codec);
    return status;
}

pskv_status pskv_tensor_list_wanted(const pskv_item *items, size_t count, pskv_tensor_list *list,
                                    pskv_error *error)
{
    if ((count > 0 && !items) || count > PSKV_MAX_KEYS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the items to read are NULL, or more than 2^22");
    pskv_codec codec;
    pskv_codec_write(&codec, 0);
    list->spans = pskv_memory_new(count, sizeof *list->spans);
    pskv_status status = PSKV_OK;
    for (const pskv_item *item = items; list->count < count && status == PSKV_OK; item++)
        status = add(&(pskv_options){.mode = PSKV_MODE_SYNC},
                     &(pskv_tensor){item->key, item->dtype, 1, &item->count, item->out}, false,
                     &codec, list, error);
    list->encoded = pskv_codec_output(&codec);
    return status;
}

pskv_status pskv_tensor_list_copy(pskv_tensor_list *list, pskv_error *error)
{
    uint64_t bytes = list->count ? list->spans[list->count - 1].end : 0, done = 0;
    if (!(list->copy = pskv_buffer_new(sizeof(pskv_span) + bytes)))
        return pskv_fail(error, PSKV_ERR_MEMORY,
                         "no memory to copy the %s of tensors that save_async was given: use save",
                         pskv_phrase_bytes(bytes).text);
    pskv_span *whole = (pskv_span *)list->copy->data;
    *whole = (pskv_span){(uint8_t *)(whole + 1), bytes};
    for (size_t i = 0; i < list->count; done = list->spans[i++].end)
        if (list->spans[i].end > done)
            memcpy(whole->data + done, list->spans[i].data, list->spans[i].end - done);
    free(list->spans);
    list->spans = whole;
    list->count = bytes > 0;
    return PSKV_OK;
}

void pskv_tensor_list_clear(pskv_tensor_list *list)
{
    pskv_slice_drop(&list->encoded);
    if (!list->copy)
        free(list->spans);
    pskv_buffer_unref(list->copy);
}

pskv_status pskv_tensor_list_next(pskv_codec *codec, pskv_saved_key *key, pskv_error *error)
{
    *key = (pskv_saved_key){
        .last = PSKV_OPTIMIZER_INIT, .arrays = 1u << PSKV_ARRAY_VALUE, .from_worker = true};
    pskv_codec_key(codec, &key->spec);
    pskv_codec_bool(codec, &key->is_private);
    if (codec->failed || pskv_key_check(&key->spec, NULL) != PSKV_OK || key->spec.table)
        return pskv_fail(error, PSKV_ERR_DATA, "a worker's list of tensors is malformed");
    return PSKV_OK;
}

static size_t window_blocks(const pskv_stream *stream)
{
    return PSKV_MIN(stream->store->num_partitions, PSKV_STREAM_WINDOW);
}

/* Waits for the oldest block that is on its way, and starts `checkpoint_op` in its place,
 * unless that has no bytes or something has failed. `bytes` may be NULL. */
static pskv_status turn(pskv_stream *stream, pskv_status status, pskv_checkpoint_op checkpoint_op,
                        pskv_slice payload, pskv_slice *bytes, pskv_error *error)
{
    uint32_t partition = (uint32_t)(stream->num_turns++ % window_blocks(stream));
    status = pskv_coordinator_finish_op(stream->store, stream->calls[partition], status, NULL,
                                        bytes, error);
    checkpoint_op.rank = stream->rank;
    checkpoint_op.offset = stream->offset;
    stream->offset += checkpoint_op.size;
    stream->calls[partition] =
        status == PSKV_OK && checkpoint_op.size > 0
            ? pskv_coordinator_start_op(stream->store, partition, checkpoint_op, payload)
            : NULL;
    return status;
}

pskv_status pskv_stream_fetch(pskv_stream *stream, uint64_t size, pskv_file *file,
                              pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (uint64_t written = 0; written < size && status == PSKV_OK;) {
        pskv_checkpoint_op next = {
            PSKV_OP_FETCH, .size = PSKV_MIN(PSKV_STREAM_BLOCK_BYTES, size - stream->offset)};
        bool is_due = stream->num_turns >= window_blocks(stream);
        pskv_slice block = {0};
        status = turn(stream, status, next, (pskv_slice){0}, &block, error);
        if (status == PSKV_OK && is_due)
            status = block.size == PSKV_MIN(PSKV_STREAM_BLOCK_BYTES, size - written)
                         ? pskv_file_write(file, block.data, block.size, error)
                         : pskv_fail(error, PSKV_ERR_DATA,
                                     "worker %u sent too little of its tensors", stream->rank);
        written += block.size;
        pskv_slice_drop(&block);
    }
    return pskv_stream_finish(stream, status, error);
}

pskv_status pskv_stream_deliver(pskv_stream *stream, pskv_slice block, pskv_error *error)
{
    return turn(stream, PSKV_OK, (pskv_checkpoint_op){PSKV_OP_DELIVER, .size = block.size}, block,
                NULL, error);
}

pskv_status pskv_stream_finish(pskv_stream *stream, pskv_status status, pskv_error *error)
{
    for (size_t i = 0; i < window_blocks(stream); i++)
        status = turn(stream, status, (pskv_checkpoint_op){0}, (pskv_slice){0}, NULL, error);
    return status;
}
