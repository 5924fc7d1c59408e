/* The public calls that push and pull. */
#include "common/base/error.h"
#include "common/base/sized.h"
#include "common/base/text.h"
#include "worker/lib/api/tickets.h"

#define PUSH PSKV_PIECE_PUSH
#define PULL PSKV_PIECE_PULL

static pskv_status find_keys(pskv_store *store, const pskv_transfer *transfer, pskv_error *error)
{
    if (transfer->gradients)
        return pskv_store_find(store, &transfer->gradients->key, transfer->count,
                               sizeof(pskv_gradient_item), error);
    if (transfer->tables)
        return pskv_store_find(store, &transfer->tables->key, transfer->count,
                               sizeof(pskv_row_item), error);
    return pskv_store_find(store, &transfer->items->key, transfer->count, sizeof(pskv_item), error);
}

/* Waits until the backlog has room for the call. That fails only if the store does. */
static pskv_status reserve(pskv_store *store, pskv_call *call, pskv_error *error)
{
    pskv_status status = PSKV_OK;
    for (pskv_call *wait; status == PSKV_OK && (wait = pskv_client_reserve(store->client, call));)
        status = pskv_store_run(store, wait, error);
    if (status == PSKV_ERR_DEADLOCK)
        pskv_error_prefix(error,
                          "an _async call waited, as %s of requests were queued (let all workers "
                          "take turns between their keys)",
                          pskv_phrase_bytes(PSKV_MAX_BACKLOG_BYTES).text);
    return status;
}

static pskv_status start(pskv_store *store, pskv_transfer *transfer, bool gets_ticket,
                         const pskv_call_options *options, pskv_call **call, pskv_error *error)
{
    if ((transfer->count > 0 && !transfer->items && !transfer->tables && !transfer->gradients) ||
        transfer->count > PSKV_MAX_KEYS || transfer->num_lookups > PSKV_MAX_KEYS)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "a call needs a list of at most 2^22 keys");
    pskv_status status = pskv_sized_read(options, &transfer->options, sizeof transfer->options,
                                         "pskv_call_options", error);
    if (status == PSKV_OK)
        status = pskv_client_prepare(store->client, transfer, call, error);
    if (status == PSKV_ERR_NO_KEY) {
        status = find_keys(store, transfer, error);
        if (status == PSKV_OK)
            status = pskv_client_prepare(store->client, transfer, call, error);
    }
    if (status != PSKV_OK)
        return status;
    if (gets_ticket)
        status = reserve(store, *call, error);
    if (status == PSKV_OK) {
        pskv_store_load(store, *call);
        status = pskv_call_outcome(*call, error);
    }
    pskv_client_submit(store->client, *call);
    if (status != PSKV_OK)
        pskv_client_release(store->client, *call);
    return status;
}

static pskv_status run(pskv_store *store, pskv_transfer transfer, const pskv_call_options *options,
                       pskv_error *error)
{
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    transfer.returns_early = transfer.verbs == PUSH;
    pskv_call *call = NULL;
    status = start(store, &transfer, false, options, &call, error);
    if (status == PSKV_OK)
        status = pskv_store_run(store, call, error);
    return pskv_store_leave(store, status, error);
}

static pskv_status issue_ticket(pskv_store *store, pskv_transfer transfer,
                                const pskv_call_options *options, pskv_ticket *ticket,
                                pskv_error *error)
{
    if (!ticket)
        return pskv_fail(error, PSKV_ERR_ARGUMENT, "the call needs a place for its ticket");
    pskv_status status = pskv_store_enter_open(store, error);
    if (status != PSKV_OK)
        return status;
    pskv_call *call = NULL;
    status = pskv_tickets_check_room(store, error);
    if (status == PSKV_OK)
        status = start(store, &transfer, true, options, &call, error);
    if (status == PSKV_OK)
        *ticket = pskv_tickets_add(store, call);
    return pskv_store_leave(store, status, error);
}

static pskv_transfer of_items(uint16_t verbs, const pskv_item *items, uint64_t count)
{
    return (pskv_transfer){.verbs = verbs, .items = items, .count = count};
}

static pskv_transfer of_tables(uint16_t verbs, const pskv_row_item *tables, uint64_t count)
{
    return (pskv_transfer){.verbs = verbs, .tables = tables, .count = count};
}

pskv_status pskv_push(pskv_store *store, const pskv_item *items, uint64_t num_items,
                      const pskv_call_options *options, pskv_error *error)
{
    return run(store, of_items(PUSH, items, num_items), options, error);
}

pskv_status pskv_pull(pskv_store *store, const pskv_item *items, uint64_t num_items,
                      const pskv_call_options *options, pskv_error *error)
{
    return run(store, of_items(PULL, items, num_items), options, error);
}

pskv_status pskv_pushpull(pskv_store *store, const pskv_item *items, uint64_t num_items,
                          const pskv_call_options *options, pskv_error *error)
{
    return run(store, of_items(PUSH | PULL, items, num_items), options, error);
}

pskv_status pskv_push_rows(pskv_store *store, const pskv_row_item *tables, uint64_t num_tables,
                           const pskv_call_options *options, pskv_error *error)
{
    return run(store, of_tables(PUSH, tables, num_tables), options, error);
}

pskv_status pskv_pull_rows(pskv_store *store, const pskv_row_item *tables, uint64_t num_tables,
                           const pskv_call_options *options, pskv_error *error)
{
    return run(store, of_tables(PULL, tables, num_tables), options, error);
}

pskv_status pskv_push_async(pskv_store *store, const pskv_item *items, uint64_t num_items,
                            const pskv_call_options *options, pskv_ticket *ticket,
                            pskv_error *error)
{
    return issue_ticket(store, of_items(PUSH, items, num_items), options, ticket, error);
}

pskv_status pskv_pull_async(pskv_store *store, const pskv_item *items, uint64_t num_items,
                            const pskv_call_options *options, pskv_ticket *ticket,
                            pskv_error *error)
{
    return issue_ticket(store, of_items(PULL, items, num_items), options, ticket, error);
}

pskv_status pskv_pushpull_async(pskv_store *store, const pskv_item *items, uint64_t num_items,
                                const pskv_call_options *options, pskv_ticket *ticket,
                                pskv_error *error)
{
    return issue_ticket(store, of_items(PUSH | PULL, items, num_items), options, ticket, error);
}

pskv_status pskv_push_rows_async(pskv_store *store, const pskv_row_item *tables,
                                 uint64_t num_tables, const pskv_call_options *options,
                                 pskv_ticket *ticket, pskv_error *error)
{
    return issue_ticket(store, of_tables(PUSH, tables, num_tables), options, ticket, error);
}

pskv_status pskv_pull_rows_async(pskv_store *store, const pskv_row_item *tables,
                                 uint64_t num_tables, const pskv_call_options *options,
                                 pskv_ticket *ticket, pskv_error *error)
{
    return issue_ticket(store, of_tables(PULL, tables, num_tables), options, ticket, error);
}

pskv_status pskv_exchange_rows_async(pskv_store *store, const pskv_gradient_item *pushes,
                                     uint64_t num_pushes, pskv_lookup *const *pulls,
                                     uint64_t num_pulls, const pskv_call_options *options,
                                     pskv_ticket *ticket, pskv_error *error)
{
    pskv_transfer transfer = {.verbs = (num_pushes ? PUSH : 0) | (num_pulls ? PULL : 0),
                              .gradients = pushes,
                              .count = num_pushes,
                              .is_exchange = true,
                              .lookups = pulls,
                              .num_lookups = num_pulls};
    return issue_ticket(store, transfer, options, ticket, error);
}
