#include "worker/lib/checkpoint/request.h"

#include <string.h>

#include "common/wire/codec.h"
#include "worker/lib/core/rules.h"

#define DEFAULT_KEEP 3

static void code_bytes(pskv_codec *codec, pskv_bytes *bytes)
{
    size_t size = bytes->size;
    pskv_codec_bytes(codec, &bytes->data, &size);
    bytes->size = size;
}

/* The state follows these fields as it is. */
static void code(pskv_codec *codec, pskv_save_request *request)
{
    pskv_codec_text(codec, request->directory.text, sizeof request->directory.text);
    pskv_codec_u32(codec, &request->keep);
    pskv_codec_bool(codec, &request->is_full);
    pskv_codec_bool(codec, &request->is_async);
    code_bytes(codec, &request->unsent_rules);
    code_bytes(codec, &request->tensors);
    pskv_codec_text(codec, request->required, sizeof request->required);
}

pskv_buffer *pskv_save_request_pack(pskv_store *store, const char *directory,
                                    const pskv_save_options *options, bool is_async,
                                    pskv_slice tensors)
{
    pskv_store_enter(store, NULL);
    pskv_slice rules = pskv_rules_unsent(pskv_client_keys(store->client));
    pskv_store_leave(store, PSKV_OK, NULL);
    pskv_bytes state = options->state;
    pskv_save_request request = {.keep = options->keep ? options->keep : DEFAULT_KEEP,
                                 .is_full = options->full,
                                 .is_async = is_async,
                                 .unsent_rules = {rules.data, rules.size},
                                 .tensors = {tensors.data, tensors.size}};
    if (options->required)
        pskv_text_copy(request.required, sizeof request.required, options->required);
    pskv_text_copy(request.directory.text, sizeof request.directory.text, directory);
    pskv_codec codec;
    pskv_codec_write(&codec, rules.size + tensors.size + sizeof request);
    code(&codec, &request);
    pskv_slice fields = pskv_codec_output(&codec);
    pskv_buffer *packed = pskv_buffer_new(fields.size + state.size);
    if (packed)
        memcpy(packed->data, fields.data, fields.size);
    if (packed && state.size > 0)
        memcpy(packed->data + fields.size, state.data, state.size);
    pskv_slice_drop(&fields);
    pskv_slice_drop(&rules);
    return packed;
}

bool pskv_save_request_unpack(pskv_bytes packed, pskv_save_request *request)
{
    pskv_codec codec;
    pskv_codec_read(&codec, (pskv_slice){.data = packed.data, .size = packed.size});
    *request = (pskv_save_request){0};
    code(&codec, request);
    request->state =
        (pskv_bytes){(const uint8_t *)packed.data + codec.offset, packed.size - codec.offset};
    return !codec.failed && request->keep > 0;
}
