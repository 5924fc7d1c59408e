#include "server/replica/log.h"

void pskv_codec_entry(pskv_codec *codec, pskv_entry *entry)
{
    const void *bytes = entry->bytes.data;
    pskv_codec_enum(codec, &entry->kind, PSKV_ENTRY_WHOLE);
    pskv_codec_u32(codec, &entry->key);
    pskv_codec_u32(codec, &entry->chunk);
    pskv_codec_u64(codec, &entry->value);
    pskv_codec_bytes(codec, &bytes, &entry->bytes.size);
    entry->bytes.data = bytes;
}
