#include "worker/lib/api/tickets.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "worker/lib/core/known_keys.h"

/* A store may have this many unspent tickets, and PSKV_FREE_REQUESTS more for each key. */
#define MAX_TICKETS ((size_t)1 << 20)
#define SWEEP_BYTES ((uint64_t)4 << 20)
/* The next sweep comes later by this much for each call that one leaves, which bounds its cost. */
#define SWEEP_BYTES_PER_CALL 256

typedef struct ticket_entry {
    pskv_ticket ticket;
    pskv_call *call;               /* NULL once a sweep has released it */
    pskv_error *failure;           /* of that call, or NULL */
    LIST_ENTRY(ticket_entry) link; /* while it has the call */
    uint32_t num_waiters;
    bool spent; /* the last waiter frees it */
} ticket_entry;

typedef struct pskv_tickets {
    pskv_map entries;
    pskv_ticket last;
    LIST_HEAD(, ticket_entry) with_calls;
    uint64_t issued_bytes, sweep_at_bytes; /* of all calls so far */
} pskv_tickets;

pskv_tickets *pskv_tickets_new(void)
{
    return pskv_memory_new(1, sizeof(pskv_tickets));
}

static void release_call(pskv_store *store, ticket_entry *entry)
{
    LIST_REMOVE(entry, link);
    pskv_client_release(store->client, entry->call);
    entry->call = NULL;
}

static void free_entry(pskv_store *store, ticket_entry *entry)
{
    if (entry->call)
        release_call(store, entry);
    free(entry->failure);
    free(entry);
}

void pskv_tickets_free(pskv_store *store)
{
    size_t cursor = 0;
    for (ticket_entry *entry; (entry = pskv_map_next(&store->tickets->entries, &cursor));)
        free_entry(store, entry);
    pskv_map_clear(&store->tickets->entries);
    free(store->tickets);
}

/* Keeps only the outcome of each call that is over, since its ticket may never be waited for. */
static void sweep(pskv_store *store)
{
    pskv_tickets *tickets = store->tickets;
    tickets->sweep_at_bytes = tickets->issued_bytes + SWEEP_BYTES;
    for (ticket_entry *entry = LIST_FIRST(&tickets->with_calls), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        if (entry->num_waiters > 0 || !pskv_call_is_over(entry->call) ||
            pskv_call_is_borrowing(entry->call)) {
            tickets->sweep_at_bytes += SWEEP_BYTES_PER_CALL;
            continue;
        }
        if (pskv_call_outcome(entry->call, NULL) != PSKV_OK) {
            entry->failure = pskv_memory_new(1, sizeof *entry->failure);
            pskv_call_outcome(entry->call, entry->failure);
        }
        release_call(store, entry);
    }
}

pskv_status pskv_tickets_check_room(pskv_store *store, pskv_error *error)
{
    size_t count = store->tickets->entries.count;
    if (count < MAX_TICKETS + PSKV_FREE_REQUESTS * pskv_client_keys(store->client)->by_name.count)
        return PSKV_OK;
    return pskv_fail(error, PSKV_ERR_MEMORY,
                     "%zu tickets are open, which is the most: wait for each ticket, or use the "
                     "calls that give none",
                     count);
}

pskv_ticket pskv_tickets_add(pskv_store *store, pskv_call *call)
{
    pskv_tickets *tickets = store->tickets;
    tickets->issued_bytes += call ? pskv_call_own_bytes(call) : 0;
    if (tickets->issued_bytes >= tickets->sweep_at_bytes)
        sweep(store);
    ticket_entry *entry = pskv_memory_new(1, sizeof *entry);
    entry->ticket = ++tickets->last;
    entry->call = call;
    if (call)
        LIST_INSERT_HEAD(&tickets->with_calls, entry, link);
    pskv_map_put(&tickets->entries, &entry->ticket, sizeof entry->ticket, entry);
    return entry->ticket;
}

static pskv_status outcome(const ticket_entry *entry, pskv_error *error)
{
    if (entry->call)
        return pskv_call_outcome(entry->call, error);
    return entry->failure ? pskv_fail(error, entry->failure->status, "%s", entry->failure->message)
                          : PSKV_OK;
}

static pskv_status wait_for(pskv_store *store, pskv_ticket ticket, int64_t timeout_ms,
                            pskv_error *error)
{
    ticket_entry *entry = pskv_map_get(&store->tickets->entries, &ticket, sizeof ticket);
    if (!entry)
        return pskv_fail(error, PSKV_ERR_ARGUMENT,
                         "ticket %" PRIu64 " is spent, or is not from this store", ticket);
    entry->num_waiters++;
    pskv_status status = entry->call ? pskv_store_wait(store, entry->call, timeout_ms) : PSKV_OK;
    entry->num_waiters--;
    if (status == PSKV_OK) {
        status = outcome(entry, error);
        pskv_map_remove(&store->tickets->entries, &ticket, sizeof ticket);
        entry->spent = true;
        if (ticket == store->save_ticket)
            pskv_client_note_save_seen(store->client);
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

int pskv_is_pending(pskv_store *store, pskv_ticket ticket)
{
    if (pskv_store_enter(store, NULL) != PSKV_OK)
        return false;
    const ticket_entry *entry = pskv_map_get(&store->tickets->entries, &ticket, sizeof ticket);
    bool is_pending = entry && entry->call &&
                      (!pskv_call_is_over(entry->call) || pskv_call_is_borrowing(entry->call));
    pskv_store_leave(store, PSKV_OK, NULL);
    return is_pending;
}
