#include "common/wire/load.h"

void pskv_codec_saved_key(pskv_codec *codec, pskv_saved_key *saved)
{
    pskv_codec_key(codec, &saved->spec);
    pskv_codec_u64(codec, &saved->version);
    pskv_codec_optimizer(codec, &saved->last);
    pskv_codec_u64(codec, &saved->steps);
    pskv_codec_enum(codec, &saved->arrays, (1u << PSKV_ARRAY_REMOVED) - 1);
}

void pskv_codec_load(pskv_codec *codec, pskv_load *load)
{
    pskv_codec_enum(codec, &load->kind, PSKV_LOAD_NO_MORE);
    pskv_codec_u32(codec, &load->key);
    pskv_codec_u32(codec, &load->chunk);
    if (load->kind == PSKV_LOAD_KEY) {
        pskv_codec_saved_key(codec, &load->saved);
        pskv_codec_enum(codec, &load->mode, PSKV_ROWS_COMPARED);
        pskv_codec_bool(codec, &load->has_grown);
        pskv_codec_u64(codec, &load->saved_rows);
        pskv_codec_u64(codec, &load->expected_rows);
        pskv_codec_dropped_rows(codec, &load->dropped);
        return;
    }
    pskv_codec_enum(codec, &load->array, PSKV_ARRAY_IDS - 1);
    pskv_codec_u64(codec, &load->offset);
    pskv_codec_bytes(codec, &load->data, &load->size);
}
