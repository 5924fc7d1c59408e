#include "server/table/expiry.h"

#include "server/table/blocks.h"

/* So an expired row stays for at most this part of a ttl. */
#define PASSES_PER_TTL 8
/* Of the rows, or candidates, that one request may look at. */
#define LEAST_STEP 2048
#define STEP_PER_ID 16
#define HURRIED_STEPS 4
#define SWEPT_AT_ONCE 512
#define COUNTED_AT_ONCE ((uint64_t)1 << 20)

static void advance(pskv_sweep *sweep, uint64_t count, uint64_t ttl, uint64_t versions)
{
    sweep->unseen = count;
    sweep->due = PSKV_MIN(sweep->due + (count * PASSES_PER_TTL + ttl - 1) / ttl * versions, count);
}

void pskv_expiry_advance(pskv_row_store *store, uint64_t version)
{
    uint64_t ttl = store->spec->ttl, candidates = store->candidates.count;
    uint64_t versions = PSKV_MIN(version - store->version, ttl);
    store->version = version;
    if (ttl == 0)
        return;
    advance(&store->row_sweep, store->count, ttl, versions);
    advance(&store->candidate_sweep, candidates ? candidates + PSKV_CANDIDATE_SHARDS : 0, ttl,
            versions);
}

static void note_seen(pskv_sweep *sweep, uint64_t count)
{
    sweep->unseen -= PSKV_MIN(count, sweep->unseen);
    sweep->due -= PSKV_MIN(count, sweep->due);
}

/* The rows are listed from the last down. Each step of a removal waits for memory, so it is begun
 * for all of them first. */
static void remove_rows(pskv_row_store *store, const uint32_t *rows, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(id_of(store, rows[i]));
        __builtin_prefetch(pskv_row_store_value(store, rows[i]));
        __builtin_prefetch(state_of(store, place_of(store, rows[i]), 0));
    }
    for (uint32_t i = 0; i < count; i++) {
        uint32_t moved = store->count - 1 - i;
        for (uint32_t later = 0; later < 2; later++)
            __builtin_prefetch(
                pskv_index_bucket(&store->index, tag_of(*id_of(store, rows[i])), later));
        __builtin_prefetch(pskv_index_bucket(&store->index, tag_of(*id_of(store, moved)), 0));
        __builtin_prefetch(pskv_row_store_value(store, moved));
    }
    for (size_t i = 0; i < count; i++)
        pskv_row_store_remove(store, rows[i]);
    store->dropped.expired += count;
}

/* Downwards, so that the row which takes the number of a removed one has been looked at. */
static void sweep_rows(pskv_row_store *store, uint64_t count)
{
    const uint32_t ttl = (uint32_t)store->spec->ttl, now = (uint32_t)store->version;
    note_seen(&store->row_sweep, count);
    while (count > 0 && store->count > 0) {
        uint32_t hand = store->sweep_hand, expired[SWEPT_AT_ONCE];
        hand = hand == 0 || hand > store->count ? store->count : hand;
        size_t num_expired = 0;
        for (size_t left = PSKV_MIN(count, SWEPT_AT_ONCE), some; left > 0 && hand > 0;
             left -= some, count -= some) {
            row_place place = place_of(store, hand - 1);
            const row_mark *mark = (const row_mark *)mark_at(store, place);
            some = PSKV_MIN(left, place.within + 1);
            size_t next = PSKV_MIN(count, PSKV_MIN(some + SWEPT_AT_ONCE, place.within + 1));
            pskv_memory_prefetch(mark + 1 - next, next * sizeof *mark);
            for (size_t i = 0; i < some; i++) {
                expired[num_expired] = --hand;
                num_expired += now - (mark - i)->stamp > ttl;
            }
        }
        remove_rows(store, expired, num_expired);
        store->sweep_hand = hand;
    }
}

static uint64_t next_shard_cost(const pskv_candidates *candidates)
{
    return pskv_candidates_in_shard(candidates, candidates->next_swept) + UINT64_C(1);
}

/* A shard is swept whole, so the last may go past `most`. */
static void sweep_candidates(pskv_row_store *store, const uint64_t *wanted, uint64_t most)
{
    pskv_candidates *candidates = &store->candidates;
    for (uint64_t seen = 0; seen < most && candidates->count > 0;) {
        uint64_t cost = next_shard_cost(candidates);
        if (cost > *wanted)
            break;
        note_seen(&store->candidate_sweep, cost);
        store->no_memory |= !pskv_candidates_sweep(candidates, store->version);
        seen += cost;
    }
}

static uint64_t step_for(size_t num_ids)
{
    return LEAST_STEP + (uint64_t)num_ids * STEP_PER_ID;
}

void pskv_expiry_keep_pace(pskv_row_store *store, size_t num_ids)
{
    sweep_rows(store, PSKV_MIN(store->row_sweep.due, step_for(num_ids)));
    sweep_candidates(store, &store->candidate_sweep.due, step_for(num_ids));
}

void pskv_expiry_hurry(pskv_row_store *store, size_t num_ids)
{
    sweep_rows(store, PSKV_MIN(store->row_sweep.unseen, HURRIED_STEPS * step_for(num_ids)));
}

/* Returns whether it has counted all. */
static bool count_live(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                       pskv_count_cursor *cursor)
{
    const pskv_candidates *candidates = &store->candidates;
    uint64_t seen = 0;
    for (; cursor->next_row < store->count && seen < COUNTED_AT_ONCE; seen++) {
        uint32_t row = (uint32_t)cursor->next_row++;
        cursor->rows +=
            !(pinned ? pskv_pinned_rows_has_expired(pinned, row) : has_expired(store, row));
    }
    for (; cursor->next_shard < PSKV_CANDIDATE_SHARDS && seen < COUNTED_AT_ONCE;
         cursor->next_shard++) {
        if (!candidates->shards)
            continue;
        uint32_t shard = (uint32_t)cursor->next_shard;
        cursor->candidates += pskv_candidates_count_live(candidates, shard, store->version);
        seen += pskv_candidates_in_shard(candidates, shard);
    }
    return cursor->next_shard >= PSKV_CANDIDATE_SHARDS;
}

void pskv_expiry_count(const pskv_row_store *store, const pskv_pinned_rows *pinned,
                       pskv_count_cursor *cursor)
{
    store = pinned ? &pinned->rows : store;
    if (store->spec->ttl == 0) {
        cursor->rows = store->count;
        cursor->candidates = store->candidates.count;
    }
    cursor->is_done = store->spec->ttl == 0 || count_live(store, pinned, cursor);
    cursor->bytes =
        cursor->rows * pskv_row_store_cost(store, NULL) + cursor->candidates * PSKV_CANDIDATE_BYTES;
    cursor->dropped = store->dropped;
    if (!pinned) /* a checkpoint has counted them already */
        cursor->dropped.expired += store->count - PSKV_MIN(cursor->rows, store->count);
}
