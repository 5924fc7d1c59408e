/* The public calls that create a table, and a lookup in tables. */
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/sized.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "worker/lib/api/given_rows.h"
#include "worker/lib/driver/store.h"

static pskv_status check_first_rows(const pskv_row_item *rows, pskv_dtype dtype, pskv_error *error)
{
    pskv_phrase key = pskv_quote(rows->key);
    if (rows->count > 0 && !rows->values)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s: its first rows are NULL", key.text);
    if (rows->count > PSKV_MAX_IDS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s: init takes at most 2^30 rows",
                         key.text);
    if (rows->dtype != dtype && rows->dtype != pskv_dtype_wide(dtype))
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s holds %s, but its first rows are %s",
                         key.text, pskv_dtype_name(dtype), pskv_dtype_name(rows->dtype));
    return pskv_given_rows_check(rows, dtype, false, "first values", error);
}

/* The other workers wait for these rows, so a failure to send them is the job's. */
static pskv_status store_first_rows(pskv_store *store, const pskv_row_item *rows, pskv_error *error)
{
    pskv_call *call = pskv_client_prepare_first_rows(store->client, rows);
    pskv_store_load(store, call);
    pskv_error cause;
    if (pskv_call_outcome(call, &cause) != PSKV_OK) {
        pskv_error_prefix(&cause, "cannot init a table");
        pskv_client_fail(store->client, &cause, pskv_clock_read(&store->clock));
    }
    pskv_client_submit(store->client, call);
    return pskv_store_run(store, call, error);
}

/* Only a worker's own earlier init is compared. The values of another rank, of a worker that has
 * died or of a checkpoint may differ with good reason. */
static pskv_status check_repeated_rows(pskv_store *store, const pskv_row_item *rows,
                                       pskv_error *error)
{
    const char *key = rows->key;
    size_t count = rows->count;
    /* Gigabytes of rows must not keep the lock from the thread that sends heartbeats. */
    pskv_store_leave(store, PSKV_OK, NULL);
    uint64_t digest = pskv_hash(rows->values, count * rows->dim * pskv_dtype_size(rows->dtype));
    for (size_t i = 0; i < count; i++)
        digest = pskv_mix(digest ^ (rows->ids ? rows->ids[i] : i));
    pskv_store_enter(store, NULL);
    if (pskv_client_note_first_rows(store->client, key, digest | 1) || count == 0)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_MISMATCH,
                     "table %s exists, and began with other rows than these: give first values "
                     "where it is first created",
                     pskv_quote(key).text);
}

pskv_status pskv_init_table(pskv_store *store, const char *key, const pskv_table_options *options,
                            pskv_error *error)
{
    pskv_table_options known = PSKV_TABLE_OPTIONS_INIT;
    if (pskv_key_check_name(key, error) != PSKV_OK ||
        pskv_sized_read(options, &known, sizeof known, "pskv_table_options", error) != PSKV_OK)
        return PSKV_ERR_ARGUMENT;
    known.dtype = known.dtype ? known.dtype : PSKV_FLOAT32;
    pskv_row_item rows = {key,       known.values_dtype ? known.values_dtype : known.dtype,
                          known.dim, known.num_values,
                          known.ids, .values = known.values};
    pskv_status status = check_first_rows(&rows, known.dtype, error);
    if (status == PSKV_OK)
        status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_call *call;
    status = pskv_client_init_table(store->client, key, &known, &call, error);
    if (status != PSKV_OK)
        return pskv_store_leave(store, status, error);
    status = pskv_store_complete(store, call, error);
    bool chosen = pskv_call_gives_first_rows(call);
    pskv_client_release(store->client, call);
    if (status == PSKV_OK && chosen)
        status = store_first_rows(store, &rows, error);
    if (status == PSKV_OK)
        status = check_repeated_rows(store, &rows, error);
    return pskv_store_leave(store, status, error);
}

pskv_status pskv_lookup_create(pskv_store *store, const pskv_feature *features,
                               uint64_t num_features, pskv_lookup **lookup, pskv_error *error)
{
    if (!lookup || (num_features > 0 && !features) || num_features > PSKV_MAX_KEYS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "a lookup needs a list of at most 2^22 features, and a place for itself");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_id_list *lists = pskv_memory_new(num_features, sizeof *lists);
    status = pskv_client_list_ids(store->client, features, num_features, lists, error);
    if (status == PSKV_ERR_NO_KEY && (status = pskv_store_find(store, &features->key, num_features,
                                                               sizeof *features, error)) == PSKV_OK)
        status = pskv_client_list_ids(store->client, features, num_features, lists, error);
    pskv_row_context context = pskv_client_row_context(store->client);
    if (pskv_store_leave(store, status, error) == PSKV_OK)
        status = pskv_lookup_new(&context, lists, num_features, lookup, error);
    free(lists);
    return status;
}
