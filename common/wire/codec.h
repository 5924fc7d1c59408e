/* The one codec for headers: a flat run of msgpack scalars, with no arrays or maps, so that a
 * claimed count can never make the reader allocate.
 *
 * Each function writes its field or reads it, as the codec was begun, so one function describes a
 * message in both directions. After a fault, reads give zeroes; pskv_codec_done tells. */
#pragma once

#include <msgpack.h>

#include "common/base/buffer.h"
#include "common/model/key.h"

#define PSKV_LAST_RULE PSKV_RULE_ROWWISE_ADAGRAD

typedef struct pskv_codec {
    bool reading, failed;
    pskv_slice input;
    size_t offset; /* read or written so far */
    pskv_buffer *output;
    msgpack_packer packer;
} pskv_codec;

void pskv_codec_write(pskv_codec *codec, size_t expected_bytes);
/* What was written, now the caller's. */
pskv_slice pskv_codec_output(pskv_codec *codec);

/* Borrows `header` for as long as the codec and what pskv_codec_bytes gave are used. */
void pskv_codec_read(pskv_codec *codec, pskv_slice header);
/* Whether every field was read well, and nothing is left over. */
bool pskv_codec_done(const pskv_codec *codec);

void pskv_codec_u64(pskv_codec *codec, uint64_t *value);
void pskv_codec_u32(pskv_codec *codec, uint32_t *value);
void pskv_codec_u16(pskv_codec *codec, uint16_t *value);
void pskv_codec_bool(pskv_codec *codec, bool *value);
void pskv_codec_double(pskv_codec *codec, double *value);
/* An enum or an int, from 0 to `last`. */
void pskv_codec_enum(pskv_codec *codec, void *value, unsigned last);
void pskv_codec_bytes(pskv_codec *codec, const void **data, size_t *size);
/* Bytes whose number both sides know, however many. Reading copies them to `data`. */
void pskv_codec_array(pskv_codec *codec, void *data, size_t size);
/* Reading copies the bytes to a new buffer, which is the caller's, also after a fault. */
void pskv_codec_slice(pskv_codec *codec, pskv_slice *slice);
void pskv_codec_text(pskv_codec *codec, char *text, size_t capacity);
/* Reading allocates the name, also after a fault. */
void pskv_codec_name(pskv_codec *codec, char **name);
void pskv_codec_dropped_rows(pskv_codec *codec, pskv_dropped_rows *dropped);

/* These read without judging: check what they give. */
void pskv_codec_optimizer(pskv_codec *codec, pskv_optimizer *optimizer);
void pskv_codec_key(pskv_codec *codec, pskv_key_spec *spec);
