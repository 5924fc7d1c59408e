#include "common/wire/data.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"

static size_t code_count(pskv_codec *codec, size_t count)
{
    unsigned number = (unsigned)count;
    pskv_codec_enum(codec, &number, PSKV_MAX_PIECES);
    return number;
}

/* Coding stores to its fields even as it writes. A message's batches share its optimizers and specs
 * on several threads, so those are written from copies. */
static void code_optimizers(pskv_codec *codec, pskv_data *data)
{
    data->num_optimizers = code_count(codec, data->num_optimizers);
    if (codec->reading && data->num_optimizers)
        data->optimizers = pskv_buffer_small(data->num_optimizers * sizeof(pskv_optimizer));
    for (size_t i = 0; i < data->num_optimizers; i++) {
        pskv_optimizer *optimizer = (pskv_optimizer *)data->optimizers->data + i;
        pskv_optimizer given = codec->reading ? (pskv_optimizer){0} : *optimizer;
        pskv_codec_optimizer(codec, &given);
        if (codec->reading && pskv_optimizer_import(&given, optimizer, NULL) != PSKV_OK)
            codec->failed = true;
    }
}

static void release_specs(pskv_buffer *specs)
{
    for (size_t i = 0; i < specs->size / sizeof(pskv_key_spec); i++)
        pskv_key_clear((pskv_key_spec *)specs->data + i);
    free(specs);
}

static void code_specs(pskv_codec *codec, pskv_data *data)
{
    data->num_specs = code_count(codec, data->num_specs);
    if (codec->reading && data->num_specs) {
        data->specs = pskv_buffer_small(data->num_specs * sizeof(pskv_key_spec));
        data->specs->release = release_specs;
        memset(data->specs->data, 0, data->specs->size);
    }
    for (size_t i = 0; i < data->num_specs; i++) {
        pskv_key_spec *spec = (pskv_key_spec *)data->specs->data + i, copy = *spec;
        pskv_codec_key(codec, codec->reading ? spec : &copy);
    }
}

/* Returns the list, or the one that was read. */
static const uint8_t *code_list(pskv_codec *codec, const void *list, size_t *count,
                                size_t item_bytes)
{
    size_t size = *count * item_bytes;
    pskv_codec_bytes(codec, &list, &size);
    *count = size / item_bytes;
    codec->failed |= size % item_bytes != 0 || *count > PSKV_MAX_PIECES;
    return list;
}

static void code_requests(pskv_codec *codec, pskv_data *data)
{
    pskv_batch_size only = {data->partition, (uint32_t)data->num_pieces};
    if (codec->reading || data->batches)
        data->batches = code_list(codec, data->batches, &data->num_batches, sizeof only);
    else
        code_list(codec, &only, &(size_t){1}, sizeof only);
    code_optimizers(codec, data);
    code_specs(codec, data);
    const void *queries = data->queries.data;
    pskv_codec_bytes(codec, &queries, &data->queries.size);
    data->queries = (pskv_slice){data->header, queries, data->queries.size};
    pskv_codec_u32(codec, &data->room_bytes);
    codec->failed |=
        data->queries.size > PSKV_MAX_QUERY_BYTES || data->room_bytes > PSKV_MAX_PAYLOAD_BYTES;
}

static void code_checkpoint_op(pskv_codec *codec, pskv_checkpoint_op *op)
{
    pskv_codec_enum(codec, &op->verb, PSKV_OP_DELIVER);
    pskv_codec_enum(codec, &op->status, PSKV_ERR_SKIPPED);
    pskv_codec_u64(codec, &op->offset);
    pskv_codec_u64(codec, &op->size);
    pskv_codec_u32(codec, &op->rank);
    pskv_codec_u32(codec, &op->flags);
    pskv_codec_u64(codec, &op->id);
}

static void code_data(pskv_codec *codec, pskv_data *data)
{
    pskv_codec_enum(codec, &data->type, PSKV_LOGGED);
    pskv_codec_u64(codec, &data->sender.job_id);
    pskv_codec_u32(codec, &data->sender.rank);
    pskv_codec_u32(codec, &data->sender.incarnation);
    if (data->type <= PSKV_ANSWERS) {
        data->pieces = code_list(codec, data->pieces, &data->num_pieces, sizeof(pskv_piece));
        if (data->type == PSKV_REQUESTS)
            code_requests(codec, data);
        return;
    }
    pskv_codec_u64(codec, &data->number);
    if (data->type <= PSKV_PONG) {
        pskv_codec_u64(codec, &data->parked);
        return;
    }
    pskv_codec_u32(codec, &data->partition);
    if (data->type <= PSKV_CHECKPOINT_DONE) {
        pskv_codec_u32(codec, &data->generation);
        code_checkpoint_op(codec, &data->checkpoint_op);
        return;
    }
    const void *entries = data->entries.data;
    pskv_codec_bytes(codec, &entries, &data->entries.size);
    data->entries.data = entries;
}

pskv_message *pskv_data_encode(pskv_data *data, uint64_t peer, size_t more_parts)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 96 + data->entries.size + data->queries.size +
                                 data->num_pieces * sizeof(pskv_piece) +
                                 data->num_batches * sizeof(pskv_batch_size) +
                                 data->num_optimizers * 136);
    code_data(&codec, data);
    pskv_message *message = pskv_message_new(peer, pskv_codec_output(&codec), 1 + more_parts);
    pskv_message_add(message, pskv_slice_ref(data->payload));
    return message;
}

static pskv_batch_size batch_size(const pskv_data *data, size_t index)
{
    pskv_batch_size size;
    memcpy(&size, data->batches + index * sizeof size, sizeof size);
    return size;
}

typedef struct piece_sizes {
    uint64_t bytes, query_bytes;
} piece_sizes;

static piece_sizes add_up_pieces(const pskv_data *data)
{
    piece_sizes all = {0};
    for (size_t i = 0; i < data->num_pieces; i++) {
        pskv_piece piece = pskv_data_piece(data, i);
        all.bytes += piece.bytes;
        all.query_bytes += piece.query_bytes;
    }
    return all;
}

static bool lists_agree(const pskv_data *data, size_t payload_bytes)
{
    if (data->type > PSKV_ANSWERS)
        return true;
    uint64_t pieces = 0;
    for (size_t i = 0; i < data->num_batches; i++)
        pieces += batch_size(data, i).num_pieces;
    piece_sizes all = add_up_pieces(data);
    return all.bytes == payload_bytes &&
           (data->type == PSKV_ANSWERS ||
            (pieces == data->num_pieces && all.query_bytes == data->queries.size));
}

bool pskv_data_decode(const pskv_message *message, pskv_data *data)
{
    *data = (pskv_data){.header = pskv_buffer_ref(message->header.owner),
                        .room = pskv_buffer_ref(message->room),
                        .payload = pskv_slice_ref(pskv_message_payload(message))};
    pskv_codec codec;
    pskv_codec_read(&codec, message->header);
    code_data(&codec, data);
    if (pskv_codec_done(&codec) && lists_agree(data, message->payload_bytes))
        return true;
    pskv_data_clear(data);
    return false;
}

bool pskv_data_next_batch(const pskv_data *data, pskv_batch_cursor *cursor, pskv_data *batch)
{
    if (cursor->batch == data->num_batches)
        return false;
    pskv_batch_size size = batch_size(data, cursor->batch++);
    *batch = *data;
    batch->partition = size.partition;
    batch->batches = NULL;
    batch->pieces += cursor->piece * sizeof(pskv_piece);
    batch->num_pieces = size.num_pieces;
    piece_sizes own = data->num_batches == 1 ? (piece_sizes){data->payload.size, data->queries.size}
                                             : add_up_pieces(batch);
    batch->payload = batch->queries = (pskv_slice){0};
    if (own.bytes > 0)
        batch->payload =
            (pskv_slice){data->payload.owner, data->payload.data + cursor->offset, own.bytes};
    if (own.query_bytes > 0)
        batch->queries =
            (pskv_slice){data->header, data->queries.data + cursor->query_offset, own.query_bytes};
    pskv_data_ref(batch);
    cursor->piece += size.num_pieces;
    cursor->offset += own.bytes;
    cursor->query_offset += own.query_bytes;
    return true;
}

pskv_data pskv_data_ref(const pskv_data *data)
{
    pskv_buffer_ref(data->optimizers);
    pskv_buffer_ref(data->specs);
    pskv_buffer_ref(data->header);
    pskv_buffer_ref(data->room);
    pskv_buffer_ref(data->payload.owner);
    return *data;
}

void pskv_data_clear(pskv_data *data)
{
    pskv_buffer_unref(data->optimizers);
    pskv_buffer_unref(data->specs);
    pskv_buffer_unref(data->header);
    pskv_buffer_unref(data->room);
    pskv_buffer_unref(data->payload.owner);
    *data = (pskv_data){0};
}
