/* The public calls that create a table, and a lookup in tables. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/id_set.h"
#include "common/base/memory.h"
#include "common/base/sized.h"
#include "common/base/stable_hash.h"
#include "common/base/text.h"
#include "worker/lib/driver/store.h"

static pskv_status check_first_rows(const char *key, const pskv_table_options *options,
                                    pskv_error *error)
{
    if (options->num_values > 0 && !options->values)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s: its first rows are NULL",
                         pskv_quote(key).text);
    if (options->num_values > PSKV_MAX_IDS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "table %s: init takes at most 2^30 rows",
                         pskv_quote(key).text);
    if (!options->ids)
        return PSKV_OK;
    pskv_id_set seen;
    pskv_status status = PSKV_OK;
    if (!pskv_id_set_init(&seen, options->num_values))
        status = pskv_fail(error, PSKV_ERR_MEMORY, "table %s: no memory to check its first rows",
                           pskv_quote(key).text);
    for (size_t i = 0; i < options->num_values && status == PSKV_OK; i++)
        if (pskv_id_set_add(&seen, options->ids[i]) != i)
            status = pskv_fail(error, PSKV_ERR_ARGUMENT,
                               "table %s: id %" PRIu64 " is given two first values",
                               pskv_quote(key).text, options->ids[i]);
    pskv_id_set_clear(&seen);
    return status;
}

/* The other workers wait for these rows, so a failure to send them is the job's. */
static pskv_status store_first_rows(pskv_store *store, const char *key,
                                    const pskv_table_options *options, pskv_error *error)
{
    pskv_call *call = pskv_client_prepare_first_rows(store->client, key, options);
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
static pskv_status check_repeated_rows(pskv_store *store, const char *key,
                                       const pskv_table_options *options, pskv_error *error)
{
    size_t count = options->num_values;
    size_t row_bytes = pskv_key_row_bytes(pskv_client_spec(store->client, key));
    /* Gigabytes of rows must not keep the lock from the thread that sends heartbeats. */
    pskv_store_leave(store, PSKV_OK, NULL);
    uint64_t digest = pskv_hash(options->values, count * row_bytes);
    for (size_t i = 0; i < count; i++)
        digest = pskv_mix(digest ^ (options->ids ? options->ids[i] : i));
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
    pskv_status status = check_first_rows(key, &known, error);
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
        status = store_first_rows(store, key, &known, error);
    if (status == PSKV_OK)
        status = check_repeated_rows(store, key, &known, error);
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
