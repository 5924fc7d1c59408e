#include "server/store/budget.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* Enough to keep the links busy. */
#define LEAST_INVITED_BYTES ((uint64_t)8 << 20)
/* Enough for a full server to make small steps during a save. */
#define LEAST_PINNED_BYTES ((uint64_t)1 << 20)

static uint64_t left_of(uint64_t limit, uint64_t used)
{
    return used < limit ? limit - used : 0;
}

void pskv_account_charge(pskv_account *account, int64_t bytes)
{
    pskv_budget *budget = account->budget;
    account->table_bytes += (uint64_t)bytes;
    if (bytes != 0)
        *(account->is_backup ? &budget->backup_bytes : &budget->table_bytes) += (uint64_t)bytes;
}

void pskv_account_charge_dense(pskv_account *account, int64_t bytes)
{
    pskv_budget *budget = account->budget;
    account->dense_bytes += (uint64_t)bytes;
    if (bytes != 0)
        *(account->is_backup ? &budget->backup_bytes : &budget->dense_bytes) += (uint64_t)bytes;
}

void pskv_account_close(pskv_account *account)
{
    pskv_account_charge_dense(account, -(int64_t)account->dense_bytes);
    pskv_account_charge(account, -(int64_t)account->table_bytes);
    account->held_bytes = 0;
    pskv_account_publish(account);
    free(account->grants);
}

void pskv_account_take_over(pskv_account *account)
{
    account->is_backup = false;
    account->budget->backup_bytes -= account->dense_bytes + account->table_bytes;
    account->budget->dense_bytes += account->dense_bytes;
    account->budget->table_bytes += account->table_bytes;
}

static uint64_t room_beside(const pskv_account *account, uint64_t table_bytes)
{
    const pskv_budget *budget = account->budget;
    uint64_t dense = budget->dense_bytes, promised = budget->promised_bytes;
    /* What a full server saved must restore, although the state of its dense keys may have taken it
     * past its limit since it filled. */
    if (account->restoring)
        return left_of(budget->primary_limit_bytes / 4 * 5, dense + table_bytes);
    /* Workers and other jobs may have taken what the limit counts on. */
    uint64_t spare = budget->spare_bytes ? budget->spare_bytes() : UINT64_MAX;
    spare = PSKV_MAX(spare, spare + budget->pinned_bytes); /* views give theirs back */
    uint64_t room = left_of(budget->primary_limit_bytes, PSKV_MAX(dense, promised) + table_bytes);
    return PSKV_MIN(room, spare);
}

uint64_t pskv_account_room(const pskv_account *account)
{
    return room_beside(account, account->budget->table_bytes);
}

void pskv_account_add_grant(pskv_account *account, pskv_grant grant)
{
    account->grants = pskv_memory_grow(account->grants, &account->grants_capacity,
                                       account->num_grants + 1, sizeof grant);
    account->grants[account->num_grants++] = grant;
}

/* Grants for chunks that the backup has yet to get are passed over. A grant may be more than the
 * backup wants, and is taken whole, since what a table does depends on the room that it has. */
static uint64_t follow_grant(pskv_account *account, pskv_grant wanted)
{
    for (size_t i = account->first_grant; i < account->num_grants; i++) {
        const pskv_grant *grant = &account->grants[i];
        if (grant->key == wanted.key && grant->chunk == wanted.chunk) {
            account->first_grant = i + 1;
            return grant->bytes;
        }
    }
    return wanted.bytes;
}

uint64_t pskv_account_reserve(pskv_account *account, pskv_grant wanted)
{
    pskv_grant grant = wanted;
    if (account->is_backup) {
        grant.bytes = follow_grant(account, wanted);
        pskv_account_charge(account, (int64_t)grant.bytes);
        return grant.bytes;
    }
    pskv_budget *budget = account->budget;
    for (;;) {
        uint64_t promised = budget->promised_bytes, used = budget->table_bytes;
        uint64_t room = room_beside(account, used);
        grant.bytes = PSKV_MIN(wanted.bytes, room);
        if (!atomic_compare_exchange_weak(&budget->table_bytes, &used, used + grant.bytes))
            continue;
        if (promised == budget->promised_bytes)
            break;
        budget->table_bytes -= grant.bytes; /* the new promise may not have counted them */
    }
    account->table_bytes += grant.bytes;
    if (account->has_backup)
        pskv_account_add_grant(account, grant);
    return grant.bytes;
}

void pskv_account_publish(pskv_account *account)
{
    if (account->held_bytes != account->published_held_bytes)
        account->budget->held_bytes += account->held_bytes - account->published_held_bytes;
    account->published_held_bytes = account->held_bytes;
}

uint64_t pskv_budget_key_bytes(const pskv_budget *budget)
{
    return budget->dense_bytes + budget->table_bytes + budget->backup_bytes;
}

uint64_t pskv_budget_promise(pskv_budget *budget, uint64_t bytes, uint64_t spare_bytes)
{
    uint64_t used;
    do {
        used = budget->table_bytes;
        bool fits = spare_bytes <= left_of(budget->primary_limit_bytes, bytes + used);
        budget->promised_bytes = bytes + (fits ? spare_bytes : 0);
    } while (used != budget->table_bytes);
    return used;
}

static uint64_t room_to_hold(const pskv_budget *budget)
{
    uint64_t limit = budget->limit_bytes;
    uint64_t most = budget->hold_limit_bytes < 0 ? limit / 4 : (uint64_t)budget->hold_limit_bytes;
    uint64_t left = left_of(limit, pskv_budget_key_bytes(budget) + budget->pinned_bytes);
    return PSKV_MIN(most, left);
}

bool pskv_budget_holds_too_much(const pskv_budget *budget)
{
    return budget->held_bytes > room_to_hold(budget);
}

bool pskv_budget_invite(pskv_budget *budget, uint64_t bytes)
{
    uint64_t room = left_of(room_to_hold(budget), budget->held_bytes);
    uint64_t invited = budget->invited_bytes;
    do {
        if (invited > 0 && invited + bytes > PSKV_MAX(room, LEAST_INVITED_BYTES))
            return false;
    } while (!atomic_compare_exchange_weak(&budget->invited_bytes, &invited, invited + bytes));
    return true;
}

bool pskv_budget_pins_too_much(const pskv_budget *budget)
{
    uint64_t room =
        left_of(budget->limit_bytes, pskv_budget_key_bytes(budget) + budget->held_bytes);
    return budget->pinned_bytes > LEAST_PINNED_BYTES &&
           (budget->pinned_bytes > room || (budget->spare_bytes && budget->spare_bytes() == 0));
}
