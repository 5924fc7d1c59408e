#include "worker/lib/api/transfer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/sized.h"

#define PUSH PSKV_PIECE_PUSH
#define PULL PSKV_PIECE_PULL

typedef struct ticket_entry {
    pskv_ticket ticket;
    pskv_call *call;
    uint32_t num_waiters;
    bool spent; /* the last waiter frees it */
} ticket_entry;

static pskv_status find_keys(pskv_store *store, const pskv_transfer *transfer, pskv_error *error)
{
    if (transfer->tables)
        return pskv_store_find(store, &transfer->tables->key, transfer->count,
                               sizeof(pskv_row_item), error);
    return pskv_store_find(store, &transfer->items->key, transfer->count, sizeof(pskv_item), error);
}

static pskv_status start(pskv_store *store, pskv_transfer *transfer,
                         const pskv_call_options *options, pskv_call **call, pskv_error *error)
{
    if ((transfer->count > 0 && !transfer->items && !transfer->tables) ||
        transfer->count > PSKV_MAX_KEYS)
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
    pskv_store_load(store, *call);
    status = pskv_call_outcome(*call, error);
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
    status = start(store, &transfer, options, &call, error);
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
    status = start(store, &transfer, options, &call, error);
    if (status == PSKV_OK) {
        ticket_entry *entry = pskv_memory_new(1, sizeof *entry);
        entry->ticket = *ticket = ++store->last_ticket;
        entry->call = call;
        pskv_map_put(&store->tickets, &entry->ticket, sizeof entry->ticket, entry);
    }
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

static void free_entry(pskv_store *store, ticket_entry *entry)
{
    pskv_client_release(store->client, entry->call);
    free(entry);
}

static pskv_status wait_for(pskv_store *store, pskv_ticket ticket, int64_t timeout_ms,
                            pskv_error *error)
{
    ticket_entry *entry = pskv_map_get(&store->tickets, &ticket, sizeof ticket);
    if (!entry)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "ticket %" PRIu64 " is spent, or is not from this store", ticket);
    entry->num_waiters++;
    pskv_status status = pskv_store_wait(store, entry->call, timeout_ms);
    entry->num_waiters--;
    if (status == PSKV_OK) {
        status = pskv_call_outcome(entry->call, error);
        pskv_map_remove(&store->tickets, &ticket, sizeof ticket);
        entry->spent = true;
    } else {
        pskv_fail(error, status, "%s; the request goes on under its ticket",
                  status == PSKV_ERR_PENDING ? "not done yet" : "the wait was interrupted");
    }
    if (entry->spent && entry->num_waiters == 0)
        free_entry(store, entry);
    return status;
}

pskv_status pskv_wait(pskv_store *store, pskv_ticket ticket, int64_t timeout_ms, pskv_error *error)
{
    pskv_status status = pskv_store_enter(store, error);
    if (status != PSKV_OK)
        return status;
    return pskv_store_leave(store, wait_for(store, ticket, timeout_ms, error), error);
}

pskv_status pskv_test(pskv_store *store, pskv_ticket ticket, pskv_error *error)
{
    return pskv_wait(store, ticket, 0, error);
}

void pskv_tickets_clear(pskv_store *store)
{
    size_t cursor = 0;
    for (ticket_entry *entry; (entry = pskv_map_next(&store->tickets, &cursor));)
        free_entry(store, entry);
    pskv_map_clear(&store->tickets);
}
