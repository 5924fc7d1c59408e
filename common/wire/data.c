#include "common/wire/data.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/model/optimizer.h"
#include "common/wire/codec.h"

static void code_start(pskv_codec *codec, pskv_data_type *type, pskv_ends *ends)
{
    pskv_codec_enum(codec, type, PSKV_LOGGED);
    pskv_codec_u64(codec, &ends->job_id);
    pskv_codec_u32(codec, &ends->rank);
    pskv_codec_u32(codec, &ends->incarnation);
    pskv_codec_u32(codec, &ends->partition);
}

static size_t code_count(pskv_codec *codec, size_t count)
{
    unsigned number = (unsigned)count;
    pskv_codec_enum(codec, &number, PSKV_MAX_PIECES);
    return number;
}

static void code_optimizers(pskv_codec *codec, pskv_data *data)
{
    data->num_optimizers = code_count(codec, data->num_optimizers);
    if (codec->reading && data->num_optimizers)
        data->optimizers = pskv_buffer_small(data->num_optimizers * sizeof(pskv_optimizer));
    for (size_t i = 0; i < data->num_optimizers; i++) {
        pskv_optimizer *optimizer = (pskv_optimizer *)data->optimizers->data + i;
        pskv_codec_optimizer(codec, optimizer);
        pskv_optimizer given = *optimizer;
        if (codec->reading && pskv_optimizer_import(&given, optimizer, NULL) != PSKV_OK)
            codec->failed = true;
    }
}

static void code_pieces(pskv_codec *codec, pskv_data *data)
{
    const void *pieces = data->pieces;
    size_t size = data->num_pieces * sizeof(pskv_piece);
    pskv_codec_bytes(codec, &pieces, &size);
    data->pieces = pieces;
    data->num_pieces = size / sizeof(pskv_piece);
    codec->failed |= size % sizeof(pskv_piece) != 0 || data->num_pieces > PSKV_MAX_PIECES;
    if (data->type == PSKV_ANSWERS)
        return;
    code_optimizers(codec, data);
    data->num_specs = code_count(codec, data->num_specs);
    if (codec->reading && data->num_specs)
        data->specs = pskv_memory_new(data->num_specs, sizeof *data->specs);
    for (size_t i = 0; i < data->num_specs; i++)
        pskv_codec_key(codec, &data->specs[i]);
}

static void code_data(pskv_codec *codec, pskv_data *data)
{
    code_start(codec, &data->type, &data->ends);
    if (data->type == PSKV_REQUESTS || data->type == PSKV_ANSWERS) {
        code_pieces(codec, data);
        return;
    }
    pskv_codec_u64(codec, &data->number);
    if (data->type >= PSKV_LOG) {
        const void *entries = data->entries.data;
        pskv_codec_bytes(codec, &entries, &data->entries.size);
        data->entries.data = entries;
        return;
    }
    pskv_codec_u32(codec, &data->generation);
    if (data->type >= PSKV_CHECKPOINT_OP) {
        pskv_codec_enum(codec, &data->checkpoint_op.verb, PSKV_OP_DELIVER);
        pskv_codec_enum(codec, &data->checkpoint_op.status, PSKV_ERR_FULL);
        pskv_codec_u64(codec, &data->checkpoint_op.offset);
        pskv_codec_u64(codec, &data->checkpoint_op.size);
        if (pskv_checkpoint_op_is_for_worker(&data->checkpoint_op))
            pskv_codec_u32(codec, &data->checkpoint_op.rank);
        return;
    }
    pskv_codec_bool(codec, &data->closing);
    pskv_codec_u64(codec, &data->parked);
}

pskv_message *pskv_data_encode(pskv_data *data, uint64_t peer, size_t more_parts)
{
    pskv_codec codec;
    pskv_codec_write(&codec, 64 + data->entries.size + data->num_pieces * sizeof(pskv_piece) +
                                 data->num_optimizers * 136);
    code_data(&codec, data);
    pskv_message *message = pskv_message_new(peer, pskv_codec_output(&codec), 1 + more_parts);
    pskv_message_add(message, pskv_slice_ref(data->payload));
    return message;
}

static bool payload_fits(const pskv_data *data)
{
    if (data->type == PSKV_SIT_OUT || data->type == PSKV_SIT_OUT_KEYS)
        return data->payload.size % sizeof(uint32_t) == 0;
    if (data->type == PSKV_PING || data->type >= PSKV_CHECKPOINT_OP)
        return true;
    uint64_t bytes = 0;
    for (size_t i = 0; i < data->num_pieces; i++)
        bytes += pskv_data_piece(data, i).bytes;
    return bytes == data->payload.size;
}

bool pskv_data_decode(const pskv_message *message, pskv_data *data)
{
    *data = (pskv_data){.payload = pskv_message_payload(message)};
    pskv_codec codec;
    pskv_codec_read(&codec, message->header);
    code_data(&codec, data);
    if (pskv_codec_done(&codec) && payload_fits(data))
        return true;
    pskv_data_clear(data);
    return false;
}

void pskv_data_clear(pskv_data *data)
{
    pskv_buffer_unref(data->optimizers);
    for (size_t i = 0; i < data->num_specs; i++)
        pskv_key_clear(&data->specs[i]);
    free(data->specs);
    *data = (pskv_data){0};
}

bool pskv_data_peek(const pskv_message *message, pskv_data_type *type, pskv_ends *ends)
{
    pskv_codec codec;
    *type = PSKV_REQUESTS;
    *ends = (pskv_ends){0};
    pskv_codec_read(&codec, message->header);
    code_start(&codec, type, ends);
    return !codec.failed;
}
