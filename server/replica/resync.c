#include "server/replica/resync.h"

/* Moves on to a chunk that is not copied. NULL at the end of a pass. */
static pskv_stored_key *find_next(pskv_resync *resync, const pskv_keys *keys, uint32_t epoch)
{
    for (; resync->id < keys->capacity; resync->id++, resync->index = 0) {
        pskv_stored_key *key = keys->by_id[resync->id];
        for (; key && resync->index < key->num_chunks; resync->index++)
            if (key->chunks[resync->index].copied_in != epoch)
                return key;
    }
    return NULL;
}

pskv_slice pskv_resync_next(pskv_resync *resync, pskv_partition *partition, uint32_t epoch)
{
    pskv_stored_key *key = find_next(resync, &partition->keys, epoch);
    if (!key && resync->found_any) {
        *resync = (pskv_resync){0};
        key = find_next(resync, &partition->keys, epoch);
    }
    if (!key)
        return (pskv_slice){0};
    resync->found_any = true;
    pskv_chunk *chunk = &key->chunks[resync->index];
    pskv_codec codec;
    pskv_codec_write(&codec, 256);
    bool has_more;
    pskv_partition_code_chunk(&codec, partition, key, chunk, &has_more);
    if (!has_more)
        chunk->copied_in = epoch;
    return pskv_codec_output(&codec);
}
