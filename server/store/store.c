#include "server/store/store.h"

#include <stdlib.h>
#include <string.h>

#include "common/model/optimizer.h"

void pskv_store_account_for(pskv_chunk_store *store, pskv_contents contents, uint64_t charge_bytes)
{
    pskv_contents *all = &store->account->contents;
    all->bytes += contents.bytes - store->contents.bytes;
    all->rows += contents.rows - store->contents.rows;
    all->candidates += contents.candidates - store->contents.candidates;
    all->dropped.expired += contents.dropped.expired - store->contents.dropped.expired;
    all->dropped.evicted += contents.dropped.evicted - store->contents.dropped.evicted;
    all->dropped.deleted += contents.dropped.deleted - store->contents.dropped.deleted;
    store->contents = contents;
    (store->spec->table ? pskv_account_charge : pskv_account_charge_dense)(
        store->account, (int64_t)(charge_bytes - store->charged_bytes));
    store->charged_bytes = charge_bytes;
}

void pskv_store_reset(pskv_chunk_store *store)
{
    store->kind->clear(store);
    pskv_store_account_for(store, (pskv_contents){0}, 0);
    memset(store + 1, 0, store->kind->struct_bytes - sizeof *store);
    store->is_ready = false;
}

void pskv_store_code_optimizer(pskv_codec *codec, const pskv_key_spec *spec,
                               pskv_optimizer *optimizer)
{
    pskv_codec_optimizer(codec, optimizer);
    if (codec->reading)
        codec->failed |= pskv_optimizer_import(optimizer, optimizer, NULL) != PSKV_OK ||
                         pskv_key_check_rule(spec, optimizer, NULL) != PSKV_OK;
}

void *pskv_store_code_array(pskv_codec *codec, void *array, size_t size)
{
    bool present = array;
    pskv_codec_bool(codec, &present);
    if (codec->reading) {
        free(array);
        array = present ? malloc(size + 1) : NULL;
        codec->failed |= present && !array;
    }
    if (array)
        pskv_codec_array(codec, array, size);
    return array;
}
