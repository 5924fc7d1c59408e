#include "worker/lib/core/spans.h"

#include <string.h>

static const pskv_span *span_at(const pskv_call *call, uint64_t offset)
{
    size_t low = 0, high = call->num_spans;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (call->spans[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return &call->spans[low];
}

/* Copies to `to`, or else from `from`. */
static void copy(const pskv_call *call, uint64_t offset, size_t size, uint8_t *to,
                 const uint8_t *from)
{
    for (size_t done = 0, count; done < size; done += count) {
        const pskv_span *span = span_at(call, offset + done);
        uint8_t *place = span->data + (offset + done - (span == call->spans ? 0 : span[-1].end));
        count = PSKV_MIN(size - done, span->end - (offset + done));
        memcpy(to ? to + done : place, to ? place : from + done, count);
    }
}

pskv_status pskv_spans_serve(const pskv_call *call, const pskv_checkpoint_op *checkpoint_op,
                             pskv_slice payload, pskv_slice *bytes)
{
    bool fetches = checkpoint_op->verb == PSKV_OP_FETCH;
    uint64_t total = call && call->num_spans > 0 ? call->spans[call->num_spans - 1].end : 0;
    uint64_t size = fetches ? checkpoint_op->size : payload.size;
    if (total == 0 || call->collective != (fetches ? PSKV_SAVE : PSKV_READ) ||
        checkpoint_op->offset > total ||
        size > PSKV_MIN(total - checkpoint_op->offset, PSKV_MAX_PAYLOAD_BYTES))
        return PSKV_ERR_DATA;
    pskv_buffer *block = fetches ? pskv_buffer_new(size) : NULL;
    if (fetches && !block)
        return PSKV_ERR_MEMORY;
    copy(call, checkpoint_op->offset, size, block ? block->data : NULL, payload.data);
    if (block)
        *bytes = pskv_slice_of(block);
    return PSKV_OK;
}
