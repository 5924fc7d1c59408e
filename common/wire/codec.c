#include "common/wire/codec.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static int append(void *context, const char *data, size_t size)
{
    pskv_codec *codec = context;
    if (codec->offset + size > codec->output->size) {
        pskv_buffer *larger = pskv_buffer_small(2 * (codec->offset + size));
        memcpy(larger->data, codec->output->data, codec->offset);
        pskv_buffer_unref(codec->output);
        codec->output = larger;
    }
    if (size > 0)
        memcpy(codec->output->data + codec->offset, data, size);
    codec->offset += size;
    return 0;
}

void pskv_codec_write(pskv_codec *codec, size_t expected_bytes)
{
    *codec = (pskv_codec){.output = pskv_buffer_small(expected_bytes)};
    msgpack_packer_init(&codec->packer, codec, append);
}

pskv_slice pskv_codec_output(pskv_codec *codec)
{
    return (pskv_slice){codec->output, codec->output->data, codec->offset};
}

void pskv_codec_read(pskv_codec *codec, pskv_slice header)
{
    *codec = (pskv_codec){.reading = true, .input = header};
}

bool pskv_codec_done(const pskv_codec *codec)
{
    return !codec->failed && codec->offset == codec->input.size;
}

static bool starts_container(uint8_t byte)
{
    return (byte >= 0x80 && byte <= 0x9F) || (byte >= 0xDC && byte <= 0xDF);
}

/* Strings and bytes in the result point into the input. */
static msgpack_object_union next(pskv_codec *codec, msgpack_object_type type)
{
    msgpack_object_union value;
    memset(&value, 0, sizeof value);
    codec->failed = codec->failed || codec->offset >= codec->input.size ||
                    starts_container(codec->input.data[codec->offset]);
    if (codec->failed)
        return value;
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    msgpack_unpack_return result = msgpack_unpack_next(&unpacked, (const char *)codec->input.data,
                                                       codec->input.size, &codec->offset);
    codec->failed = result != MSGPACK_UNPACK_SUCCESS || unpacked.data.type != type;
    if (!codec->failed)
        value = unpacked.data.via;
    msgpack_unpacked_destroy(&unpacked);
    return value;
}

static uint64_t unsigned_up_to(pskv_codec *codec, uint64_t value, uint64_t most)
{
    if (!codec->reading) {
        msgpack_pack_uint64(&codec->packer, value);
        return value;
    }
    /* Most numbers are below 128, and then are their own byte. */
    if (codec->offset < codec->input.size && codec->input.data[codec->offset] < 0x80)
        value = codec->input.data[codec->offset++];
    else
        value = next(codec, MSGPACK_OBJECT_POSITIVE_INTEGER).u64;
    codec->failed |= value > most;
    return codec->failed ? 0 : value;
}

void pskv_codec_u64(pskv_codec *codec, uint64_t *value)
{
    *value = unsigned_up_to(codec, *value, UINT64_MAX);
}

void pskv_codec_u32(pskv_codec *codec, uint32_t *value)
{
    *value = (uint32_t)unsigned_up_to(codec, *value, UINT32_MAX);
}

void pskv_codec_u16(pskv_codec *codec, uint16_t *value)
{
    *value = (uint16_t)unsigned_up_to(codec, *value, UINT16_MAX);
}

void pskv_codec_bool(pskv_codec *codec, bool *value)
{
    *value = unsigned_up_to(codec, *value, 1);
}

void pskv_codec_enum(pskv_codec *codec, void *value, unsigned last)
{
    unsigned number;
    memcpy(&number, value, sizeof number);
    number = (unsigned)unsigned_up_to(codec, number, last);
    memcpy(value, &number, sizeof number);
}

void pskv_codec_double(pskv_codec *codec, double *value)
{
    if (codec->reading)
        *value = next(codec, MSGPACK_OBJECT_FLOAT64).f64;
    else
        msgpack_pack_double(&codec->packer, *value);
}

void pskv_codec_bytes(pskv_codec *codec, const void **data, size_t *size)
{
    if (codec->reading) {
        msgpack_object_bin bytes = next(codec, MSGPACK_OBJECT_BIN).bin;
        *data = bytes.ptr;
        *size = bytes.size;
    } else {
        msgpack_pack_bin(&codec->packer, *size);
        msgpack_pack_bin_body(&codec->packer, *data, *size);
    }
}

void pskv_codec_array(pskv_codec *codec, void *data, size_t size)
{
    const size_t most = (size_t)1 << 30;
    for (size_t offset = 0; offset < size && !codec->failed; offset += most) {
        const void *part = (uint8_t *)data + offset;
        size_t wanted = PSKV_MIN(size - offset, most), found = wanted;
        pskv_codec_bytes(codec, &part, &found);
        codec->failed |= found != wanted;
        if (codec->reading && !codec->failed)
            memcpy((uint8_t *)data + offset, part, found);
    }
}

void pskv_codec_slice(pskv_codec *codec, pskv_slice *slice)
{
    uint64_t size = slice->size;
    pskv_codec_u64(codec, &size);
    if (codec->reading) {
        pskv_buffer *made = size > 0 && size <= codec->input.size ? pskv_buffer_new(size) : NULL;
        codec->failed |= size > 0 && !made;
        *slice = made ? pskv_slice_of(made) : (pskv_slice){0};
    }
    pskv_codec_array(codec, (void *)slice->data, slice->size);
}

void pskv_codec_text(pskv_codec *codec, char *text, size_t capacity)
{
    if (!codec->reading) {
        size_t length = strlen(text);
        msgpack_pack_str(&codec->packer, length);
        msgpack_pack_str_body(&codec->packer, text, length);
        return;
    }
    msgpack_object_str string = next(codec, MSGPACK_OBJECT_STR).str;
    text[0] = '\0';
    if (string.size == 0)
        return;
    codec->failed |= string.size >= capacity || memchr(string.ptr, '\0', string.size);
    if (!codec->failed)
        *(char *)mempcpy(text, string.ptr, string.size) = '\0';
}

void pskv_codec_name(pskv_codec *codec, char **name)
{
    char text[PSKV_MAX_KEY_BYTES + 1];
    pskv_codec_text(codec, codec->reading ? text : *name, sizeof text);
    if (codec->reading)
        *name = pskv_memory_string(text);
}

void pskv_codec_optimizer(pskv_codec *codec, pskv_optimizer *optimizer)
{
    if (codec->reading)
        *optimizer = PSKV_OPTIMIZER_INIT;
    pskv_codec_enum(codec, &optimizer->rule, PSKV_LAST_RULE);
    if (optimizer->rule == PSKV_RULE_NONE) {
        if (codec->reading)
            pskv_optimizer_defaults(PSKV_RULE_NONE, optimizer, NULL);
        return;
    }
    pskv_codec_enum(codec, &optimizer->nesterov, 1);
    pskv_codec_enum(codec, &optimizer->amsgrad, 1);
    pskv_codec_enum(codec, &optimizer->centered, 1);
    double *numbers[] = {
        &optimizer->lr,        &optimizer->weight_decay, &optimizer->momentum,
        &optimizer->dampening, &optimizer->beta1,        &optimizer->beta2,
        &optimizer->eps,       &optimizer->alpha,        &optimizer->lr_decay,
        &optimizer->l1,        &optimizer->beta,         &optimizer->initial_accumulator_value,
        &optimizer->rescale,   &optimizer->clip,
    };
    for (size_t i = 0; i < PSKV_COUNT(numbers); i++)
        pskv_codec_double(codec, numbers[i]);
}

void pskv_codec_dropped_rows(pskv_codec *codec, pskv_dropped_rows *dropped)
{
    pskv_codec_u64(codec, &dropped->expired);
    pskv_codec_u64(codec, &dropped->evicted);
    pskv_codec_u64(codec, &dropped->deleted);
}

void pskv_codec_key(pskv_codec *codec, pskv_key_spec *spec)
{
    pskv_codec_name(codec, &spec->name);
    pskv_codec_enum(codec, &spec->dtype, PSKV_INT64);
    pskv_codec_enum(codec, &spec->ndim, PSKV_MAX_DIMS);
    for (uint32_t i = 0; i < spec->ndim; i++)
        pskv_codec_u64(codec, &spec->shape[i]);
    pskv_codec_enum(codec, &spec->reduce, PSKV_MEAN);
    pskv_codec_enum(codec, &spec->mode, PSKV_MODE_ASYNC);
    pskv_codec_u32(codec, &spec->staleness);
    pskv_codec_optimizer(codec, &spec->optimizer);
    pskv_codec_enum(codec, &spec->coding.kind, PSKV_COMPRESSION_2BIT);
    if (spec->coding.kind == PSKV_COMPRESSION_2BIT)
        pskv_codec_double(codec, &spec->coding.threshold);
    pskv_codec_bool(codec, &spec->unsaved);
    pskv_codec_bool(codec, &spec->table);
    if (spec->table) {
        pskv_codec_enum(codec, &spec->fill, PSKV_INIT_NORMAL);
        pskv_codec_double(codec, &spec->std);
        pskv_codec_u64(codec, &spec->seed);
        pskv_codec_u64(codec, &spec->rows);
        pskv_codec_u64(codec, &spec->max_bytes);
        pskv_codec_u32(codec, &spec->min_count);
        pskv_codec_u64(codec, &spec->ttl);
        pskv_codec_enum(codec, &spec->missing, PSKV_MISSING_ZEROS);
        pskv_codec_u32(codec, &spec->num_chunks);
    }
    pskv_codec_u32(codec, &spec->id);
    pskv_codec_u32(codec, &spec->first_partition);
    pskv_codec_u32(codec, &spec->chunk_elements);
    pskv_codec_u32(codec, &spec->spread);
}
