#include "server/snapshot/load.h"

#include "common/base/error.h"
#include "common/model/optimizer.h"
#include "server/partition/round.h"

static bool fits(const pskv_stored_key *key, pskv_saved_key *saved)
{
    return key->spec.table == saved->spec.table && key->spec.dtype == saved->spec.dtype &&
           key->spec.count == saved->spec.count &&
           pskv_optimizer_import(&saved->last, &saved->last, NULL) == PSKV_OK &&
           pskv_key_check_rule(&key->spec, &saved->last, NULL) == PSKV_OK &&
           (!pskv_saved_key_has(saved, PSKV_ARRAY_MASTER) ||
            (pskv_key_has_16_bits(&key->spec) && !key->spec.table));
}

static pskv_store_result load_key(pskv_stored_key *key, pskv_chunk *chunk, pskv_load *load)
{
    pskv_saved_key *saved = &load->saved;
    if (!fits(key, saved))
        return PSKV_STORE_REFUSED;
    const pskv_dropped_rows *dropped = &chunk->store->contents.dropped, before = *dropped;
    key->rule = saved->spec.optimizer.rule;
    key->lr = saved->spec.optimizer.lr;
    chunk->version = saved->version;
    pskv_slice_drop(&chunk->optimizer);
    chunk->optimizer = pskv_slice_of(pskv_optimizer_share(&saved->spec.optimizer));
    pskv_store_result result = chunk->store->kind->load(chunk->store, load);
    pskv_dropped_rows_add(&key->inherited, pskv_dropped_rows_minus(*dropped, before));
    return result;
}

static pskv_status take_load(pskv_partition *partition, pskv_load *load, uint64_t *evicted,
                             pskv_error *error)
{
    pskv_store_result result = PSKV_STORE_REFUSED;
    pskv_stored_key *key = pskv_keys_find(&partition->keys, load->key);
    if (pskv_partition_lacks(partition, pskv_key_chunk(key, load->chunk)))
        return PSKV_OK;
    if (load->kind == PSKV_LOAD_KEY) {
        bool is_sound = pskv_key_check(&load->saved.spec, NULL) == PSKV_OK;
        key = is_sound ? pskv_keys_add(&partition->keys, &load->saved.spec) : NULL;
    }
    pskv_chunk *chunk = key ? pskv_key_chunk(key, load->chunk) : NULL;
    if (chunk && load->kind == PSKV_LOAD_KEY) {
        result = load_key(key, chunk, load);
    } else if (chunk) {
        *evicted -= chunk->store->contents.dropped.evicted;
        result = chunk->store->kind->load(chunk->store, load);
        *evicted += chunk->store->contents.dropped.evicted;
    }
    if (!chunk || (result & PSKV_STORE_REFUSED))
        return pskv_fail(error, PSKV_ERR_REFUSED, "it was sent a part that fits no key");
    pskv_keys_note_change(&partition->keys, key, key->chunks->store);
    if (result & PSKV_STORE_NO_MEMORY)
        pskv_partition_out_of_memory(partition, key);
    if (result & PSKV_STORE_FULL)
        return pskv_fail(
            error, PSKV_ERR_MEMORY,
            "it has no room for the rows of table %s: add servers, or raise PSKV_SERVER_MEMORY",
            pskv_quote(key->spec.name).text);
    return PSKV_OK;
}

pskv_status pskv_load_all(pskv_partition *partition, pskv_slice loads, uint64_t *evicted,
                          pskv_error *error)
{
    pskv_codec codec;
    pskv_codec_read(&codec, loads);
    pskv_status status = PSKV_OK;
    while (status == PSKV_OK && !pskv_codec_done(&codec) && partition->failure.status == PSKV_OK) {
        pskv_load load = {0};
        pskv_codec_load(&codec, &load);
        status = codec.failed ? pskv_fail(error, PSKV_ERR_REFUSED, "it was sent a malformed part")
                              : take_load(partition, &load, evicted, error);
        pskv_key_clear(&load.saved.spec);
    }
    return status;
}
