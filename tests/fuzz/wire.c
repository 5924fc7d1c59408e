/* The decoders of messages. What one accepts must encode to something that it reads back the same.
 *
 * The input is a decoder's number, the payload's size, the payload, and the header. */
#include "common/wire/control.h"
#include "common/wire/data.h"
#include "common/wire/gather.h"
#include "common/wire/load.h"
#include "tests/fuzz/fuzz.h"
#include "worker/lib/checkpoint/request.h"

static pskv_message *recode_control(const pskv_message *message)
{
    pskv_control control;
    if (!pskv_control_decode(message, &control))
        return NULL;
    pskv_message *again = pskv_control_encode(&control, 0);
    pskv_control_clear(&control);
    return again;
}

static pskv_message *recode_data(const pskv_message *message)
{
    pskv_data data;
    if (!pskv_data_decode(message, &data))
        return NULL;
    pskv_batch_cursor cursor = {0};
    for (pskv_data batch; pskv_data_next_batch(&data, &cursor, &batch);)
        pskv_data_clear(&batch);
    PSKV_ASSERT(data.type != PSKV_REQUESTS ||
                (cursor.piece == data.num_pieces && cursor.offset == data.payload.size));
    pskv_message *again = pskv_data_encode(&data, 0, 0);
    pskv_data_clear(&data);
    return again;
}

static void check_recoding(pskv_message *(*recode)(const pskv_message *),
                           const pskv_message *message)
{
    pskv_message *once = recode(message), *twice = once ? recode(once) : NULL;
    PSKV_ASSERT(!once || (twice && once->header.size == twice->header.size &&
                          memcmp(once->header.data, twice->header.data, once->header.size) == 0));
    pskv_message_free(once);
    pskv_message_free(twice);
}

static void read_loads(pskv_slice bytes)
{
    pskv_codec codec;
    pskv_codec_read(&codec, bytes);
    while (!codec.failed && !pskv_codec_done(&codec)) {
        pskv_load load = {0};
        pskv_codec_load(&codec, &load);
        pskv_buffer_unref(pskv_buffer_copy(load.data, load.size));
        pskv_key_clear(&load.saved.spec);
    }
}

static void read_gathered(const pskv_buffer *packed)
{
    size_t count = 0;
    pskv_bytes *entries = pskv_gather_unpack(packed, &count);
    pskv_save_request request;
    for (size_t i = 0; i < count; i++)
        if (entries[i].data && pskv_save_request_unpack(entries[i], &request))
            pskv_buffer_unref(pskv_buffer_copy(request.state.data, request.state.size));
    free(entries);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_input input = {data, size};
    uint8_t decoder = fuzz_byte(&input) % 4;
    fuzz_input payload = fuzz_take(&input, fuzz_byte(&input));
    pskv_message *message = fuzz_message(0, input, payload);
    if (decoder < 2)
        check_recoding(decoder ? recode_data : recode_control, message);
    else if (decoder == 2)
        read_loads(message->header);
    else
        read_gathered(message->header.owner);
    pskv_message_free(message);
    return 0;
}
