/* The public calls that create keys, describe them, and set their optimizers. */
#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/sized.h"
#include "worker/lib/core/rules.h"
#include "worker/lib/driver/store.h"

/* pskv_store_enter_open, with the keys made known. */
static pskv_status enter_with_keys(pskv_store *store, const char *const *keys, size_t count,
                                   pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_store_find(store, keys, count, sizeof *keys, error);
    return status == PSKV_OK ? PSKV_OK : pskv_store_leave(store, status, error);
}

pskv_status pskv_init(pskv_store *store, const pskv_tensor *tensors, uint64_t num_tensors,
                      const pskv_key_options *options, pskv_error *error)
{
    if ((num_tensors > 0 && !tensors) || num_tensors > PSKV_MAX_KEYS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "init needs a list of at most 2^22 tensors");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_key_options known = PSKV_KEY_OPTIONS_INIT;
    pskv_call *call = NULL;
    status = pskv_sized_read(options, &known, sizeof known, "pskv_key_options", error);
    if (status == PSKV_OK)
        status = pskv_client_init(store->client, tensors, num_tensors, &known, &call, error);
    if (status == PSKV_OK)
        status = pskv_store_run(store, call, error);
    return pskv_store_leave(store, status, error);
}

pskv_status pskv_describe(pskv_store *store, const char *key, pskv_key_info *info,
                          pskv_error *error)
{
    if (pskv_sized_check(info, "pskv_key_info", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    pskv_status status = enter_with_keys(store, &key, 1, error);
    if (status != PSKV_OK)
        return status;
    const pskv_key_spec *spec = pskv_client_spec(store->client, key);
    pskv_key_info full = {
        .dtype = spec->dtype,
        .ndim = spec->ndim,
        .count = spec->count,
        .reduce = spec->reduce,
        .mode = spec->mode,
        .staleness = spec->staleness,
        .table = spec->table,
        .rows = spec->rows,
        .compression = spec->coding.kind,
        .threshold = spec->coding.threshold,
        .max_bytes = spec->max_bytes,
        .ttl = spec->ttl,
        .min_count = spec->min_count,
        .missing = spec->missing,
    };
    memcpy(full.shape, spec->shape, sizeof full.shape);
    pskv_sized_write(info, &full, sizeof full);
    return pskv_store_leave(store, PSKV_OK, error);
}

pskv_status pskv_key_name(pskv_store *store, uint32_t number, const char **name, pskv_error *error)
{
    if (!name)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "key_name needs a place for its result");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    if (!pskv_client_key_name(store->client, number))
        status = pskv_store_run(store, pskv_client_find_id(store->client, number), error);
    *name = pskv_client_key_name(store->client, number);
    return pskv_store_leave(store, status == PSKV_ERR_NO_KEY ? PSKV_OK : status, error);
}

pskv_status pskv_version(pskv_store *store, const char *key, uint64_t *version, pskv_error *error)
{
    if (!version)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "pskv_version needs a place for the version");
    pskv_status status = enter_with_keys(store, &key, 1, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_store_run(store, pskv_client_version(store->client, key, version), error);
    return pskv_store_leave(store, status, error);
}

pskv_status pskv_set_optimizer(pskv_store *store, const char *const *keys, uint64_t num_keys,
                               const pskv_optimizer *optimizer, pskv_error *error)
{
    if (!keys)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "say which keys the optimizer is for");
    pskv_status status = enter_with_keys(store, keys, num_keys, error);
    if (status != PSKV_OK)
        return status;
    pskv_known_keys *known = pskv_client_keys(store->client);
    pskv_slice needs;
    status = pskv_rules_list_needs(known, keys, num_keys, optimizer, &needs, error);
    if (status == PSKV_OK)
        status = pskv_store_run(
            store, pskv_client_ask_for_room(store->client, needs, num_keys ? keys[0] : NULL),
            error);
    if (status == PSKV_OK)
        status = pskv_rules_set_optimizer(known, keys, num_keys, optimizer, error);
    return pskv_store_leave(store, status, error);
}

pskv_status pskv_set_lr(pskv_store *store, const char *const *keys, uint64_t num_keys, double lr,
                        pskv_error *error)
{
    pskv_status status = enter_with_keys(store, keys, keys ? num_keys : 0, error);
    if (status != PSKV_OK)
        return status;
    status = pskv_rules_set_lr(pskv_client_keys(store->client), keys, num_keys, lr, error);
    return pskv_store_leave(store, status, error);
}
