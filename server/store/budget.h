/* A server's memory. One budget covers all its partitions, on whichever thread they run, and each
 * copy of a partition has an account with it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/model/key.h"

typedef struct pskv_budget {
    _Atomic uint64_t limit_bytes; /* for keys, held pushes and views together */
    _Atomic uint64_t
        primary_limit_bytes;       /* for the keys of primaries, whose backups must fit too */
    int64_t hold_limit_bytes;      /* for held pushes; if negative, a quarter of the limit */
    uint64_t (*spare_bytes)(void); /* what the host can spare, which limits rows too; or NULL */

    /* Of the primaries: their dense keys, and their rows with all keys' bookkeeping. */
    _Atomic uint64_t dense_bytes, table_bytes;
    _Atomic uint64_t backup_bytes;
    /* Rows leave this much to dense keys, which the scheduler places before they are charged. */
    _Atomic uint64_t promised_bytes;
    _Atomic uint64_t held_bytes;    /* of requests that wait, and of partial sums */
    _Atomic uint64_t invited_bytes; /* of deferred pushes that have been asked for */
    _Atomic uint64_t pinned_bytes;  /* that views keep */
} pskv_budget;

/* What a primary's store was allowed to grow by. Its backup's must be allowed the same. */
typedef struct pskv_grant {
    uint32_t key, chunk;
    uint64_t bytes;
} pskv_grant;

/* What stores have in them, for monitoring. */
typedef struct pskv_contents {
    uint64_t bytes, rows, candidates;
    pskv_dropped_rows dropped;
} pskv_contents;

/* Set the budget, and leave the rest zero. */
typedef struct pskv_account {
    pskv_budget *budget;
    bool is_backup;
    bool has_backup; /* then grants are listed, for the log */
    bool restoring;
    uint64_t dense_bytes, table_bytes;
    uint64_t held_bytes, published_held_bytes;
    pskv_contents contents; /* of all its stores */
    /* Of the current event: those that a primary has made, or that a backup has yet to follow. */
    pskv_grant *grants;
    size_t first_grant, num_grants, grants_capacity;
} pskv_account;

/* Returns all that is charged to the account. */
void pskv_account_close(pskv_account *account);
/* Counts the keys of a backup that has taken over as a primary's. */
void pskv_account_take_over(pskv_account *account);

/* These charge whether or not there is room; a negative amount gives back. */
void pskv_account_charge(pskv_account *account, int64_t bytes);
void pskv_account_charge_dense(pskv_account *account, int64_t bytes);
/* What keys may grow by at the moment. */
uint64_t pskv_account_room(const pskv_account *account);
/* Charges for as much of what a chunk wants as there is room for, and returns that. */
uint64_t pskv_account_reserve(pskv_account *account, pskv_grant wanted);
void pskv_account_add_grant(pskv_account *account, pskv_grant grant);

/* Lets other partitions see this one's `held_bytes`. */
void pskv_account_publish(pskv_account *account);
/* Of primaries and backups together. */
uint64_t pskv_budget_key_bytes(const pskv_budget *budget);
/* Promises `bytes` to dense keys, and `spare_bytes` more if the tables leave room for them. Returns
 * the tables' bytes that this rests on. No row that is made later breaks the promise. */
uint64_t pskv_budget_promise(pskv_budget *budget, uint64_t bytes, uint64_t spare_bytes);
/* Whether the server holds more than it has room for. */
bool pskv_budget_holds_too_much(const pskv_budget *budget);
/* Whether deferred pushes of this size may be asked for now. If so they count, until the caller
 * takes them off `invited_bytes`. However full the server is, some always may. */
bool pskv_budget_invite(pskv_budget *budget, uint64_t bytes);
/* Whether views keep more than there is room for, so that nothing they have may change. */
bool pskv_budget_pins_too_much(const pskv_budget *budget);
